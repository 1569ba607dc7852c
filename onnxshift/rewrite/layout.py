"""Runs a blur channels last where that removes a Transpose, or moves one to the smaller tensor."""

from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from onnxshift.graph.build import Builder
from onnxshift.graph.edit import append_node, prune, replace_value, set_attributes, set_input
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
_DEFORM_IMAGES = (0, 2, 4)  # The inputs that `channels_last` applies to. The other ops have only the first.
ADDEND = 3  # Conv3x3's input that has the layout of the output.


def apply(model: ir.Model, journal: Journal) -> None:
    """Rewrites each blur that reads a Transpose from channels last."""
    rewrite_each(model, journal, _rewrite, "BlurPool", "MaxBlurPool", "BlurUpsample", domain=DOMAIN)


def to_channels_last(model: ir.Model) -> None:
    """Runs every 2-D blur and DeformConv channels last, for a provider that does so with its own layers.

    The runtime then cancels these Transposes against those that it puts around its convolutions.
    """
    for node in list(model.graph.all_nodes()):
        if is_op(node, "BlurPool", "MaxBlurPool", "BlurUpsample", "DeformConv", domain=DOMAIN):
            spec: Any = read_spec(node)
            if spec.rank == 2:
                set_layouts(node, reads_last=True, writes_last=True)


def set_layouts(node: ir.Node, reads_last: bool, writes_last: bool) -> None:
    """Changes the layouts of a blur or a convolution of ours, and keeps its meaning by Transposes.

    One that would undo its neighbour is left out. Only a convolution can have two layouts.
    """
    spec: Any = read_spec(node)
    moves: dict[int, bool] = {}
    if reads_last != spec.channels_last:
        moves = dict.fromkeys(_DEFORM_IMAGES if node.op_type == "DeformConv" else (0,), reads_last)
    changes_output = writes_last != getattr(spec, "output_channels_last", spec.channels_last)
    if changes_output and node.op_type == "Conv3x3":
        moves[ADDEND] = writes_last
    for index, to_last in moves.items():
        if image := present(input_at(node, index)):
            set_input(node, index, insert_transpose(node, image, spec.rank, to_last))
    set_attributes(node, channels_last=int(reads_last))
    if hasattr(spec, "transpose_output"):
        set_attributes(node, transpose_output=int(reads_last != writes_last))
    if changes_output:
        restored = _transpose_output(node, spec.rank, writes_last)
        for reader in restored.consumers():
            if is_transpose(reader, spec.rank, writes_last) and not reader.outputs[0].is_graph_output():
                reader.outputs[0].replace_all_uses_with(node.outputs[0])
                prune(reader.outputs[0])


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


def insert_transpose(before: ir.Node, x: ir.Value, rank: int, to_last: bool = False) -> ir.Value:
    """Returns `x` with its channels first, or last."""
    if (source := x.producer()) is not None and is_transpose(source, rank, not to_last):
        return source.inputs[0] or x
    order = channel_order(rank, to_last)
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
    is_strided = blur.op_type != "BlurUpsample" and max(attribute(blur, "strides", [2])) > 1
    shrinks = is_strided and sole_consumer(x) is blur
    if not cancels and not shrinks:
        return

    set_input(blur, 0, before.inputs[0])
    if cancels and after is not None:
        set_attributes(blur, channels_last=1)
        replace_value(after.outputs[0], y)
        journal.fuse(blur, "Transpose", "Transpose")
    else:
        set_attributes(blur, channels_last=1)
        _transpose_output(blur, rank, to_last=True)
        journal.fuse(blur)


def _transpose_output(node: ir.Node, rank: int, to_last: bool) -> ir.Value:
    """Follows a node that now writes the other layout by a Transpose back, and returns that one's result."""
    restored = append_node(node, "Transpose", {"perm": channel_order(rank, not to_last)})
    node.outputs[0].shape = _permuted(node.outputs[0].shape, channel_order(rank, to_last))
    return restored


def _permuted(shape: ir.Shape | None, order: list[int]) -> ir.Shape | None:
    return (
        ir.Shape([shape[axis] for axis in order]) if shape is not None and len(shape) == len(order) else None
    )
