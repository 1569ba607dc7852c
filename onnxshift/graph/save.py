"""Serializes a model from `load_model`, whatever its size.

Two files cannot be replaced in one step. So a data file always takes a name that is free, and the rename of
the model is the only step that changes what the output means. No existing data file is changed or removed:
another model may be using it.
"""

import contextlib
import filecmp
import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np
import onnx
import onnx_ir as ir
from onnx.external_data_helper import ExternalDataInfo

from onnxshift.errors import OnnxShiftError
from onnxshift.graph import external, maps, protos
from onnxshift.graph.atomic import atomic_write, publish, scratch_beside, unwinding_on_signals, write_errors
from onnxshift.graph.load import HAS_RAW_TEXT
from onnxshift.graph.normalize import fix_names
from onnxshift.graph.temporary import temporary_folder

# Past this, weights go to a data file. Protobuf stops at 2 GB, and needs several copies in memory.
SINGLE_FILE_BYTES = 1 << 30
_STREAMED_BYTES = 64 << 10
_ALIGNMENT = 4096  # Runtimes map external data straight into memory.


def serialize(model: ir.Model) -> onnx.ModelProto:
    """Every model leaves the IR through here, so no edit has to keep names unique."""
    fix_names(model.graph)
    for node in model.graph.all_nodes():
        for value in node.outputs:
            if value.type is None:  # A file cannot hold a shape alone, and the IR would warn of each one.
                value.shape = None
    proto = ir.serde.serialize_model(model)
    maps.restore(model, proto)
    if model.meta.get(HAS_RAW_TEXT):
        protos.restore_text(proto)
    return proto


def stream(model: ir.Model, file: IO[bytes], data_folder: Path | None = None) -> None:
    """Writes a model of under 2 GB, without a copy of its weights in memory.

    With `data_folder`, external data stays where it is, and is named from there.
    """
    large = {
        value: tensor
        for value in model.graph.initializers.values()
        if (tensor := value.const_value) is not None
        and tensor.dtype != ir.DataType.STRING
        and tensor.nbytes >= _STREAMED_BYTES
        and not (data_folder and isinstance(tensor, ir.ExternalTensor))
    }
    for value in large:
        value.const_value = ir.tensor(np.empty(0, np.float32))
    try:
        skeleton = serialize(model)
    finally:
        for value, tensor in large.items():
            value.const_value = tensor
    _point_into(skeleton, data_folder) if data_folder else _with_weights(skeleton)
    names, initializers = {value.name for value in large}, skeleton.graph.initializer
    for index in reversed(range(len(initializers))):
        if initializers[index].name in names:
            del initializers[index]
    file.write(skeleton.SerializeToString())
    # Messages that follow one another are read as one. So each weight is a model of its own, up to its bytes.
    for value, tensor in large.items():
        head = onnx.TensorProto(name=value.name, data_type=tensor.dtype, dims=tensor.shape.numpy())
        wire = head.SerializeToString() + _opening(head.RAW_DATA_FIELD_NUMBER, tensor.nbytes)
        for field in (onnx.GraphProto.INITIALIZER_FIELD_NUMBER, onnx.ModelProto.GRAPH_FIELD_NUMBER):
            wire = _opening(field, len(wire) + tensor.nbytes) + wire
        file.write(wire)
        tensor.tofile(file)  # type: ignore[attr-defined]


def data_home(model: ir.Model) -> Path | None:
    """Returns the innermost folder that holds all of the model's external data."""
    tensors = (value.const_value for graph in model.graphs() for value in graph.initializers.values())
    folders = {Path(tensor.path).parent for tensor in tensors if isinstance(tensor, ir.ExternalTensor)}
    return Path(os.path.commonpath(folders)) if folders else None


def _opening(field: int, size: int) -> bytes:
    """protobuf's tag and length of a field that holds `size` bytes."""
    groups = [size >> shift & 127 for shift in range(0, size.bit_length(), 7)]
    return bytes([field << 3 | 2, *(group | 128 for group in groups[:-1]), groups[-1]])


