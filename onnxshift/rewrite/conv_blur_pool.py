"""A dense 3x3 Conv, its batch norm and activation, and the BlurPool after them: a ConvBlurPool."""

from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from onnxshift.errors import Declined
from onnxshift.graph.constants import constant
from onnxshift.graph.edit import set_attributes, set_input
from onnxshift.graph.read import attribute, input_at, is_op, producer, sole_consumer
from onnxshift.graph.window import read_window
from onnxshift.opset import present
from onnxshift.rewrite.fold import ACTIVATIONS, AFFINE_OPS, Affine, read_activation
from onnxshift.rewrite.journal import Journal, rewrite_each
from onnxshift.rewrite.limits import require_supported
from onnxshift.spec import DOMAIN

# With fewer channels, Winograd's transforms cost more than the multiplies that they save.
MIN_CHANNELS = 16


@dataclass(frozen=True)
class Match:
    """A Conv, and what the nodes between it and the blur come to."""

    conv: ir.Node
    between: list[ir.Node]
    affine: Affine
    attributes: dict[str, Any]


def apply(model: ir.Model, journal: Journal) -> None:
    """Rewrites each plain 2-D BlurPool that follows such a Conv."""
    rewrite_each(model, journal, _rewrite, "BlurPool", domain=DOMAIN)


def match(x: ir.Value | None, reader: ir.Node) -> Match | None:
    """Finds the Conv that computes `x` for `reader` alone."""
    between: list[ir.Node] = []
    while x is not None and sole_consumer(x) is reader and (node := x.producer()) is not None:
        if is_op(node, "Conv"):
            return _match_conv(node, between)
        if not is_op(node, *AFFINE_OPS, *(() if between else ACTIVATIONS)):
            break
        between.insert(0, node)
        x, reader = node.inputs[0], node
    return None


def _match_conv(conv: ir.Node, between: list[ir.Node]) -> Match | None:
    weights = constant(input_at(conv, 1))
    if weights is None or weights.dtype != "float32" or weights.shape[2:] != (3, 3):
        return None
    if min(weights.shape[:2]) < MIN_CHANNELS or attribute(conv, "group", 1) != 1:
        return None
    if producer(conv.inputs[0], "DequantizeLinear"):
        return None
    activation = read_activation(between[-1]) if between else None
    affine: Affine | None = Affine.identity(len(weights))
    try:
        window = read_window(conv, [3, 3])
        require_supported(ir.DataType.FLOAT, (), window.pads, conv.inputs[0])
        for node in between[:-1] if activation else between:
            affine = affine and affine.then(node, node.inputs[0] or conv.outputs[0], 1, 4)
    except Declined:
        return None
    attributes = {"conv_pads": window.pads, **(activation or {})}
    return Match(conv, between, affine, attributes) if affine and window.is_dense else None


def _rewrite(blur: ir.Node, journal: Journal) -> None:
    has_epilogue = attribute(blur, "activation", "none") != "none" or any(map(present, blur.inputs[1:]))
    if has_epilogue or attribute(blur, "channels_last") or (found := match(blur.inputs[0], blur)) is None:
        return
    found.affine.fold_into(found.conv, 1, 2, ir.DataType.FLOAT)
    blur.op_type = "ConvBlurPool"
    blur.attributes.pop("channels_last", None)
    set_attributes(blur, **found.attributes)
    for index in (2, 1, 0):
        set_input(blur, index, input_at(found.conv, index))
    journal.fuse(blur, "Conv", *(node.op_type for node in found.between), first=True)
