"""Serializes a model from `load_model`, whatever its size.

Two files cannot be replaced in one step. So a data file always takes a name that is free, and the rename of
the model is the only step that changes what the output means. No existing data file is changed or removed:
another model may be using it.
"""

import contextlib
import filecmp
import itertools
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import onnx
import onnx_ir as ir
from onnx.external_data_helper import ExternalDataInfo

from onnxshift._errors import OnnxShiftError
from onnxshift._files import tensors
from onnxshift._files.atomic import atomic_write, publish, scratch_beside, write_errors

# Past this, weights go to a data file. Protobuf stops at 2 GB, and needs several copies in memory.
SINGLE_FILE_BYTES = 1 << 30
_ALIGNMENT = 4096  # Runtimes map external data straight into memory.


def to_proto(model: ir.Model) -> onnx.ModelProto:
    """Returns a ModelProto that holds all of its weights."""
    return _with_weights(ir.serde.serialize_model(model))


def save_model(model: ir.Model, path: str | os.PathLike[str]) -> Path | None:
    """Writes the model atomically. Returns its data file, if it is too large for one file."""
    with staged_model(model, Path(path)) as (_, data_file):
        return data_file


@contextlib.contextmanager
def staged_model(model: ir.Model, path: Path) -> Iterator[tuple[Path, Path | None]]:
    """Yields a complete, loadable copy and its data file. It becomes `path` unless the block raises."""
    proto = ir.serde.serialize_model(model)
    external = filter(tensors.is_external, tensors.all_tensors(proto))
    if os.path.realpath(path) in {ExternalDataInfo(t).location for t in external}:
        raise OnnxShiftError(f"cannot write {path}: it holds the input's weights")
    with atomic_write(path) as scratch, contextlib.ExitStack() as undo:
        data_file = None
        if _fits_one_file(proto):
            _with_weights(proto)
        else:
            data_file = _add_data_file(proto, path, undo)
        scratch.write_bytes(proto.SerializeToString())
        del proto
        yield scratch, data_file
        undo.pop_all()


@contextlib.contextmanager
def runnable(model: ir.Model, in_file: bool = False) -> Iterator[bytes | str]:
    """Yields what `onnxruntime.InferenceSession` takes: bytes, or a temporary path if large or `in_file`."""
    proto = ir.serde.serialize_model(model)
    del model  # A caller that drops its reference too frees those weights before the runtime loads.
    if not in_file and _fits_one_file(proto):
        content = _with_weights(proto).SerializeToString()
        del proto
        yield content
        return
    with contextlib.ExitStack() as cleanup:
        if not _fits_one_file(proto) and (folder := _point_at_data_in_place(proto)):
            path = cleanup.enter_context(scratch_beside(folder / "model.onnx"))
        else:
            folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="onnxshift-")))
            path = folder / "model.onnx"
            with write_errors(path):
                _write_weights(proto, folder / "model.data", "model.data")
        with write_errors(path):
            path.write_bytes(proto.SerializeToString())
        del proto
        yield str(path)


def _point_at_data_in_place(proto: onnx.ModelProto) -> Path | None:
    """Spares copying gigabytes, where a small model can be written beside them. Returns that folder."""
    every = list(tensors.all_tensors(proto))
    places = [(tensor, ExternalDataInfo(tensor)) for tensor in every if tensors.is_external(tensor)]
    inside = sum(tensors.byte_size(tensor) for tensor in every if not tensors.is_external(tensor))
    if not places or inside > SINGLE_FILE_BYTES:
        return None
    folder = Path(os.path.commonpath({Path(place.location).parent for _, place in places}))
    if not os.access(folder, os.W_OK):
        return None
    for tensor, place in places:
        tensors.point_outside(tensor, Path(place.location).relative_to(folder), place.offset or 0)
    return folder


def _add_data_file(proto: onnx.ModelProto, path: Path, undo: contextlib.ExitStack) -> Path:
    with scratch_beside(path) as scratch:
        moved = _write_weights(proto, scratch, "")
        for number in itertools.count():
            data_file = path.with_name(f"{path.name}.{number}.data" if number else f"{path.name}.data")
            try:
                data_file.touch(exist_ok=False)  # Claims the name against a concurrent writer.
            except FileExistsError:
                if not data_file.is_symlink() and filecmp.cmp(scratch, data_file, shallow=False):
                    break
            else:
                undo.callback(data_file.unlink)
                publish(scratch, data_file)
                break
    for tensor, offset in moved:
        tensors.point_outside(tensor, data_file.name, offset)
    return data_file


def _write_weights(proto: onnx.ModelProto, path: Path, location: str) -> list[tuple[onnx.TensorProto, int]]:
    """Moves the large tensors to a file, one at a time. Returns each with its offset."""
    moved = []
    with path.open("wb") as file:
        for tensor in tensors.all_tensors(proto):
            if (
                tensor.data_type != onnx.TensorProto.STRING
                and tensors.byte_size(tensor) >= tensors.SMALL_BYTES
            ):
                file.write(bytes(-file.tell() % _ALIGNMENT))
                moved.append((tensor, file.tell()))
                ir.serde.deserialize_tensor(tensor).tofile(file)  # type: ignore[attr-defined]
                tensors.point_outside(tensor, location, moved[-1][1])
    return moved


def _fits_one_file(proto: onnx.ModelProto) -> bool:
    return sum(map(tensors.byte_size, tensors.all_tensors(proto))) <= SINGLE_FILE_BYTES


def _with_weights(proto: onnx.ModelProto) -> onnx.ModelProto:
    for tensor in filter(tensors.is_external, tensors.all_tensors(proto)):
        tensors.move_inside(tensor)
    return proto
