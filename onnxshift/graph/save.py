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
from typing import IO

import numpy as np
import onnx
import onnx_ir as ir
from onnx.external_data_helper import ExternalDataInfo

from onnxshift.errors import OnnxShiftError
from onnxshift.graph import external, protos
from onnxshift.graph.atomic import atomic_write, publish, scratch_beside, unwinding_on_signals, write_errors
from onnxshift.graph.load import HAS_RAW_TEXT
from onnxshift.graph.normalize import fix_names

# Past this, weights go to a data file. Protobuf stops at 2 GB, and needs several copies in memory.
SINGLE_FILE_BYTES = 1 << 30
_STREAMED_BYTES = 64 << 10
_ALIGNMENT = 4096  # Runtimes map external data straight into memory.


def serialize(model: ir.Model) -> onnx.ModelProto:
    """Every model leaves the IR through here, so no edit has to keep names unique."""
    fix_names(model.graph)
    proto = ir.serde.serialize_model(model)
    if model.meta.get(HAS_RAW_TEXT):
        protos.restore_text(proto)
    return proto


def stream(model: ir.Model, file: IO[bytes]) -> None:
    """Writes a model of under 2 GB with all of its weights, and never holds more than one of them twice.

    Messages that follow one another are read as one, so each large weight is a model of its own.
    """
    fix_names(model.graph)
    large = {
        value: tensor
        for value in model.graph.initializers.values()
        if (tensor := value.const_value) is not None and tensor.nbytes >= _STREAMED_BYTES
    }
    for value in large:
        value.const_value = ir.tensor(np.empty(0, np.float32))
    try:
        skeleton = to_proto(model)
    finally:
        for value, tensor in large.items():
            value.const_value = tensor
    names, initializers = {value.name for value in large}, skeleton.graph.initializer
    for index in reversed(range(len(initializers))):
        if initializers[index].name in names:
            del initializers[index]
    file.write(skeleton.SerializeToString())
    for value, tensor in large.items():
        part = onnx.ModelProto()
        ir.serde.serialize_tensor_into(weight := part.graph.initializer.add(), tensor)
        weight.name = str(value.name)
        file.write(_with_weights(part).SerializeToString())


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
    proto = serialize(model)
    del model  # A caller that drops its reference too frees those weights before the runtime loads.
    if _fits_one_file(proto):
        content = _with_weights(proto).SerializeToString()
        del proto
        yield content
        return
    with unwinding_on_signals(), contextlib.ExitStack() as cleanup:
        if folder := _point_at_data_in_place(proto):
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
    every = list(protos.all_tensors(proto))
    places = [(tensor, ExternalDataInfo(tensor)) for tensor in every if protos.is_external(tensor)]
    inside = sum(protos.byte_size(tensor) for tensor in every if not protos.is_external(tensor))
    if not places or inside > SINGLE_FILE_BYTES:
        return None
    folder = Path(os.path.commonpath({Path(place.location).parent for _, place in places}))
    if not os.access(folder, os.W_OK):
        return None
    for tensor, place in places:
        protos.point_outside(tensor, Path(place.location).relative_to(folder), place.offset or 0)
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
        protos.point_outside(tensor, data_file.name, offset)
    return data_file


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
