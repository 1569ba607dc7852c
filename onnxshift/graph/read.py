"""Questions about nodes and values."""

from collections.abc import Iterator
from typing import Any

import onnx_ir as ir

FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.DOUBLE)


def is_op(node: ir.Node | None, *op_types: str, domain: str = "") -> bool:
    """Tells whether `node` is one of these ops."""
    return node is not None and node.domain == domain and node.op_type in op_types


def input_at(node: ir.Node, index: int) -> ir.Value | None:
    """Returns an optional input, or None where it is omitted."""
    return node.inputs[index] if index < len(node.inputs) else None


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    """Returns an attribute's value; a list where it has several."""
    if name not in node.attributes:
        return default
    value = node.attributes[name].value
    return list(value) if isinstance(value, (tuple, list)) else value


def producer(value: ir.Value | None, *op_types: str, domain: str = "") -> ir.Node | None:
    """Returns the node that computes `value`, if it is one of these ops."""
    node = value.producer() if value is not None else None
    return node if is_op(node, *op_types, domain=domain) else None


def sole_consumer(value: ir.Value) -> ir.Node | None:
    """Returns the only node that reads `value`, if that is in the same graph and `value` is no output."""
    uses = value.uses()
    if len(uses) != 1 or value.is_graph_output():
        return None
    node = next(iter(uses)).node
    return node if node.graph is value.graph else None


def weight_bytes(model: ir.Model) -> int:
    """Returns the size of all initializers, without reading them."""
    tensors = [value.const_value for graph in model.graphs() for value in graph.initializers.values()]
    return sum(tensor.nbytes for tensor in tensors if tensor is not None)


def is_needed(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def subgraphs(node: ir.Node) -> Iterator[ir.Graph]:
    return (each.as_graph() for each in node.attributes.values() if each.type == ir.AttributeType.GRAPH)


def reads(node: ir.Node) -> Iterator[ir.Value]:
    """The node's inputs, and those of the nodes in its subgraphs."""
    yield from (value for value in node.inputs if value is not None)
    for graph in subgraphs(node):
        for inner in graph:
            yield from reads(inner)


def label(node: ir.Node) -> str:
    """What a message calls the node."""
    return node.name or next((value.name for value in node.outputs if value.name), node.op_type)


def dtype_of(node: ir.Node) -> ir.DataType | None:
    """For a node whose data have one type: any that is known will do. A later int64 input holds sizes."""
    others = [value for value in node.inputs[1:] if value is not None and value.dtype != ir.DataType.INT64]
    return next(
        (v.dtype for v in (*node.inputs[:1], *others, *node.outputs) if v is not None and v.dtype), None
    )


def static_shape(value: ir.Value | None) -> tuple[int | None, ...] | None:
    """None for each dynamic size, which some exporters write as -1; None in all for an unknown rank."""
    if value is None or value.shape is None:
        return None
    return tuple(size if isinstance(size, int) and size >= 0 else None for size in value.shape)


def static_dim(value: ir.Value | None, axis: int) -> int | None:
    """Returns the size of an axis, or None where it is not known."""
    shape = static_shape(value) or ()
    return shape[axis] if -len(shape) <= axis < len(shape) else None


def channel_order(rank: int, to_last: bool) -> list[int]:
    """The permutation that moves the channels behind `rank` spatial axes, or back."""
    return [0, *range(2, rank + 2), 1] if to_last else [0, rank + 1, *range(1, rank + 1)]
