"""Finds every tensor of a ModelProto, and moves a tensor's bytes in or out of it."""

import os
from collections.abc import Iterable, Iterator

import onnx
import onnx_ir as ir

# Shapes, pads and filters stay in the graph, where shape inference can read them.
SMALL_BYTES = 1024


def all_graphs(model: onnx.ModelProto) -> Iterator[onnx.GraphProto]:
    yield model.graph
    for attribute in _all_attributes(model):
        yield from _subgraphs(attribute)


def all_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    yield from _initializers(model.graph)
    for attribute in _all_attributes(model):
        if attribute.HasField("t"):
            yield attribute.t
        yield from attribute.tensors
        for graph in _subgraphs(attribute):
            yield from _initializers(graph)


def is_external(tensor: onnx.TensorProto) -> bool:
    return tensor.data_location == onnx.TensorProto.EXTERNAL


def byte_size(tensor: onnx.TensorProto) -> int:
    if tensor.data_type == onnx.TensorProto.STRING:
        return sum(map(len, tensor.string_data))
    return ir.serde.deserialize_tensor(tensor).nbytes


def move_inside(tensor: onnx.TensorProto) -> None:
    """Reads an external tensor's bytes into the message."""
    tensor.raw_data = ir.serde.deserialize_tensor(tensor).tobytes() if byte_size(tensor) else b""
    tensor.ClearField("data_location")
    tensor.ClearField("external_data")


def point_outside(tensor: onnx.TensorProto, location: str | os.PathLike[str], offset: int) -> None:
    """Drops the tensor's own bytes and says where they lie."""
    entries = {"location": location, "offset": offset, "length": byte_size(tensor)}
    for field in ("raw", "float", "double", "int32", "int64", "uint64", "external"):
        tensor.ClearField(f"{field}_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))


def _initializers(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from graph.initializer
    for sparse in graph.sparse_initializer:
        yield from (sparse.values, sparse.indices)


def _subgraphs(attribute: onnx.AttributeProto) -> Iterable[onnx.GraphProto]:
    return [attribute.g] if attribute.HasField("g") else attribute.graphs


def _all_attributes(model: onnx.ModelProto) -> Iterator[onnx.AttributeProto]:
    pending = [attribute for node in model.graph.node for attribute in node.attribute]
    for function in model.functions:
        pending += function.attribute_proto
        pending += (attribute for node in function.node for attribute in node.attribute)
    while pending:
        yield (attribute := pending.pop())
        for graph in _subgraphs(attribute):
            pending += (inner for node in graph.node for inner in node.attribute)
