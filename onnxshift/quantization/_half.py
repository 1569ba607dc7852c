"""Widens a float16 model to float32, since the runtime fuses integer kernels only among float32 nodes."""

import numpy as np
import onnx_ir as ir

from onnxshift.graph.build import Builder
from onnxshift.graph.edit import insert_before_output, set_attributes

_HALF, _FLOAT = ir.DataType.FLOAT16, ir.DataType.FLOAT


def widen(model: ir.Model) -> None:
    """The model's own inputs and outputs keep their types."""
    graph = model.graph
    inputs = [value for value in graph.inputs if _is_half(value) and value.uses()]
    outputs = [value for value in dict.fromkeys(graph.outputs) if _is_half(value)]
    for scope in model.graphs():
        for value in (*scope.initializers.values(), *(() if scope is graph else scope.inputs)):
            _widen_value(value)
    for node in graph.all_nodes():
        _widen_attributes(node)
        for value in node.outputs:
            _widen_value(value)
    for value in inputs:
        uses = list(value.uses())
        wide = Builder(graph[0]).op("Cast", value, to=_FLOAT)
        for reader, index in uses:
            reader.replace_input_with(index, wide)
    for value in outputs:
        if not value.is_graph_input():
            insert_before_output(value, "Cast", to=_HALF).type = ir.TensorType(_HALF)


def _is_half(value: ir.Value) -> bool:
    return value.dtype == _HALF and isinstance(value.type, ir.TensorType)


def _widen_value(value: ir.Value) -> None:
    if value.const_value is not None and value.const_value.dtype == _HALF:
        value.const_value = _wide(value.const_value)
    if _is_half(value):
        value.type = ir.TensorType(_FLOAT)  # Several values may share one type object.


def _widen_attributes(node: ir.Node) -> None:
    for name, attribute in list(node.attributes.items()):
        if attribute.type == ir.AttributeType.TENSOR and attribute.value.dtype == _HALF:
            set_attributes(node, **{name: _wide(attribute.value)})
        elif name in ("to", "dtype") and attribute.value == _HALF:
            set_attributes(node, **{name: _FLOAT.value})


def _wide(tensor: ir.TensorProtocol) -> ir.Tensor:
    return ir.Tensor(tensor.numpy().astype(np.float32), name=tensor.name)
