"""Runs a network's blocked 3x3 convolutions as Conv3x3."""

import contextlib
from collections.abc import Mapping

import onnx_ir as ir

from onnxshift.errors import Declined
from onnxshift.graph.edit import replace_node
from onnxshift.graph.read import attribute, input_at, is_op, static_dim
from onnxshift.rewrite.cpu.conv3x3 import read_pads
from onnxshift.session.tuning.blocked import SESSION_DOMAIN
from onnxshift.session.tuning.compiler import BLOCKED_DOMAIN
from onnxshift.spec.op import Shape

_ACTIVATIONS = {"": "none", "Relu": "relu", "LeakyRelu": "leaky_relu", "Clip": "clip"}


def replace_convolutions(model: ir.Model, block: int, shapes: Mapping[str, Shape | None]) -> None:
    """The runtime has already folded batch norms, residual sums and activations into these nodes."""
    for node in [node for node in model.graph if is_op(node, "Conv", domain=BLOCKED_DOMAIN)]:
        # It records no shape for a blocked value, but names the node after the original's output.
        with contextlib.suppress(Declined):
            _replace(node, block, read_pads(node, shapes.get(str(node.name).removesuffix("_nchwc"))))


def _replace(node: ir.Node, block: int, pads: list[int]) -> None:
    activation = attribute(node, "activation", "")
    # With fewer channels than a block, the input is not blocked.
    if (static_dim(node.inputs[1], 1) or 0) < block or activation not in _ACTIVATIONS:
        raise Declined("the kernel lacks its input's layout or its activation")
    attributes = {
        "pads": pads,
        "activation": _ACTIVATIONS[activation],
        **dict(zip(("alpha", "beta"), attribute(node, "activation_params", ()), strict=False)),
        "session_x_block": block,
        "session_y_block": block,
    }
    inputs = [input_at(node, index) for index in range(4)]  # The kernel reads blocked filters.
    replace_node(node, "Conv3x3", inputs, attributes, SESSION_DOMAIN)
