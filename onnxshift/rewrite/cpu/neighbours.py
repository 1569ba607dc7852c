"""Standard nodes beside our layers that the runtime would run slowly as they are written."""

import contextlib

import onnx_ir as ir

from onnxshift.errors import Declined
from onnxshift.graph.edit import set_attributes, set_input
from onnxshift.graph.read import dtype_of, is_op, producer, static_shape
from onnxshift.graph.window import read_pad, read_window
from onnxshift.rewrite.depthwise import resembles_blur
from onnxshift.spec import DOMAIN


def apply(model: ir.Model) -> None:
    has_attention = any(is_op(node, "DeformAttention", domain=DOMAIN) for node in model.graph)
    for node in [node for node in model.graph if dtype_of(node) == ir.DataType.FLOAT]:
        if is_op(node, "Conv"):
            with contextlib.suppress(Declined):
                _fold_pad(node)
        elif has_attention and is_op(node, "Add") and _is_residual(node):
            # The runtime would fuse an Add into SkipLayerNormalization, which 1.30 made five times slower
            # than the two nodes apart.
            node.op_type = "Sum"


def _fold_pad(conv: ir.Node) -> None:
    """The runtime leaves a Pad whose value is an omitted input, and converts the layout around it."""
    pad = producer(conv.inputs[0], "Pad")
    if pad is None or not resembles_blur(conv) or (window := read_window(conv)).same:
        return
    padding = read_pad(pad, list(range(2, 2 + window.rank)))
    if padding.border == "zero" and padding.sides.min() >= 0:
        set_attributes(conv, pads=(padding.sides.ravel() + window.pads).tolist(), auto_pad="NOTSET")
        set_input(conv, 0, pad.inputs[0])


def _is_residual(add: ir.Node) -> bool:
    """Before opset 17, a layer norm is spelled out, and begins with a ReduceMean."""
    is_of_tokens = all(len(static_shape(value) or ()) == 3 for value in add.inputs)
    return is_of_tokens and any(is_op(node, "LayerNormalization", "ReduceMean") for node in add.successors())
