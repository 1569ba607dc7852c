"""Speeds up the convolutions whose weights a run computes, as a style does in StyleGAN2 and its relatives."""

import contextlib
import math

import onnx_ir as ir

from onnxshift.errors import Declined
from onnxshift.graph.build import Builder
from onnxshift.graph.edit import replace_node, set_input
from onnxshift.graph.read import dtype_of, is_op, static_dim, static_shape
from onnxshift.rewrite.conv_blur_pool import MIN_CHANNELS
from onnxshift.rewrite.cpu.conv3x3 import read_pads
from onnxshift.session.tuning.blocked import SESSION_DOMAIN

_PIXELS_TO_REPAY_WEIGHTS = 256  # The kernel transforms such weights in every run.


def apply(model: ir.Model) -> None:
    varying = set(model.graph.inputs)
    for node in list(model.graph):
        if is_op(node, "Shape") or not varying.intersection(node.inputs):
            continue
        if is_op(node, "Mul"):
            _spread_style(node)
        elif is_op(node, "Conv") and node.inputs[1] in varying:
            with contextlib.suppress(Declined):
                node = _replace(node)
        varying.update(node.outputs)


def _spread_style(mul: ir.Node) -> None:
    """The runtime multiplies nine weights at a time by a channel's style, but whole filters far faster."""
    shapes = [static_shape(value) or () for value in mul.inputs]
    for at, (weights, style) in enumerate((shapes[::-1], shapes)):
        if (
            len(weights) < 4
            or weights[-2:] != (3, 3)
            or min(size or 0 for size in weights[-4:-2]) < MIN_CHANNELS
        ):
            continue
        if style[-4:] in ((1, weights[-3], 1, 1), (weights[-3], 1, 1)):
            set_input(mul, at, Builder(mul).op("Expand", mul.inputs[at], [1, 3, 3]))


def _replace(conv: ir.Node) -> ir.Node:
    """The runtime keeps such a convolution out of its blocked layout, so ours has no reorder to fear."""
    output = static_shape(conv.outputs[0])
    pads = read_pads(conv, output)
    channels = min(static_dim(conv.inputs[1], axis) or 0 for axis in (0, 1))
    pixels = math.prod(size or 1 for size in (output[0], *output[2:])) if output else 0
    if dtype_of(conv) != ir.DataType.FLOAT or channels < MIN_CHANNELS or pixels < _PIXELS_TO_REPAY_WEIGHTS:
        raise Declined("it is not float32, or it may be thin or small")
    return replace_node(conv, "Conv3x3", conv.inputs, {"pads": pads}, SESSION_DOMAIN)
