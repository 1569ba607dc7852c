"""Runs a blur channels last where that removes a Transpose, or moves one to the smaller tensor."""

from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from onnxshift.graph.build import Builder
from onnxshift.graph.edit import append_node, replace_value, set_attributes, set_input
from onnxshift.graph.read import attribute, channel_order, input_at, is_op, sole_consumer
from onnxshift.opset import present, read_spec
from onnxshift.rewrite.journal import Journal, rewrite_each
from onnxshift.spec import DOMAIN

# The runtime keeps its blocked layout across these, and moves a Transpose across most.
_KEEP_LAYOUT = (
    "Add", "AveragePool", "BatchNormalization", "Clip", "Concat", "Div", "HardSigmoid", "HardSwish",
    "Identity", "LeakyRelu", "MaxPool", "Mul", "Relu", "Sigmoid", "Sub", "Sum", "Tanh",
)  # fmt: skip
_SEARCH_DEPTH = 8
_IMAGES = {"BlurPool": [0], "MaxBlurPool": [0], "DeformConv": [0, 2, 4]}  # The inputs that have a layout.


def apply(model: ir.Model, journal: Journal) -> None:
    """Rewrites each blur that reads a Transpose from channels last."""
    rewrite_each(model, journal, _rewrite, "BlurPool", "MaxBlurPool", domain=DOMAIN)


def to_channels_last(model: ir.Model) -> None:
    """Runs every 2-D blur and DeformConv channels last, for a provider that does so with its own layers.

    The runtime then cancels these Transposes against those that it puts around its convolutions.
    """
    for node in [n for n in model.graph.all_nodes() if is_op(n, *_IMAGES, domain=DOMAIN)]:
        spec: Any = read_spec(node)
        if spec.rank != 2 or spec.channels_last:
            continue
        for index in _IMAGES[node.op_type]:
            if image := present(input_at(node, index)):
                moved = Builder(node).op("Transpose", image, perm=channel_order(2, True))
                moved.type, moved.shape = image.type, _permuted(image.shape, channel_order(2, True))
                set_input(node, index, moved)
        _write_channels_last(node, 2)


def is_transpose(node: ir.Node | None, rank: int, to_last: bool) -> bool:
    """Tells whether `node` moves the channels behind `rank` spatial axes, or back."""
    return (
        node is not None
        and is_op(node, "Transpose")
        and attribute(node, "perm") == channel_order(rank, to_last)
    )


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
    order = channel_order(rank, False)
    y = Builder(before).op("Transpose", x, perm=order)
    y.type, y.shape = x.type, _permuted(x.shape, order)
    return y


def _rewrite(blur: ir.Node, journal: Journal) -> None:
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
    if cancels and after is not None:
        set_attributes(blur, channels_last=1)
        replace_value(after.outputs[0], y)
        journal.fuse(blur, "Transpose", "Transpose")
    else:
        _write_channels_last(blur, rank)
        journal.fuse(blur)


def _write_channels_last(node: ir.Node, rank: int) -> None:
    set_attributes(node, channels_last=1)
    append_node(node, "Transpose", {"perm": channel_order(rank, False)})
    node.outputs[0].shape = _permuted(node.outputs[0].shape, channel_order(rank, True))


def _permuted(shape: ir.Shape | None, order: list[int]) -> ir.Shape | None:
    return (
        ir.Shape([shape[axis] for axis in order]) if shape is not None and len(shape) == len(order) else None
    )
