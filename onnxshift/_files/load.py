"""Turns a path, bytes or a ModelProto into an IR model, or says why it is not a model."""

import functools
import os
import stat
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from onnxshift._errors import OnnxShiftError
from onnxshift._files import tensors

ModelSource = str | os.PathLike[str] | bytes | onnx.ModelProto

_LFS_POINTER = b"version https://git-lfs"
_LFS_ADVICE = "is a Git LFS pointer, not the file itself: run `git lfs pull`"
_CHECKPOINT = "not an ONNX model: export the network to ONNX first"
_IMAGE = "is an image, not an ONNX model"
# (offset, magic bytes, cause)
_OTHER_FORMATS = (
    (0, _LFS_POINTER, _LFS_ADVICE),
    (0, b"PK\x03\x04", f"is a zip archive such as a PyTorch or Keras checkpoint, {_CHECKPOINT}"),
    (0, b"\x80", f"is a Python pickle such as a PyTorch checkpoint, {_CHECKPOINT}"),
    (8, b'{"', f"is a safetensors checkpoint, {_CHECKPOINT}"),
    (0, b"\x89HDF", f"is an HDF5 checkpoint, {_CHECKPOINT}"),
    (4, b"TFL3", f"is a TensorFlow Lite file, {_CHECKPOINT}"),
    (4, b"ORTM", "is in ONNX Runtime's own .ort format: give the .onnx file that it was made from"),
    (0, b"\xff\xd8\xff", _IMAGE),
    (0, b"\x89PNG", _IMAGE),
    (0, b"\x1f\x8b", "is compressed with gzip: unpack it first"),
    (0, b"<", "is a web page or XML, not an ONNX model: if it was downloaded, use the raw file's link"),
    (0, b"\x08", "is cut off or damaged: copy or download it again"),  # A model begins with its IR version.
)


class OutsideFolderError(OnnxShiftError):
    """A model asks for a file that it may not read."""


def load_model(source: ModelSource, data_folder: str | os.PathLike[str] | None = None) -> ir.Model:
    """Returns a model that shares nothing with `source`.

    External data is checked now and read on use: such a tensor is an `ir.ExternalTensor` whose location is
    absolute, so serialize the model with this package's functions. `data_folder` holds the external data of
    a model given as bytes or a ModelProto.
    """
    path = os.fspath(source) if isinstance(source, str | os.PathLike) else None
    name = "the model" if path is None else path
    try:
        proto = _parse(source)
        if path is None:
            _check_external_data(proto, [] if data_folder is None else [Path(data_folder).resolve()])
        else:
            _check_external_data(proto, _homes(Path(path)))
        _check_inline_data(proto)
        _densify_initializers(proto)
        return ir.serde.deserialize_model(proto)
    except OnnxShiftError as error:
        raise type(error)(f"{name} {error}") from None
    except OSError as error:
        raise OnnxShiftError(f"cannot read {name}: {error.strerror}") from None
    except (ir.serde.SerdeError, ValueError, IndexError) as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise OnnxShiftError(f"{name} is not a valid ONNX model: {' '.join(str(cause).split())}") from error


def _parse(source: ModelSource) -> onnx.ModelProto:
    proto = onnx.ModelProto()
    if isinstance(source, onnx.ModelProto):
        if not source.HasField("graph"):
            raise OnnxShiftError("has no graph")
        proto.CopyFrom(source)  # The IR writes through to the messages that it wraps.
        return proto
    content = source if isinstance(source, bytes) else _read(Path(source))
    if not content:
        raise OnnxShiftError("is empty")
    try:
        proto.ParseFromString(content)
    except DecodeError:
        proto.Clear()
    # A cut between two fields still parses, and the opset list comes after the graph.
    if not (proto.HasField("graph") and proto.opset_import):
        causes = (cause for offset, magic, cause in _OTHER_FORMATS if content.startswith(magic, offset))
        raise OnnxShiftError(next(causes, "is not an ONNX model"))
    return proto


def _read(path: Path) -> bytes:
    status = path.stat()
    if stat.S_ISDIR(status.st_mode):
        raise OnnxShiftError("is a folder: give the .onnx file")
    if not stat.S_ISREG(status.st_mode):
        raise OnnxShiftError("is not a regular file")
    if status.st_size > onnx.checker.MAXIMUM_PROTOBUF:
        raise OnnxShiftError("is not an ONNX model: one holds under 2 GB, and the rest as external data")
    return path.read_bytes()


def _homes(model_path: Path) -> list[Path]:
    """The folders that may hold a model's data: its own, and its target's if it is a link.

    In a Hugging Face cache every file is a link into the repository's or the cache's `blobs` folder.
    """
    folder = model_path.parent.resolve()
    homes = [folder, model_path.resolve().parent]
    for above in folder.parents:
        if above.match("*--*/snapshots"):
            homes += above.parent / "blobs", above.parent.parent / "blobs"
    return homes


def _check_inline_data(model: onnx.ModelProto) -> None:
    for tensor in tensors.all_tensors(model):
        if tensor.HasField("raw_data") and len(tensor.raw_data) < tensors.byte_size(tensor):
            raise OnnxShiftError(f"is damaged: {tensor.name!r} has less data than its shape needs")


def _check_external_data(model: onnx.ModelProto, homes: list[Path]) -> None:
    find = functools.cache(lambda location: _find_data_file(location, homes))
    for tensor in filter(tensors.is_external, tensors.all_tensors(model)):
        place = onnx.external_data_helper.ExternalDataInfo(tensor)
        path, file_size = find(place.location)
        offset, size = place.offset or 0, tensors.byte_size(tensor)
        if min(offset, *tensor.dims, 0) < 0 or place.length not in (None, 0, size):
            raise OnnxShiftError(f"is damaged: the shape of {tensor.name!r} does not fit its external data")
        if offset + size > file_size:
            raise OnnxShiftError(
                f"needs {offset + size:,} bytes of external data from {place.location!r}, "
                f"which is cut off at {file_size:,}"
            )
        tensors.point_outside(tensor, path, offset)
        if size < tensors.SMALL_BYTES:
            tensors.move_inside(tensor)


def _find_data_file(location: str, homes: list[Path]) -> tuple[Path, int]:
    """Returns the real path and the size of an external data file."""
    needs = f"keeps its weights in the external data file {location!r}, which"
    if not homes:
        raise OnnxShiftError(f"{needs} cannot be found without a folder: pass the model's path")
    if Path(location).is_absolute() or os.path.normpath(location).split("/")[0] == "..":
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
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise OnnxShiftError(f"{needs} {_LFS_ADVICE}")
            return path, file.seek(0, os.SEEK_END)
    except OSError as error:
        raise OnnxShiftError(f"{needs} cannot be read: {error.strerror}") from None


def _densify_initializers(model: onnx.ModelProto) -> None:
    """The IR would drop sparse initializers without a word."""
    for graph in tensors.all_graphs(model):
        for sparse in graph.sparse_initializer:
            values, indices = (
                ir.serde.deserialize_tensor(t).numpy() for t in (sparse.values, sparse.indices)
            )
            dense = np.zeros(sparse.dims, values.dtype)
            dense[tuple(indices.T) if indices.ndim == 2 else np.unravel_index(indices, dense.shape)] = values
            graph.initializer.append(onnx.numpy_helper.from_array(dense, sparse.values.name))
        graph.ClearField("sparse_initializer")
