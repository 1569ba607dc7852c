"""Reads samples from wherever users have them: feed dicts, a reader, array files or images."""

import contextlib
import functools
import os
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import onnx_ir as ir

from onnxshift.errors import OnnxShiftError
from onnxshift.samples.fit import Feeds, fit
from onnxshift.samples.image_input import ImageInput, fed_inputs
from onnxshift.samples.images import Images, Picture, Preprocessing, evenly_spread, files_in
from onnxshift.samples.store import Sample, Store

_ARRAY_SUFFIXES = (".npz", ".npy")
_STORED_IMAGES = 200
_Named = Iterator[tuple[str, Feeds]]


class Reader(Protocol):
    """ONNX Runtime's `CalibrationDataReader`."""

    def get_next(self) -> Mapping[str, Any] | None: ...


Data = Iterable[Any] | Reader | str | os.PathLike[str]


def read_samples(
    model: ir.Model,
    data: Data | None,
    preprocessing: Preprocessing | None = None,
    *,
    limit: int | None = None,
    image_only: bool = False,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> list[Sample]:
    """Reads and checks all the data at once, so that a fault in it shows before any work is done.

    `data` is feed dicts, a reader, or paths; what this function returned passes through. Stacked samples are
    parted. With a `limit`, that many are kept, evenly spread. `progress` counts images. With
    `image_only`, an image makes a sample even where the model has other inputs, which it leaves out.
    """
    inputs, store = fed_inputs(model), Store()
    samples: list[Sample] = []
    paths: list[Path] = []
    for index, item in enumerate(_items(data)):
        if isinstance(item, Sample):
            samples.append(item)
        elif isinstance(item, str | os.PathLike):
            paths.append(Path(item))
        else:
            samples += (store.add(*run) for run in _from_item(inputs, item, f"sample {index}", limit))
    arrays, images = _sort_paths(paths)
    for path in evenly_spread(arrays, limit or len(arrays)):
        samples += (store.add(*run) for run in _from_file(inputs, path, limit))
    if images:
        image = ImageInput(model, preprocessing)
        if image.other_inputs and not image_only:
            others = [value.name for value in image.other_inputs]
            raise OnnxShiftError(f"images cannot fill the inputs {others}: save every input in .npz files")
        samples += _from_images(image, Images(images), store, limit, progress)
    if not samples:
        is_spent = isinstance(data, Iterator) or hasattr(data, "get_next")
        raise OnnxShiftError("no sample data was given" + ": it is empty, or was already read" * is_spent)
    return evenly_spread(samples, limit or len(samples))


def _items(data: Any) -> Iterator[Any]:
    if isinstance(data, str | os.PathLike | Mapping) or hasattr(data, "shape"):
        yield data
    elif hasattr(data, "get_next"):
        while feeds := data.get_next():
            yield feeds
    elif isinstance(data, Iterable):
        yield from data
    elif data is not None:
        raise OnnxShiftError(
            f"expected feed dicts, a CalibrationDataReader or paths as the data, got {type(data).__name__}"
        )


def _from_item(inputs: Sequence[ir.Value], item: Any, name: str, limit: int | None) -> _Named:
    if hasattr(item, "shape") and len(inputs) == 1:
        item = {inputs[0].name: item}
    if not isinstance(item, Mapping):
        names = [value.name for value in inputs]
        raise OnnxShiftError(
            f"{name} is of type {type(item).__name__}: expected a dict with the keys {names}"
        )
    runs = fit(inputs, item, name)
    for index in evenly_spread(range(len(runs)), limit or len(runs)):
        yield f"{name}[{index}]" if len(runs) > 1 else name, runs[index]


def _sort_paths(paths: list[Path]) -> tuple[list[Path], list[Path]]:
    """The array files, and the images with their folders."""
    arrays: list[Path] = []
    images: list[Path] = []
    for path in paths:
        if not path.exists():
            raise OnnxShiftError(f"cannot read {path}: there is no such file or folder")
        if not path.is_dir():
            (arrays if path.suffix.lower() in _ARRAY_SUFFIXES else images).append(path)
            continue
        found, pictures = files_in(path, _ARRAY_SUFFIXES), files_in(path)
        if not found and not pictures:
            raise OnnxShiftError(f"the folder {path} holds no image, and no .npz or .npy file")
        # The fewer are strays, such as a file of labels among photographs, or a preview among arrays.
        is_arrays = len(found) >= len(pictures)
        if found and pictures:
            kinds = ("array files", "images")[:: 1 if is_arrays else -1]
            warnings.warn(f"the {kinds[0]} in {path} are used, and its {kinds[1]} are not", stacklevel=3)
        if is_arrays:
            arrays += found
        else:
            images.append(path)
    return arrays, images


def _from_file(inputs: Sequence[ir.Value], path: Path, limit: int | None) -> _Named:
    """Keys that name no input hold labels and the like, unless no key names one."""
    arrays, names = _load(path), [str(value.name) for value in inputs]
    positions = [f"arr_{index}" for index in range(len(names))]
    if set(names) <= set(arrays):
        items = {str(path): {name: arrays[name] for name in names}}
    elif list(arrays) == positions:
        items = {str(path): dict(zip(names, arrays.values(), strict=True))}
    elif len(names) == 1 and arrays:
        rank = max(array.ndim for array in arrays.values())
        items = {f"{path}[{key!r}]": {names[0]: each} for key, each in arrays.items() if each.ndim == rank}
    else:
        items = {str(path): arrays}
    for name, item in items.items():
        yield from _from_item(inputs, item, name, limit)


def _load(path: Path) -> dict[str, np.ndarray]:
    try:
        if not path.is_file():
            raise OSError("it is not a regular file")
        loaded = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return {"arr_0": loaded}
        with contextlib.closing(loaded):
            return {key: np.asarray(array) for key, array in loaded.items()}
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        cause = getattr(error, "strerror", None) or str(error)
        if "pickle" in cause or "objects" in cause:
            cause = "it does not hold plain arrays; save them with numpy.savez(file, **feeds)"
        raise OnnxShiftError(f"cannot read {path}: {cause}") from None


def _from_images(
    image: ImageInput, pictures: Images, store: Store, limit: int | None, progress: Callable[[int, int], None]
) -> Iterator[Sample]:
    """Past the first few, an image is decoded again when it is used, so a folder may be of any size."""

    def feeds(picture: Picture) -> Feeds:
        return image.feeds(picture.cover(*image.size)[0])

    def reread(path: Path) -> Feeds:
        return feeds(Picture(path, max(image.size)))

    pictures.thin(limit or len(pictures))
    for done, picture in enumerate(pictures.read(max(image.size)), 1):
        name = str(picture.path)
        is_stored = done <= _STORED_IMAGES
        load = store.add(name, feeds(picture)).feeds if is_stored else functools.partial(reread, picture.path)
        yield Sample(name, load, image.preprocessing.describe(image.dtype))
        progress(done, len(pictures))
