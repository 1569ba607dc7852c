"""Walks a ModelProto, and mends what the IR would lose or refuse."""

import math
import os
from collections.abc import Iterator
from typing import Any

import onnx
from google.protobuf.wrappers_pb2 import BytesValue

# Shapes, pads and filters stay in the graph, where shape inference can read them.
SMALL_BYTES = 1024
# Domains that ONNX Runtime serves itself, and in which no rewrite looks.
BLOCKED_DOMAIN = "com.microsoft.nchwc"
RUNTIME_DOMAINS = ("", "ai.onnx", "ai.onnx.ml", "com.microsoft", BLOCKED_DOMAIN)
# What it serves in the standard domain beside ONNX's ops: its own, and up to opset 9 some that ONNX withdrew.
RUNTIME_OPS = ("MemcpyFromHost", "MemcpyToHost", "SimplifiedLayerNormalization")
WITHDRAWN_OPS = ("Affine", "Crop", "DynamicSlice", "ImageScaler", "ParametricSoftplus", "Scale", "ScaledTanh")

_PACKED_BITS = {"INT4": 4, "UINT4": 4, "FLOAT4E2M1": 4, "INT2": 2, "UINT2": 2}
_ESCAPED = "\ue000"  # Marks a string that holds bytes, one to a character.
_PROSE = ("doc_string", "key", "value", "producer_name", "producer_version")


def all_nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    pending = [*model.graph.node, *(node for function in model.functions for node in function.node)]
    for node in pending:
        yield node
        for graph in _subgraphs(node):
            pending += graph.node


def all_graphs(model: onnx.ModelProto) -> Iterator[onnx.GraphProto]:
    yield model.graph
    for node in all_nodes(model):
        yield from _subgraphs(node)


def all_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    for graph in all_graphs(model):
        yield from graph.initializer
        for sparse in graph.sparse_initializer:
            yield from (sparse.values, sparse.indices)
    defaults = (function.attribute_proto for function in model.functions)
    for attributes in (*defaults, *(node.attribute for node in all_nodes(model))):
        for attribute in attributes:
            yield from [attribute.t] if attribute.HasField("t") else attribute.tensors


def is_external(tensor: onnx.TensorProto) -> bool:
    return tensor.data_location == onnx.TensorProto.EXTERNAL


def byte_size(tensor: onnx.TensorProto) -> int:
    name = onnx.TensorProto.DataType.Name(tensor.data_type)
    if name in ("STRING", "UNDEFINED"):
        return sum(map(len, tensor.string_data))
    bits = _PACKED_BITS.get(name) or 8 * onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
    return -(-math.prod(tensor.dims) * bits // 8)


def point_outside(tensor: onnx.TensorProto, location: str | os.PathLike[str], offset: int) -> None:
    """Drops the tensor's own bytes and says where they lie."""
    entries = {"location": location, "offset": offset, "length": byte_size(tensor)}
    for field in ("raw", "float", "double", "int32", "int64", "uint64", "external"):
        tensor.ClearField(f"{field}_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))


def escape_text(model: onnx.ModelProto) -> bool:
    """protobuf reads text that is not UTF-8, as bytes, but cannot write it. Tells whether there was any."""
    found = False
    for message, field in _string_fields(model):
        text = getattr(message, field.name)
        if isinstance(text, bytes):
            setattr(message, field.name, _ESCAPED + text.decode("latin-1"))
            found = True
        elif not isinstance(text, str) and bytes in map(type, text):
            text[:] = [
                _ESCAPED + each.decode("latin-1") if isinstance(each, bytes) else each for each in text
            ]
    return found


def restore_text(model: onnx.ModelProto) -> None:
    """Gives descriptions and metadata their own bytes again. Names stay escaped, and still match."""
    for message, field in _string_fields(model):
        if field.name in _PROSE and (text := getattr(message, field.name)).startswith(_ESCAPED):
            wire = BytesValue(value=text[1:].encode("latin-1")).SerializeToString()
            message.MergeFromString(bytes([field.number << 3 | 2]) + wire[1:])  # The same, under its own tag.


def _string_fields(model: onnx.ModelProto) -> Iterator[tuple[Any, Any]]:
    pending: list[Any] = [model]
    while pending:
        message = pending.pop()
        if isinstance(message, onnx.TensorProto):  # Listing its fields would copy its data.
            fields = message.DESCRIPTOR.fields_by_name
            yield from ((message, fields[name]) for name in ("name", "doc_string"))
            pending += message.metadata_props
            continue
        for field, value in message.ListFields():
            if field.type == field.TYPE_STRING:
                yield message, field
            elif field.message_type:
                pending += [value] if hasattr(value, "ListFields") else value


def _subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]
