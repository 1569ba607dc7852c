"""Finds and decodes images as people have them, and turns their pixels into a model's input."""

import contextlib
import math
import os
import threading
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal, TypeVar

import numpy as np

from onnxshift.errors import OnnxShiftError

if TYPE_CHECKING:
    from PIL.Image import Image

ImageSource = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
Box = tuple[float, float, float, float]  # left, top, right, bottom
_Item = TypeVar("_Item")

_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP")
# The last ones cannot be read, and are listed so that a folder's photographs are not passed over in silence.
_SUFFIXES = (
    ".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".ppm", ".pgm", ".tif", ".tiff", ".webp",
    ".avif", ".heic", ".heif",
)  # fmt: skip
_MAX_PIXELS = 1 << 28
_OPENING = threading.Lock()  # Two threads could otherwise leave Pillow without its limit.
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

    def _preset(self, dtype: np.dtype) -> str:
        return self.normalize or ("raw" if dtype.kind in "iu" else "imagenet")

    def describe(self, dtype: np.dtype) -> str:
        """The normalization that an input of this type gets."""
        own = [
            f"{name} {list(values)}"
            for name in ("mean", "std")
            if (values := getattr(self, name)) is not None
        ]
        return ", ".join([self._preset(dtype)] * (len(own) < 2) + own + ["BGR"] * self.bgr)

    def apply(self, pixels: np.ndarray, channels: int, dtype: np.dtype) -> np.ndarray:
        """Turns `[H, W, 3]` pixels from 0 to 1 into `[H, W, channels]` input values."""
        preset = NORMALIZATIONS[self._preset(dtype)]
        mean = np.array(preset[0] if self.mean is None else self.mean, np.float32)
        std = np.array(preset[1] if self.std is None else self.std, np.float32)
        if channels == 1:
            luma = np.array([[0.299], [0.587], [0.114]], np.float32)
            pixels, mean, std = pixels @ luma, mean.mean(keepdims=True), std.mean(keepdims=True)
        values = ((pixels - mean) / std)[..., :: -1 if self.bgr else 1]
        if dtype.kind in "iu":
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

    def thin(self, count: int) -> None:
        """Keeps at most `count`, evenly spread, as a sorted folder often holds one class after another."""
        self._paths = evenly_spread(self._paths, count)

    def read(self, side: int = MAX_SIDE) -> Iterator["Picture"]:
        failures = 0
        for path in self._paths:
            try:
                picture = Picture(path, side)
            except OnnxShiftError as error:
                failures += 1
                if path in self._named or failures == len(self._paths):
                    raise
                warnings.warn(f"skipped: {error}", stacklevel=2)
            else:
                yield picture


def evenly_spread(items: Sequence[_Item], count: int) -> list[_Item]:
    count = min(count, len(items))
    return [items[(2 * index + 1) * len(items) // (2 * count)] for index in range(count)]


def files_in(folder: Path, suffixes: Sequence[str] = _SUFFIXES) -> list[Path]:
    """The images, or other files, in a folder and below it. Hidden ones are left out."""
    return [
        path
        for path in sorted(folder.rglob("*"))
        if path.suffix.lower() in suffixes
        and not path.is_dir()
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
    ]


def _find(folder: Path) -> list[Path]:
    if not (found := files_in(folder)):
        raise OnnxShiftError(f"the folder {folder} holds no JPEG, PNG, BMP, GIF, TIFF or WebP image")
    return found


class Picture:
    """A decoded image, turned upright by its EXIF tag. What is transparent is white.

    `side` is the most pixels across that will be asked for: a much larger JPEG is decoded at a smaller scale.
    """

    def __init__(self, path: Path, side: int = MAX_SIDE) -> None:
        from PIL import Image, UnidentifiedImageError

        self.path = path
        try:
            image, self._size = _decode(path, side)
        except UnidentifiedImageError:
            cause = (
                "it is not a JPEG, PNG, BMP, GIF, TIFF or WebP file" if path.stat().st_size else "it is empty"
            )
            raise OnnxShiftError(f"cannot read the image {path}: {cause}") from None
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            cause = getattr(error, "strerror", None) or str(error)
            raise OnnxShiftError(f"cannot read the image {path}: {cause}") from None
        self._white = 255.0
        if image.mode.startswith(("I", "F")):  # Converting deep grey to RGB would clip it at 255.
            levels = np.nan_to_num(np.asarray(image, np.float32), posinf=0, neginf=0)
            # A 32-bit file does not say which value is white.
            whites = (65535.0,) if image.mode.startswith("I;16") else (1.0, 255.0, 65535.0)
            self._white = next((white for white in whites if levels.max() <= white), float(levels.max()))
            image = Image.fromarray(levels)
        elif image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
        else:
            image = image.convert("RGB")
        self._image = image

    def cover(self, height: int, width: int) -> tuple[np.ndarray, Box]:
        """Scales the largest central box of that aspect to `[height, width, 3]` values from 0 to 1."""
        from PIL import Image

        full = np.array(self._size)
        margin = np.maximum(full - (full / (width, height)).min() * np.array((width, height)), 0) / 2
        corners = np.array([margin, full - margin])
        decoded = tuple((corners / full * self._image.size).ravel().tolist())
        scaled = np.asarray(
            self._image.resize((width, height), Image.Resampling.BICUBIC, decoded), np.float32
        )
        pixels = np.clip(scaled.reshape(height, width, -1) / self._white, 0, 1)
        return np.broadcast_to(pixels, (height, width, 3)), tuple(corners.ravel().tolist())


def _decode(path: Path, side: int) -> tuple["Image", tuple[int, int]]:
    """Returns the upright image, and the width and height that it has in full."""
    from PIL import ExifTags, Image, ImageOps

    if path.exists() and not path.is_file():
        raise OSError("it is a folder" if path.is_dir() else "it is not a regular file")
    with path.open("rb") as file:
        is_jpeg = file.read(3) == b"\xff\xd8\xff"
        file.seek(0)
        # Pillow refuses a phone's 200 megapixels, which take little memory at a smaller scale. So while it
        # reads a JPEG's header, our limit below stands in for its own.
        with _OPENING:
            limit = Image.MAX_IMAGE_PIXELS
            try:
                Image.MAX_IMAGE_PIXELS = None if is_jpeg else limit
                image = Image.open(file, formats=_FORMATS)
            finally:
                Image.MAX_IMAGE_PIXELS = limit
        width, height = image.size
        if width * height > _MAX_PIXELS:
            raise OSError(f"it has {width}x{height} pixels, and the limit is {_MAX_PIXELS:,} in all")
        image.draft(None, (2 * side, 2 * side))
        image.load()
        with contextlib.suppress(SyntaxError):  # Viewers too show an image whose EXIF block is damaged.
            is_turned = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
            return ImageOps.exif_transpose(image), (height, width) if is_turned else (width, height)
    return image, (width, height)
