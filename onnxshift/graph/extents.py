"""Proves that two maps have the same size in every run, where their shapes only say that it is dynamic."""

from dataclasses import dataclass

import onnx_ir as ir

from onnxshift.errors import Declined
from onnxshift.graph.constants import constant
from onnxshift.graph.read import attribute, input_at, is_op, static_dim, static_shape
from onnxshift.graph.window import Window, read_window

_KEEP_SHAPE = (
    *("BatchNormalization", "Cast", "Clip", "DequantizeLinear", "GroupNormalization", "HardSigmoid"),
    *("HardSwish", "Identity", "InstanceNormalization", "LeakyRelu", "Neg", "PRelu", "QuantizeLinear"),
    *("Relu", "Sigmoid", "Softmax", "Tanh"),
)


@dataclass(frozen=True)
class Extent:
    """The size `(n + shift) // stride`, where `n` is the size of `root` on the same axis."""

    root: ir.Value
    shift: int = 0
    stride: int = 1


def extent(value: ir.Value, axis: int, rank: int, window: Window | None = None) -> Extent | int:
    """The size of `value` on a spatial axis, or of what `window` makes of it. Equal results are equal sizes.

    `value` is channels first, with `rank` spatial axes.
    """
    shift, stride = window.size_rule(axis) if window else (0, 1)
    while (size := static_dim(value, axis - rank)) is None:
        if (step := _step_back(value, axis, rank)) is None:
            return Extent(value, shift, stride)
        value, (inner_shift, inner_stride) = step
        shift, stride = inner_shift + shift * inner_stride, stride * inner_stride
    return (size + shift) // stride


def _step_back(value: ir.Value, axis: int, rank: int) -> tuple[ir.Value, tuple[int, int]] | None:
    """The value whose size decides this one's, and the rule by which it does."""
    node = value.producer()
    if node is None or node.domain != "" or (source := input_at(node, 0)) is None:
        return None
    if is_op(node, "AveragePool", "Conv", "MaxPool"):
        try:
            window = read_window(node)
        except Declined:
            return None
        is_plain = window.rank == rank and not window.ceil_mode and not window.pads_by_size
        return (source, window.size_rule(axis)) if is_plain else None
    if is_op(node, "Add", "Div", "Mul", "Sub"):
        maps = [x for x in node.inputs if x is not None and not _is_broadcast(x, axis - rank)]
        return (maps[0], (0, 1)) if len(maps) == 1 else None
    if is_op(node, "Concat", "Split"):
        keeps_size = attribute(node, "axis") in (1, -rank - 1)
    elif is_op(node, "Slice"):
        axes = constant(input_at(node, 3))
        keeps_size = axes is not None and axes.tolist() in ([1], [-rank - 1])
    else:
        keeps_size = is_op(node, *_KEEP_SHAPE) and value is node.outputs[0]
    return (source, (0, 1)) if keeps_size else None


def _is_broadcast(value: ir.Value, negative_axis: int) -> bool:
    shape = static_shape(value)
    return shape is not None and (len(shape) < -negative_axis or shape[negative_axis] == 1)
