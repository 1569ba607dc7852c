"""Runs a network's blocked 3x3 convolutions on the kernel that ConvBlurPool uses."""

import contextlib
from collections.abc import Mapping

import onnx_ir as ir

from onnxshift.errors import Declined
from onnxshift.graph.edit import replace_node
from onnxshift.graph.read import attribute, input_at, is_op, static_dim
from onnxshift.graph.window import read_window
from onnxshift.session.tuning.blocked import SESSION_DOMAIN
from onnxshift.session.tuning.compiler import BLOCKED_DOMAIN
from onnxshift.spec.op import Shape

_ACTIVATIONS = {"": "none", "Relu": "relu", "LeakyRelu": "leaky_relu", "Clip": "clip"}
# With fewer, reading the weights takes all of the time, and the runtime does that as fast.
_FEWEST_PIXELS = 9


def replace_convolutions(model: ir.Model, block: int, shapes: Mapping[str, Shape | None]) -> None:
    """The runtime has already folded batch norms, residual sums and activations into these nodes."""
    for node in [node for node in model.graph if is_op(node, "Conv", domain=BLOCKED_DOMAIN)]:
        # It records no shape for a blocked value, but names the node after the original's output.
        if not _is_small(shapes.get(str(node.name).removesuffix("_nchwc"))):
            with contextlib.suppress(Declined):
                _replace(node, block)


def _replace(node: ir.Node, block: int) -> None:
    window, activation = read_window(node), attribute(node, "activation", "")
    if (
        window.kernel != [3, 3]
        or not window.is_dense
        or max(window.pads) > 2
        or (static_dim(node.inputs[1], 1) or 0) < block  # With fewer channels the input is not blocked.
        or attribute(node, "group", 1) != 1
        or activation not in _ACTIVATIONS
    ):
        raise Declined("it is no plain 3x3 convolution")
    attributes = {
        "conv_pads": window.pads,
        "activation": _ACTIVATIONS[activation],
        **dict(zip(("alpha", "beta"), attribute(node, "activation_params", ()), strict=False)),
        "session_x_block": block,
        "session_y_block": block,
    }
    inputs = [input_at(node, index) for index in range(4)]  # The kernel reads blocked filters.
    replace_node(node, "Conv3x3", inputs, attributes, SESSION_DOMAIN)


def _is_small(output: Shape | None) -> bool:
    """A dynamic batch counts as one. The kernel decides for itself where the image's size is dynamic."""
    batch, _, height, width = output or (None,) * 4
    return height is not None and width is not None and (batch or 1) * height * width < _FEWEST_PIXELS
