"""Follows a convolution's output through its normalization and activation, however they are spelled."""

from dataclasses import dataclass

import onnx_ir as ir

from onnxshift.graph.constants import constant
from onnxshift.graph.read import attribute, is_op

_AFFINE = ("Add", "Sub", "Mul", "Div", "Neg", "Identity", "Dropout", "BatchNormalization", "Transpose")
_NONLINEAR = (
    "Abs", "Celu", "Clip", "Elu", "Erf", "Exp", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "Log", "Max",
    "Min", "Mish", "Pow", "PRelu", "Relu", "Selu", "Sigmoid", "Softplus", "Softsign", "Sqrt", "Swish", "Tanh",
    "ThresholdedRelu", "GroupNormalization", "InstanceNormalization", "LayerNormalization",
)  # fmt: skip
_Axes = tuple[int, ...]  # For each axis of a value, the axis of the convolution's output that it is.


@dataclass(frozen=True)
class Tail:
    """A run of nodes that treat every position alike. Nothing outside it reads any value but the last."""

    values: list[ir.Value]
    channels_last: bool
    is_affine: bool


def pointwise_tail(start: ir.Value, rank: int) -> Tail:
    """Returns the longest such run from `start`, which is channels first with `rank` spatial axes."""
    first = tuple(range(rank + 2))
    last = (0, *first[2:], 1)
    axes = {start: first}
    tail = Tail([start], channels_last=False, is_affine=True)
    is_affine = True
    waiting = [use.node for use in start.uses()]  # One entry for each use that is not in the run yet.
    escapes = start.is_graph_output()
    while not escapes and (node := next((n for n in waiting if _joins(n, start, axes)), None)):
        layouts = [axes[value] for value in node.inputs if value in axes]
        layout, output = layouts[0], node.outputs[0]
        if node.op_type == "Transpose":
            layout = tuple(layout[axis] for axis in attribute(node, "perm", first[::-1]))
        axes[output] = layout
        is_affine &= node.op_type in _AFFINE and len(layouts) == 1
        waiting = [other for other in waiting if other is not node]
        if not waiting and node.op_type != "Transpose" and layout in (first, last):
            tail = Tail(list(axes), layout != first, is_affine)
        waiting += (use.node for use in output.uses())
        escapes = output.is_graph_output()
    return tail


def _joins(node: ir.Node, start: ir.Value, axes: dict[ir.Value, _Axes]) -> bool:
    if not is_op(node, *_AFFINE, *_NONLINEAR) or node.graph is not start.graph:
        return False
    if any(extra.uses() or extra.is_graph_output() for extra in node.outputs[1:]):
        return False
    layouts = {axes[value] for value in node.inputs if value in axes}
    if len(layouts) != 1:
        return False
    layout = layouts.pop()
    others = [value for value in node.inputs if value is not None and value not in axes]
    if node.op_type == "LayerNormalization":
        return node.inputs[0] in axes and layout[attribute(node, "axis", -1) :] == (1,)
    if node.op_type.endswith("Normalization"):
        return node.inputs[0] in axes and layout[:2] == (0, 1)
    return all(_is_same_everywhere(value, layout) for value in others)


def _is_same_everywhere(operand: ir.Value, layout: _Axes) -> bool:
    """Tells whether an operand is a constant that broadcasts along the spatial axes."""
    array = operand.const_value if operand.is_initializer() else constant(operand)
    if array is None or len(array.shape) > len(layout):
        return False
    sizes = zip(reversed(list(array.shape)), reversed(layout), strict=False)
    return all(size == 1 for size, axis in sizes if axis > 1)
