"""The values of constant chains, computed on demand. No result outlives its call, so none can go stale."""

import contextlib

import numpy as np
import onnx_ir as ir

from onnxshift.errors import Declined
from onnxshift.graph import arithmetic
from onnxshift.graph.read import attribute, static_shape

Known = dict[ir.Value, np.ndarray | None]
_MAX_RANK = 8


def constant(value: ir.Value | None) -> np.ndarray | None:
    """Returns the array that `value` holds in every run, or None. Do not write to it.

    An initializer that is also a graph input can be overridden, so it is not constant. Static dimensions
    read through Shape are.
    """
    array = None if value is None else partial(value, {})
    return None if array is None or arithmetic.is_partial(array) else array


def require_constant(value: ir.Value | None, what: str) -> np.ndarray:
    """Returns `constant(value)`, or declines with a reason that starts with `what`."""
    if (array := constant(value)) is not None:
        return array
    if value is not None and value.is_initializer():
        raise Declined(
            f"{what} can be overridden: it is a graph input too (export without keep_initializers_as_inputs)"
        )
    raise Declined(f"{what} is not constant")


def partial(value: ir.Value, known: Known) -> np.ndarray | None:
    """As `constant`, but a list of sizes may be known in part: it then holds `ir.SymbolicDim` objects.

    `known` collects what is computed on the way. It holds only until the graph is edited.
    """
    pending = [value]  # A stack of our own: a chain can be as deep as the network.
    while pending:
        if (top := pending[-1]) in known:
            pending.pop()
            continue
        node = top.producer()
        operands = _operands(node)
        is_lost = any(_is_lost(operand, known) for operand in operands)
        if not is_lost and (unsettled := [x for x in operands if x is not None and x not in known]):
            pending.append(unsettled[0])
        elif node is None:
            is_fixed = top.const_value is not None and not top.is_graph_input()
            known[top] = top.const_value.numpy() if is_fixed and top.const_value else _unknown_sizes(top)
        else:
            results = [] if is_lost else _evaluate(node, [None if x is None else known[x] for x in operands])
            known.update((output, _unknown_sizes(output)) for output in node.outputs)
            known.update(zip(node.outputs, results, strict=False))
    return known[value]


def held_tensor(node: ir.Node) -> ir.TensorProtocol | None:
    """Returns a Constant node's tensor."""
    if "value" in node.attributes:  # The IR's own way is far slower, for a check on the tensor's class.
        return node.attributes["value"].value
    is_plain = len(node.attributes) == 1 and "sparse_value" not in node.attributes
    return ir.convenience.get_const_tensor(node.outputs[0]) if is_plain else None


def _operands(node: ir.Node | None) -> list[ir.Value | None]:
    """The inputs whose values are needed."""
    if node is None or node.domain != "" or node.op_type not in arithmetic.OPS:
        return []
    return list(node.inputs[:1] if node.op_type == "CastLike" else node.inputs)


def _is_lost(operand: ir.Value | None, known: Known) -> bool:
    """Tells that an operand is not constant, where that shows without computing any other."""
    if operand is None or operand in known:
        return operand is not None and known[operand] is None
    node = operand.producer()
    is_opaque = operand.is_graph_input() if node is None else node.op_type not in _FOLLOWED
    return is_opaque and _unknown_sizes(operand) is None


_FOLLOWED = {*arithmetic.OPS, "Constant", "Shape"}


def _unknown_sizes(value: ir.Value) -> np.ndarray | None:
    if value.dtype != ir.DataType.INT64 or (shape := static_shape(value)) is None or len(shape) > 1:
        return None
    count = shape[0] if shape else 1
    if count is None or not 0 < count <= _MAX_RANK:
        return None
    return np.array([ir.SymbolicDim(None)] * count, object).reshape([count] * len(shape))


def _evaluate(node: ir.Node, operands: list[np.ndarray | None]) -> list[np.ndarray]:
    if node.domain != "" or node.op_type not in _FOLLOWED:
        return []
    # A malformed node stays in the model, for the runtime to name.
    with contextlib.suppress(ValueError, TypeError, IndexError, KeyError, ArithmeticError, AttributeError):
        if node.op_type == "Constant":
            tensor = held_tensor(node)
            return [] if tensor is None or tensor.dtype == ir.DataType.STRING else [tensor.numpy()]
        if node.op_type != "Shape":
            return arithmetic.evaluate(node, operands)
        if (x := node.inputs[0]) is not None and x.shape is not None:
            sizes = [ir.SymbolicDim(None) if isinstance(size, int) and size < 0 else size for size in x.shape]
            part = sizes[attribute(node, "start") : attribute(node, "end")]
            return [arithmetic.settled(np.array(part, object))]
    return []
