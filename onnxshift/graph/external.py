"""Finds a model's external data, and refuses any that lies outside its folder."""

import os
from collections.abc import Iterable
from pathlib import Path

import onnx

from onnxshift.errors import OnnxShiftError
from onnxshift.graph import protos

LFS_POINTER = b"version https://git-lfs"
LFS_ADVICE = "is a Git LFS pointer, not the file itself: run `git lfs pull`"


class OutsideFolderError(OnnxShiftError):
    """A model asks for a file that it may not read."""


def homes(model_path: str | None, data_folder: str | os.PathLike[str] | None) -> list[Path]:
    """The folders that may hold a model's data: its own, and its target's if it is a link.

    In a Hugging Face cache every file is a link into the repository's or the cache's `blobs` folder.
    """
    if data_folder is not None:
        folder = target = Path(data_folder).resolve()
    elif model_path is not None:
        folder, target = Path(model_path).parent.resolve(), Path(model_path).resolve().parent
    else:
        return []
    found = [folder, target]
    for above in folder.parents:
        if above.match("*--*/snapshots"):
            found += above.parent / "blobs", above.parent.parent / "blobs"
    return found


def locate(tensors: Iterable[onnx.TensorProto], homes: list[Path]) -> list[str]:
    """Checks each external tensor, and makes its location absolute. Returns the locations as they were."""
    files: dict[str, tuple[Path, int]] = {}
    for tensor in filter(protos.is_external, tensors):
        place = onnx.external_data_helper.ExternalDataInfo(tensor)
        if place.location not in files:
            files[place.location] = _find_data_file(place.location, homes)
        path, file_size = files[place.location]
        offset, size = place.offset or 0, protos.byte_size(tensor)
        if min(offset, *tensor.dims, 0) < 0 or place.length not in (None, 0, size):
            raise OnnxShiftError(f"is damaged: the shape of {tensor.name!r} does not fit its external data")
        if offset + size > file_size:
            raise OnnxShiftError(
                f"needs {offset + size:,} bytes of external data from {place.location!r}, "
                f"which is cut off at {file_size:,}"
            )
        protos.point_outside(tensor, path, offset)
        if size < protos.SMALL_BYTES:
            move_inside(tensor)
    return list(files)


def move_inside(tensor: onnx.TensorProto) -> None:
    """Reads a located tensor's bytes into the message."""
    place = onnx.external_data_helper.ExternalDataInfo(tensor)
    with Path(place.location).open("rb") as file:
        file.seek(place.offset or 0)
        tensor.raw_data = file.read(protos.byte_size(tensor))
    tensor.ClearField("data_location")
    tensor.ClearField("external_data")


def _find_data_file(location: str, homes: list[Path]) -> tuple[Path, int]:
    """Returns the real path and the size of an external data file."""
    needs = f"keeps its weights in the external data file {location!r}, which"
    if not homes:
        raise OnnxShiftError(f"{needs} cannot be found without a folder: pass the model's path")
    if Path(location).anchor or Path(os.path.normpath(location)).parts[:1] == ("..",):
        raise OutsideFolderError(f"{needs} is outside the model's folder")
    # A lone link to a model finds the data beside its target.
    folder = next((home for home in homes[:2] if os.path.lexists(home / location)), homes[0])
    path = Path(os.path.realpath(folder / location))
    if not any(map(path.is_relative_to, homes)):
        raise OutsideFolderError(f"{needs} links outside the model's folder: copy it there with `cp -L`")
    if not path.is_file():
        raise OnnxShiftError(f"{needs} is missing: put it beside the model")
    try:
        with path.open("rb") as file:
            if file.read(len(LFS_POINTER)) == LFS_POINTER:
                raise OnnxShiftError(f"{needs} {LFS_ADVICE}")
            return path, file.seek(0, os.SEEK_END)
    except OSError as error:
        raise OnnxShiftError(f"{needs} cannot be read: {error.strerror}") from None
