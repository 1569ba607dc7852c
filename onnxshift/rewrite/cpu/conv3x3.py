"""A dense 3x3 Conv with its batch norm, residual sum and activation: a Conv3x3."""

import contextlib
import itertools
from collections.abc import Collection, Iterator

import onnx_ir as ir

from onnxshift.errors import Declined
from onnxshift.graph.constants import constant
from onnxshift.graph.edit import replace_node, replace_value, set_input
from onnxshift.graph.read import attribute, input_at, is_op, producer, sole_consumer, static_dim, static_shape
from onnxshift.graph.window import read_window
from onnxshift.rewrite import fold
from onnxshift.rewrite.conv_blur_pool import MIN_CHANNELS
from onnxshift.rewrite.journal import Journal
from onnxshift.rewrite.layout import comes_from
from onnxshift.rewrite.limits import require_supported
from onnxshift.rewrite.lowering.conv3x3 import conv3x3
from onnxshift.rewrite.lowering.emitter import Emitter
from onnxshift.rewrite.sizes import OurSizes
from onnxshift.spec import DOMAIN
from onnxshift.spec.op import Shape

# With fewer, reading the weights takes all of the time, and the runtime does that as fast.
_FEWEST_PIXELS = 9
# Measured times for one pixel, where 1 is what Winograd saves on one pair of a channel and a filter. For each
# channel, they are its transforms, and a change of layout at the edge of the runtime's convolutions.
_TRANSFORM, _CHANGE_IN_CACHE, _CHANGE_IN_MEMORY = 8, 7, 29
_CACHED_ELEMENTS = 1 << 20


def apply(model: ir.Model, journal: Journal) -> None:
    """Keeps to the main graph: a saved file cannot call one op both there and in a Loop or an If."""
    for conv in [node for node in model.graph if is_op(node, "Conv")]:
        with contextlib.suppress(Declined):  # It is an ordinary Conv, so its staying needs no word.
            _replace(conv, journal)
    fold.apply(model, journal)
    sizes = OurSizes(model)
    for add in [node for node in model.graph if is_op(node, "Add")]:
        _take_addend(add, sizes, journal)
    fold.apply(model, journal)
    losing = [group for group in _groups(model) if sum(_gain(node, group) for node in group) <= 0]
    for node in itertools.chain(*losing):
        if (y := conv3x3(Emitter(node, can_wrap=False))) is not None:
            replace_value(node.outputs[0], y)


def read_pads(conv: ir.Node, output: Shape | None) -> list[int]:
    """The pads of a convolution that our kernel runs faster than the runtime does. Declines any other."""
    window = read_window(conv)
    if (
        window.kernel != [3, 3]
        or not window.is_dense
        or max(window.pads) > 2
        or attribute(conv, "group", 1) != 1
    ):
        raise Declined("it is no plain 3x3 convolution")
    # A dynamic batch counts as one. The kernel decides for itself where the image's size is dynamic.
    batch, _, height, width = output or (None,) * 4
    if height is not None and width is not None and (batch or 1) * height * width < _FEWEST_PIXELS:
        raise Declined("its map is small")
    return window.pads


def _replace(conv: ir.Node, journal: Journal) -> None:
    pads = read_pads(conv, static_shape(conv.outputs[0]))
    weights = constant(input_at(conv, 1))
    if weights is None or weights.dtype != "float32" or min(weights.shape[:2]) < MIN_CHANNELS:
        raise Declined("its weights are not constant float32, or it is thin")
    if producer(conv.inputs[0], "DequantizeLinear"):
        raise Declined("it is inside a quantized region")
    require_supported(ir.DataType.FLOAT, (), pads, conv.inputs[0])
    journal.fuse(replace_node(conv, "Conv3x3", conv.inputs, {"pads": pads}, DOMAIN), "Conv")


def _take_addend(add: ir.Node, sizes: OurSizes, journal: Journal) -> None:
    """An Add may broadcast, so the two shapes must be equal in every run."""
    for y, other in (add.inputs, add.inputs[::-1]):
        conv = producer(y, "Conv3x3", domain=DOMAIN)
        if y is None or conv is None or sole_consumer(y) is not add or input_at(conv, 3) is not None:
            continue
        shape = sizes.shape(y)
        if attribute(conv, "activation", "none") == "none" and shape and shape == sizes.shape(other):
            add.prepend(conv)  # The other operand may be computed later than the convolution was.
            set_input(conv, 3, other)
            replace_value(add.outputs[0], y)
            journal.fuse(conv, "Add")
            return


def _groups(model: ir.Model) -> Iterator[Collection[ir.Node]]:
    """The sets of Conv3x3 nodes that hand tensors straight to each other."""
    left = {node: None for node in model.graph if is_op(node, "Conv3x3", domain=DOMAIN)}
    while left:
        group = [left.popitem()[0]]
        for node in group:
            for neighbour in (*node.predecessors(), *node.successors()):
                if neighbour in left:
                    del left[neighbour]
                    group.append(neighbour)
        yield dict.fromkeys(group)


def _gain(node: ir.Node, group: Collection[ir.Node]) -> int:
    """What a node saves, less the changes of layout that it causes, and plus those that it spares."""
    x, y = node.inputs[0], node.outputs[0]
    assert x is not None
    filters, channels = (static_dim(node.inputs[1], axis) or 0 for axis in (0, 1))
    gain = channels * filters - _TRANSFORM * (channels + filters)
    if not any(
        other and other.domain == DOMAIN and other is not node for other in (x.producer(), *x.consumers())
    ):
        gain -= _change(x, channels) * comes_from(x, lambda source: source.op_type in ("Conv", "Conv3x3"))
    elif (source := x.producer()) and source.domain == DOMAIN and source not in group:
        gain += _change(x, channels)
    readers = [reader for reader in y.consumers() if reader not in group]
    if readers:
        gain += _change(y, filters) * (1 if all(reader.domain == DOMAIN for reader in readers) else -1)
    return gain


def _change(value: ir.Value, channels: int) -> int:
    """A dynamic batch counts as one, and a dynamic image as large."""
    batch, _, height, width = static_shape(value) or (None,) * 4
    is_cached = height and width and (batch or 1) * channels * height * width <= _CACHED_ELEMENTS
    return channels * (_CHANGE_IN_CACHE if is_cached else _CHANGE_IN_MEMORY)
