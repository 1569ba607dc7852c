"""Reading and editing graphs: what every family of rewrites needs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxshift.opset import DOMAIN
from onnxshift.opset._nodes import FLOATS
from onnxshift.reference._op import MAX_KERNEL, MAX_SIZE, MAX_STEP
from onnxshift.rewrite.report import Declined, Report


def rewrite_each(
    model: ir.Model,
    report: Report,
    rewrite: Callable[[ir.Node, Report], None],
    *op_types: str,
    domain: str = "",
) -> None:
    """Calls `rewrite` on each such node, in subgraphs too, and records the reason when it declines."""
    for node in [node for node in model.graph.all_nodes() if is_op(node, *op_types, domain=domain)]:
        if node.graph is None:  # An earlier call removed it.
            continue
        try:
            rewrite(node, report)
        except Declined as refusal:
            report.decline(node, str(refusal))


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


def require_supported(
    dtype: ir.DataType | None,
    kernel: Iterable[int] = (),
    steps: Iterable[int] = (),
    x: ir.Value | None = None,
) -> None:
    """Declines a type with no kernel, or a size past the limits. `steps` are strides, dilations and pads."""
    if dtype not in FLOATS:
        raise Declined(f"the element type is {dtype or 'unknown'}, not float32, float16 or float64")
    if not all(1 <= size <= MAX_KERNEL for size in kernel):
        raise Declined(f"a kernel size is outside 1 to {MAX_KERNEL}")
    if any(abs(step) > MAX_STEP for step in steps):
        raise Declined(f"a stride, dilation or pad is over {MAX_STEP}")
    sizes = list(x.shape)[1:] if x is not None and x.shape is not None else []
    if any(isinstance(size, int) and size > MAX_SIZE for size in sizes):
        raise Declined("an axis is longer than 2^29")


def add_constant(near: ir.Node, role: str, array: np.ndarray) -> ir.Value:
    """Adds an initializer to the graph of `near`, named after that node's output."""
    assert near.graph is not None
    name = f"{near.outputs[0].name}/{role}"
    while name in near.graph.initializers:
        name += "_"
    tensor = ir.Tensor(np.asarray(array, order="C"), name=name)
    value = ir.Value(name=name, shape=tensor.shape, type=ir.TensorType(tensor.dtype), const_value=tensor)
    near.graph.register_initializer(value)
    return value


def replace_node(
    old: ir.Node,
    op_type: str,
    inputs: Sequence[ir.Value | None],
    attributes: Mapping[str, Any],
    domain: str = DOMAIN,
) -> ir.Node:
    """Puts a new node in the place of `old`, under its names, and removes all that only `old` needed."""
    assert old.graph is not None
    node = ir.node(op_type, inputs, attributes, domain=domain, name=old.name, doc_string=old.doc_string)
    node.metadata_props.update(old.metadata_props)
    old.graph.insert_before(old, node)
    replace_value(old.outputs[0], node.outputs[0])
    return node


def append_node(node: ir.Node, op_type: str, attributes: Mapping[str, Any], domain: str = "") -> ir.Value:
    """Puts a new node between `node` and its readers. Its output takes over the old one's name and shape."""
    old = node.outputs[0]
    new = ir.Value(name=old.name, shape=old.shape, type=old.type)
    old.name = f"{old.name}/onnxshift/before_{op_type}"
    node.append(added := ir.node(op_type, [None], attributes, domain=domain, outputs=[new]))
    old.replace_all_uses_with(new, replace_graph_outputs=True)
    added.replace_input_with(0, old)
    return new


def replace_value(old: ir.Value, new: ir.Value) -> None:
    """Gives `new` the name, type and readers of `old`, and removes all that only `old` needed."""
    new.name, new.shape, new.type, new.doc_string = old.name, old.shape, old.type or new.type, old.doc_string
    new.metadata_props.update(old.metadata_props)
    old.replace_all_uses_with(new, replace_graph_outputs=True)
    prune(old)


def set_input(node: ir.Node, index: int, value: ir.Value | None) -> None:
    """Sets an input, omitted so far or not, and removes all that only the old one needed."""
    old = input_at(node, index)
    node.resize_inputs(max(len(node.inputs), index + 1))
    node.replace_input_with(index, value)
    prune(old)


def set_attributes(node: ir.Node, **attributes: Any) -> None:
    """Adds or overwrites attributes."""
    for converted in ir.convenience.convert_attributes(attributes):
        node.attributes[converted.name] = converted


def prune(value: ir.Value | None) -> None:
    """Removes `value` if nothing reads it, and then whatever that leaves unread."""
    pending = [value]
    while pending:
        value = pending.pop()
        if value is None or value.graph is None or _is_needed(value):
            continue
        node = value.producer()
        if node is None:
            if value.is_initializer() and not value.is_graph_input():
                value.graph.initializers.pop(str(value.name))
        elif node.graph is not None and not any(_is_needed(output) for output in node.outputs):
            pending.extend(node.inputs)
            node.graph.remove(node, safe=True)


def _is_needed(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()
