"""Runs a blur channels last where that removes a Transpose, or moves one to the smaller tensor."""

from collections.abc import Callable

import onnx_ir as ir

from onnxshift.opset import DOMAIN
from onnxshift.rewrite.graph import (
    append_node,
    attribute,
    is_op,
    replace_value,
    rewrite_each,
    set_attributes,
    set_input,
    sole_consumer,
)
from onnxshift.rewrite.report import Report

# The runtime keeps its blocked layout across these, and moves a Transpose across most.
_KEEP_LAYOUT = (
    "Add", "AveragePool", "BatchNormalization", "Clip", "Concat", "Div", "HardSigmoid", "HardSwish",
    "Identity", "LeakyRelu", "MaxPool", "Mul", "Relu", "Sigmoid", "Sub", "Sum", "Tanh",
)  # fmt: skip
_SEARCH_DEPTH = 8


def apply(model: ir.Model, report: Report) -> None:
    """Rewrites each blur that reads a Transpose from channels last."""
    rewrite_each(model, report, _rewrite, "BlurPool", "MaxBlurPool", domain=DOMAIN)


def is_transpose(node: ir.Node | None, rank: int, to_last: bool) -> bool:
    """Tells whether `node` moves the channels behind `rank` spatial axes, or back."""
    return node is not None and is_op(node, "Transpose") and attribute(node, "perm") == _order(rank, to_last)


def comes_from(x: ir.Value | None, is_source: Callable[[ir.Node], bool], *through: str) -> bool:
    """Searches upstream, across the nodes that keep a layout and the ops named in `through`."""
    nodes = {x.producer()} if x is not None else set()
    for _ in range(_SEARCH_DEPTH):
        if any(node and is_source(node) for node in nodes):
            return True
        passed = (node for node in nodes if node and is_op(node, *_KEEP_LAYOUT, *through))
        nodes = {source for node in passed for source in node.predecessors()}
    return False


def insert_transpose(before: ir.Node, x: ir.Value, rank: int) -> ir.Value:
    """Returns `x` with its channels first."""
    if (last := x.producer()) is not None and is_transpose(last, rank, True):
        return last.inputs[0] or x
    order = _order(rank, False)
    y = ir.Value(
        name=f"{before.outputs[0].name}/channels_first", shape=_permuted(x.shape, order), type=x.type
    )
    before.prepend(ir.node("Transpose", [x], {"perm": order}, outputs=[y]))
    return y


def _rewrite(blur: ir.Node, report: Report) -> None:
    x, y = blur.inputs[0], blur.outputs[0]
    rank = len(attribute(blur, "kernel_shape", ()))
    before = x.producer() if x is not None else None
    if (
        x is None
        or before is None
        or attribute(blur, "channels_last")
        or not is_transpose(before, rank, False)
    ):
        return
    if comes_from(before.inputs[0], lambda node: is_transpose(node, rank, True)):
        return  # The runtime cancels that pair. Taking one of the two would leave the other in place.
    after = sole_consumer(y)
    cancels = is_transpose(after, rank, True)
    shrinks = sole_consumer(x) is blur and max(attribute(blur, "strides", [2])) > 1
    if not cancels and not shrinks:
        return

    set_input(blur, 0, before.inputs[0])
    set_attributes(blur, channels_last=1)
    if cancels and after is not None:
        replace_value(after.outputs[0], y)
        report.fuse(blur, "Transpose", "Transpose")
        return
    append_node(blur, "Transpose", {"perm": _order(rank, False)})
    y.shape = _permuted(y.shape, _order(rank, True))
    report.fuse(blur)


def _order(rank: int, to_last: bool) -> list[int]:
    return [0, *range(2, rank + 2), 1] if to_last else [0, rank + 1, *range(1, rank + 1)]


def _permuted(shape: ir.Shape | None, order: list[int]) -> ir.Shape | None:
    return (
        ir.Shape([shape[axis] for axis in order]) if shape is not None and len(shape) == len(order) else None
    )