def to_proto(model: ir.Model) -> onnx.ModelProto:
    """Returns a ModelProto that holds all of its weights."""
    return _with_weights(serialize(model))


def save_model(model: ir.Model, path: str | os.PathLike[str]) -> Path | None:
    """Writes the model atomically. Returns its data file, if it is too large for one file."""
    with staged_model(model, Path(path)) as (_, data_file):
        return data_file


@contextlib.contextmanager
def staged_model(model: ir.Model, path: Path) -> Iterator[tuple[Path, Path | None]]:
    """Yields a complete, loadable copy and its data file. It becomes `path` unless the block raises."""
    proto = serialize(model)
    outside = filter(protos.is_external, protos.all_tensors(proto))
    if os.path.realpath(path) in {ExternalDataInfo(t).location for t in outside}:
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
def runnable(model: ir.Model) -> Iterator[bytes | str]:
    """Yields what `onnxruntime.InferenceSession` takes: bytes, or a temporary path for a very large model."""
    proto, home = serialize(model), data_home(model)
    del model  # A caller that drops its reference too frees those weights before the runtime loads.
    if _fits_one_file(proto):
        content = _with_weights(proto).SerializeToString()
        del proto
        yield content
        return
    with unwinding_on_signals(), contextlib.ExitStack() as cleanup:
        inside = (tensor for tensor in protos.all_tensors(proto) if not protos.is_external(tensor))
        # A small model beside the data spares copying gigabytes.
        if home and os.access(home, os.W_OK) and sum(map(protos.byte_size, inside)) <= SINGLE_FILE_BYTES:
            _point_into(proto, home)
            path = cleanup.enter_context(scratch_beside(home / "model.onnx"))
        else:
            folder = cleanup.enter_context(temporary_folder())
            path = folder / "model.onnx"
            with write_errors(path):
                _write_weights(proto, folder / "model.data", "model.data")
        with write_errors(path):
            path.write_bytes(proto.SerializeToString())
        del proto
        yield str(path)


def _point_into(proto: onnx.ModelProto, folder: Path) -> None:
    for tensor in filter(protos.is_external, protos.all_tensors(proto)):
        place = ExternalDataInfo(tensor)
        if Path(place.location).is_relative_to(folder):
            protos.point_outside(tensor, Path(place.location).relative_to(folder), place.offset or 0)
        else:
            external.move_inside(tensor)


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
                undo.callback(_withdraw, data_file)
                publish(scratch, data_file)
                break
    for tensor, offset in moved:
        protos.point_outside(tensor, data_file.name, offset)
    return data_file


def _withdraw(data_file: Path) -> None:
    # On Windows, the session of a check that failed may still have it mapped. That failure matters more.
    with contextlib.suppress(PermissionError):
        data_file.unlink()


def _write_weights(proto: onnx.ModelProto, path: Path, location: str) -> list[tuple[onnx.TensorProto, int]]:
    """Moves the large tensors to a file, one at a time. Returns each with its offset."""
    moved = []
    with path.open("wb") as file:
        for tensor in protos.all_tensors(proto):
            if tensor.data_type != onnx.TensorProto.STRING and protos.byte_size(tensor) >= protos.SMALL_BYTES:
                file.write(bytes(-file.tell() % _ALIGNMENT))
                moved.append((tensor, file.tell()))
                ir.serde.deserialize_tensor(tensor).tofile(file)  # type: ignore[attr-defined]
                protos.point_outside(tensor, location, moved[-1][1])
    return moved


def _fits_one_file(proto: onnx.ModelProto) -> bool:
    return sum(map(protos.byte_size, protos.all_tensors(proto))) <= SINGLE_FILE_BYTES


def _with_weights(proto: onnx.ModelProto) -> onnx.ModelProto:
    for tensor in filter(protos.is_external, protos.all_tensors(proto)):
        external.move_inside(tensor)
    return proto
