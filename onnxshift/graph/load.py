"""Turns a path, bytes or a ModelProto into an IR model, or says why it is not a model."""

import os

import numpy as np
import onnx
import onnx_ir as ir

from onnxshift.errors import OnnxShiftError
from onnxshift.graph import external, maps, protos
from onnxshift.graph.parse import ModelSource as ModelSource
from onnxshift.graph.parse import Parsed

# Keys of `model.meta`: whether some text was not UTF-8, and the external data files as the model names them.
HAS_RAW_TEXT, EXTERNAL_FILES = "onnxshift.has_raw_text", "onnxshift.external_files"


def load_model(source: ModelSource | Parsed, data_folder: str | os.PathLike[str] | None = None) -> ir.Model:
    """Returns a model that shares nothing with `source`.

    External data is checked now and read on use: such a tensor is an `ir.ExternalTensor` whose location is
    absolute, so serialize the model with this package's functions. `data_folder` holds the external data, in
    place of the model's own folder.
    """
    parsed = source if isinstance(source, Parsed) else Parsed(source)
    name = parsed.path or "the model"
    try:
        proto = parsed.take()
        has_raw_text = protos.escape_text(proto)
        tensors = list(protos.all_tensors(proto))
        files = external.locate(tensors, external.homes(parsed.path, data_folder))
        _check_inline_data(tensors)
        _densify_constants(proto)
        for graph in protos.all_graphs(proto):
            _densify_initializers(graph)
            _type_passed_inputs(graph)
        model = maps.deserialize(proto)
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
        is_valid = isinstance(cause, NotImplementedError)  # Such as a map type inside a subgraph.
        verdict = "cannot be rewritten" if is_valid else "is not a valid ONNX model"
        raise OnnxShiftError(f"{name} {verdict}: {' '.join(str(cause).split())}") from error


def _check_inline_data(tensors: list[onnx.TensorProto]) -> None:
    for tensor in tensors:
        if tensor.HasField("raw_data") and len(tensor.raw_data) < protos.byte_size(tensor):
            raise OnnxShiftError(f"is damaged: {tensor.name!r} has less data than its shape needs")


def _densify_initializers(graph: onnx.GraphProto) -> None:
    """The IR would drop sparse initializers without a word."""
    graph.initializer.extend(map(_dense, graph.sparse_initializer))
    graph.ClearField("sparse_initializer")


def _densify_constants(model: onnx.ModelProto) -> None:
    """The IR refuses a sparse Constant, which the runtime makes dense too."""
    for node in protos.all_nodes(model):
        for attribute in node.attribute if node.op_type == "Constant" else ():
            if attribute.HasField("sparse_tensor"):
                attribute.CopyFrom(onnx.helper.make_attribute("value", _dense(attribute.sparse_tensor)))


def _dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    values, indices = (ir.serde.deserialize_tensor(t).numpy() for t in (sparse.values, sparse.indices))
    dense = np.zeros(sparse.dims, values.dtype)
    dense[tuple(indices.T) if indices.ndim == 2 else np.unravel_index(indices, dense.shape)] = values
    return onnx.numpy_helper.from_array(dense, sparse.values.name)


def _type_passed_inputs(graph: onnx.GraphProto) -> None:
    """The IR has one value for an input that is also an output, and would take the output's word for it."""
    types = {value.name: value.type for value in graph.input}
    for output in graph.output:
        if output.name in types:
            output.type.CopyFrom(types[output.name])
