"""Finds and decodes images as people have them, and turns their pixels into a model's input."""

import math
import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from onnxshift._errors import OnnxShiftError

ImageSource = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
Box = tuple[float, float, float, float]  # left, top, right, bottom

_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP")
_SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".ppm", ".pgm", ".tif", ".tiff", ".webp"}
MAX_SIDE = 8192
# The mean and deviation of pixels from 0 to 1.
NORMALIZATIONS: dict[str, tuple[Sequence[float], Sequence[float]]] = {
    "imagenet": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "unit": ((0.0,), (1.0,)),
    "symmetric": ((0.5,), (0.5,)),
    "raw": ((0.0,), (1 / 255,)),
}


@dataclass(frozen=True)
class Preprocessing:
    """How an image becomes a model's input. What is left as None is read from the model.

    `normalize` is `imagenet` (the default for a float input), `unit` (0 to 1), `symmetric` (-1 to 1) or `raw`
    (0 to 255, the default for an integer input). `mean` and `std` replace its values; they are in red, green,
    blue order, for pixels from 0 to 1. `size` is the height and width where the model leaves them dynamic.
    """

    normalize: str | None = None
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    bgr: bool = False
    layout: Literal["nchw", "nhwc"] | None = None
    size: tuple[int, int] | None = None

    def __post_init__(self) -> None:
        if self.normalize not in (None, *NORMALIZATIONS):
            raise OnnxShiftError(
                f"expected normalize among {', '.join(NORMALIZATIONS)}, got {self.normalize!r}"
            )
        if self.layout not in (None, "nchw", "nhwc"):
            raise OnnxShiftError(f"expected layout nchw or nhwc, got {self.layout!r}")
        for name, values in (("mean", self.mean), ("std", self.std)):
            if values is not None and (len(values) not in (1, 3) or not all(map(math.isfinite, values))):
                raise OnnxShiftError(f"expected 1 or 3 finite values for {name}, got {list(values)}")
        if self.std is not None and min(self.std) <= 0:
            raise OnnxShiftError(f"expected a positive std, got {list(self.std)}")
        if self.size is not None and not all(1 <= side <= MAX_SIDE for side in self.size):
            raise OnnxShiftError(f"expected a size from 1 to {MAX_SIDE} a side, got {list(self.size)}")

    def apply(self, pixels: np.ndarray, channels: int, dtype: np.dtype) -> np.ndarray:
        """Turns `[H, W, 3]` pixels from 0 to 1 into `[H, W, channels]` input values."""
        is_integer = dtype.kind in "iu"
        preset = NORMALIZATIONS[self.normalize or ("raw" if is_integer else "imagenet")]
        mean = np.array(preset[0] if self.mean is None else self.mean, np.float32)
        std = np.array(preset[1] if self.std is None else self.std, np.float32)
        if channels == 1:
            luma = np.array([[0.299], [0.587], [0.114]], np.float32)
            pixels, mean, std = pixels @ luma, mean.mean(keepdims=True), std.mean(keepdims=True)
        values = ((pixels - mean) / std)[..., :: -1 if self.bgr else 1]
        if is_integer:
            values = np.clip(np.rint(values), np.iinfo(dtype).min, np.iinfo(dtype).max)
        return values.astype(dtype)


class Images:
    """The images that some files and folders name. One in a folder that cannot be read is skipped aloud."""

    def __init__(self, source: ImageSource) -> None:
        given = [Path(source)] if isinstance(source, str | os.PathLike) else list(map(Path, source))
        if not given:
            raise OnnxShiftError("no images were given")
        self._named = set(given)
        self._paths = [found for path in given for found in (_find(path) if path.is_dir() else [path])]

    def __len__(self) -> int:
        return len(self._paths)

    def __iter__(self) -> Iterator["Picture"]:
        failures = 0
        for path in self._paths:
            try:
                picture = Picture(path)
            except OnnxShiftError as error:
                failures += 1
                if path in self._named or failures == len(self._paths):
                    raise
                warnings.warn(f"skipped: {error}", stacklevel=2)
            else:
                yield picture


def _find(folder: Path) -> list[Path]:
    found = [
        path
        for path in sorted(folder.rglob("*"))
        if path.suffix.lower() in _SUFFIXES
        and not path.is_dir()
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
    ]
    if not found:
        raise OnnxShiftError(f"the folder {folder} holds no JPEG, PNG, BMP, GIF, TIFF or WebP image")
    return found


class Picture:
    """A decoded image, turned upright by its EXIF tag. What is transparent is white."""

    def __init__(self, path: Path) -> None:
        from PIL import Image, ImageOps, UnidentifiedImageError

        self.path = path
        try:
            if path.exists() and not path.is_file():
                raise OSError("it is not a file")
            with Image.open(path, formats=_FORMATS) as file:
                image = ImageOps.exif_transpose(file)
        except UnidentifiedImageError:
            cause = "it is not a JPEG, PNG or other common image" if path.stat().st_size else "it is empty"
            raise OnnxShiftError(f"cannot read the image {path}: {cause}") from None
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            cause = getattr(error, "strerror", None) or str(error)
            raise OnnxShiftError(f"cannot read the image {path}: {cause}") from None
        self._white = 255.0
        if image.mode.startswith(("I", "F")):  # Converting deep grey to RGB would clip it at 255.
            self._white = 1.0 if image.mode == "F" else 65535.0
            image = Image.fromarray(np.asarray(image, np.float32))
        elif image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
        else:
            image = image.convert("RGB")
        self._image = image

    def cover(self, height: int, width: int) -> tuple[np.ndarray, Box]:
        """Scales the largest central box of that aspect to `[height, width, 3]` values from 0 to 1."""
        from PIL import Image

        full_width, full_height = self._image.size
        scale = min(full_width / width, full_height / height)
        left, top = max(full_width - width * scale, 0) / 2, max(full_height - height * scale, 0) / 2
        box = (left, top, full_width - left, full_height - top)
        scaled = np.asarray(self._image.resize((width, height), Image.Resampling.BICUBIC, box), np.float32)
        pixels = np.clip(scaled.reshape(height, width, -1) / self._white, 0, 1)
        return np.broadcast_to(pixels, (height, width, 3)), box
