"""Has one convolution make a deformable layer's offsets and mask logits, which the kernel reads in place."""

import contextlib
import math

import numpy as np
import onnx_ir as ir

from onnxshift.errors import Declined
from onnxshift.graph.build import Builder
from onnxshift.graph.constants import constant, require_constant
from onnxshift.graph.edit import set_attributes, set_input
from onnxshift.graph.read import attribute, input_at, is_op, producer, static_dim
from onnxshift.graph.window import read_window
from onnxshift.rewrite.journal import Journal
from onnxshift.spec import DOMAIN

# A channel, as the Conv that makes it and its filter there.
_Channel = tuple[ir.Node, int]


def merge(model: ir.Model, journal: Journal | None = None) -> None:
    """Covers separate offset and mask convolutions, and one whose result is split."""
    for node in [node for node in model.graph.all_nodes() if is_op(node, "DeformConv", domain=DOMAIN)]:
        with contextlib.suppress(Declined):  # The layer is ours either way.
            _merge(node, journal or Journal())


def _merge(node: ir.Node, journal: Journal) -> None:
    if attribute(node, "channels_last") or node.outputs[0].dtype != ir.DataType.FLOAT:
        raise Declined("the layer is not float32 and channels first")
    replaced: set[ir.Node] = set()
    logits, gain = _logits(input_at(node, 4), replaced)
    offsets, masks = _channels(node.inputs[2], replaced), _channels(logits, replaced)
    rank = len(attribute(node, "strides"))
    count = attribute(node, "offset_group", 1) * math.prod(
        static_dim(node.inputs[1], 2 + a) or 0 for a in range(rank)
    )
    if (len(offsets), len(masks)) != (rank * count, count):
        raise Declined("the offsets or the mask have the wrong number of channels")
    outputs = [output for other in replaced for output in other.outputs]
    if any(
        output.is_graph_output() or not set(output.consumers()) <= replaced | {node} for output in outputs
    ):
        raise Declined("other nodes read the offsets or the mask")
    first = offsets[0][0]
    parameters = {conv: _parameters(conv) for conv in {conv for conv, _ in offsets + masks}}
    if any(
        conv.inputs[0] is not first.inputs[0] or read_window(conv) != read_window(first)
        for conv in parameters
    ):
        raise Declined("the convolutions differ")
    weights = require_constant(node.inputs[1], "W") * gain if gain != 1 else None

    merged = [np.stack([parameters[conv][part][row] for conv, row in offsets + masks]) for part in range(2)]
    field = Builder(node).node("Conv", [first.inputs[0], *merged], first.attributes).outputs[0]
    field.dtype, field.shape = ir.DataType.FLOAT, first.outputs[0].shape and first.outputs[0].shape.copy()
    if field.shape:
        field.shape[1] = len(merged[0])
    set_input(node, 2, field)
    set_input(node, 4, None)
    if weights is not None:
        set_input(node, 1, weights)
    set_attributes(node, mask_in_offset=1)
    journal.fuse(node, "Sigmoid", first=True)


def _logits(mask: ir.Value | None, replaced: set[ir.Node]) -> tuple[ir.Value | None, float]:
    """Reads a mask as `gain * sigmoid(logits)`."""
    gain = 1.0
    if product := producer(mask, "Mul"):
        for value, other in (product.inputs, product.inputs[::-1]):
            if (factor := constant(other)) is not None and factor.size == 1 and factor.ndim <= 3:
                mask, gain = value, float(factor.item())
                replaced.add(product)
    if not (sigmoid := producer(mask, "Sigmoid")) or not math.isfinite(gain):
        raise Declined("the mask is no sigmoid")
    replaced.add(sigmoid)
    return sigmoid.inputs[0], gain


def _channels(value: ir.Value | None, replaced: set[ir.Node]) -> list[_Channel]:
    """Traces each channel of `value` back to a Conv, through the nodes that only regroup channels."""
    node = producer(value, "Conv", "Concat", "Split", "Slice")
    if node is None or value is None:
        raise Declined("a channel does not come from a Conv")
    replaced.add(node)
    if is_op(node, "Conv"):
        return [(node, row) for row in range(static_dim(node.inputs[1], 0) or 0)]
    if is_op(node, "Slice"):
        operands = [constant(input_at(node, index)) for index in range(1, 5)]
        start, end, axis, step = (None if array is None else array.tolist() for array in operands)
        if not start or not end or axis != [1] or (input_at(node, 4) is not None and step != [1]):
            raise Declined("a Slice is not a plain range of channels")
        return _channels(node.inputs[0], replaced)[start[0] : end[0]]
    if attribute(node, "axis") != 1:
        raise Declined("a Concat or Split is not along the channels")
    if is_op(node, "Concat"):
        return [channel for part in node.inputs for channel in _channels(part, replaced)]
    sizes = [static_dim(output, 1) or 0 for output in node.outputs]
    channels, index = _channels(node.inputs[0], replaced), node.outputs.index(value)
    if sum(sizes) != len(channels):
        raise Declined("a Split has unknown sizes")
    return channels[sum(sizes[:index]) : sum(sizes[: index + 1])]


def _parameters(conv: ir.Node) -> tuple[np.ndarray, np.ndarray]:
    weights, bias = require_constant(conv.inputs[1], "a filter"), input_at(conv, 2)
    biases = np.zeros(len(weights), weights.dtype) if bias is None else require_constant(bias, "a bias")
    if attribute(conv, "group", 1) != 1 or biases.shape != (len(weights),):
        raise Declined("a convolution has groups, or a bias of the wrong shape")
    return weights, biases
