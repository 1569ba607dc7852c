"""Turns a path, bytes or a ModelProto into an IR model, or says why it is not a model."""

import os
import stat
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from onnxshift.errors import OnnxShiftError
from onnxshift.graph import external, protos

ModelSource = str | os.PathLike[str] | bytes | onnx.ModelProto
# Keys of `model.meta`: whether some text was not UTF-8, and the external data files as the model names them.
HAS_RAW_TEXT, EXTERNAL_FILES = "onnxshift.has_raw_text", "onnxshift.external_files"

_CHECKPOINT = "not an ONNX model: export the network to ONNX first"
_IMAGE = "is an image, not an ONNX model"
# (offset, magic bytes, cause)
_OTHER_FORMATS = (
    (0, external.LFS_POINTER, external.LFS_ADVICE),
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


def load_model(source: ModelSource, data_folder: str | os.PathLike[str] | None = None) -> ir.Model:
    """Returns a model that shares nothing with `source`.

    External data is checked now and read on use: such a tensor is an `ir.ExternalTensor` whose location is
    absolute, so serialize the model with this package's functions. `data_folder` holds the external data, in
    place of the model's own folder.
    """
    path = os.fspath(source) if isinstance(source, str | os.PathLike) else None
    name = "the model" if path is None else path
    try:
        proto = parse(source)
        has_raw_text = protos.escape_text(proto)
        files = external.locate(proto, external.homes(path, data_folder))
        _check_inline_data(proto)
        _densify_initializers(proto)
        _type_passed_inputs(proto)
        model = ir.serde.deserialize_model(proto)
        model.meta.update({HAS_RAW_TEXT: has_raw_text, EXTERNAL_FILES: files})
        return model
    except OnnxShiftError as error:
        raise type(error)(f"{name} {error}") from None
    except OSError as error:
        raise OnnxShiftError(f"cannot read {name}: {error.strerror}") from None
    except (ir.serde.SerdeError, ValueError, IndexError) as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise OnnxShiftError(f"{name} is not a valid ONNX model: {' '.join(str(cause).split())}") from error


def parse(source: ModelSource) -> onnx.ModelProto:
    """Returns the message as it was saved, in a copy of its own."""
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


def _check_inline_data(model: onnx.ModelProto) -> None:
    for tensor in protos.all_tensors(model):
        if tensor.HasField("raw_data") and len(tensor.raw_data) < protos.byte_size(tensor):
            raise OnnxShiftError(f"is damaged: {tensor.name!r} has less data than its shape needs")


def _densify_initializers(model: onnx.ModelProto) -> None:
    """The IR would drop sparse initializers without a word."""
    for graph in protos.all_graphs(model):
        for sparse in graph.sparse_initializer:
            values, indices = (
                ir.serde.deserialize_tensor(t).numpy() for t in (sparse.values, sparse.indices)
            )
            dense = np.zeros(sparse.dims, values.dtype)
            dense[tuple(indices.T) if indices.ndim == 2 else np.unravel_index(indices, dense.shape)] = values
            graph.initializer.append(onnx.numpy_helper.from_array(dense, sparse.values.name))
        graph.ClearField("sparse_initializer")


def _type_passed_inputs(model: onnx.ModelProto) -> None:
    """The IR has one value for an input that is also an output, and would take the output's word for it."""
    for graph in protos.all_graphs(model):
        types = {value.name: value.type for value in graph.input}
        for output in graph.output:
            if output.name in types:
                output.type.CopyFrom(types[output.name])
