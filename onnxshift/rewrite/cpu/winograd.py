"""Runs a network's blocked 3x3 convolutions on the Winograd kernel that ConvBlurPool uses."""

import onnx_ir as ir

from onnxshift.rewrite.constants import static_dim
from onnxshift.rewrite.cpu.runtime import BLOCKED_DOMAIN
from onnxshift.rewrite.graph import attribute, input_at, is_op, replace_node

SESSION_DOMAIN = "ai.onnxshift.session"
_ACTIVATIONS = {"": "none", "Relu": "relu", "LeakyRelu": "leaky_relu", "Clip": "clip"}
# Below this, reading the larger weights costs more than the multiplies save.
_FEWEST_PIXELS = 160


def replace_convolutions(model: ir.Model, block: int, original: ir.Model) -> None:
    """The runtime has already folded batch norms, residual sums and activations into these nodes."""
    # It records no shape for a blocked value, but names the node after the original's output.
    outputs = {f"{value.name}_nchwc": value for node in original.graph for value in node.outputs}
    for node in [node for node in model.graph if is_op(node, "Conv", domain=BLOCKED_DOMAIN)]:
        if not _is_plain_3x3(node, block) or _is_small(outputs.get(str(node.name))):
            continue
        padding = attribute(node, "auto_pad", "NOTSET")
        attributes = {
            "conv_pads": attribute(node, "pads", [0] * 4)
            if padding == "NOTSET"
            else [int(padding != "VALID")] * 4,
            "activation": _ACTIVATIONS[attribute(node, "activation", "")],
            **dict(zip(("alpha", "beta"), attribute(node, "activation_params", ()), strict=False)),
            "session_x_block": block,
            "session_y_block": block,
        }
        inputs = [input_at(node, index) for index in range(4)]  # The kernel reads blocked filters.
        replace_node(node, "Conv3x3", inputs, attributes, domain=SESSION_DOMAIN)
        model.opset_imports[SESSION_DOMAIN] = 1


def _is_plain_3x3(node: ir.Node, block: int) -> bool:
    weights = node.inputs[1]
    return (
        (static_dim(weights, 2), static_dim(weights, 3)) == (3, 3)
        and (static_dim(weights, 1) or 0) >= block  # With fewer channels the input is not blocked.
        and attribute(node, "group", 1) == 1
        and all(step == 1 for name in ("strides", "dilations") for step in attribute(node, name, ()))
        and all(0 <= pad <= 2 for pad in attribute(node, "pads", ()))
        and attribute(node, "activation", "") in _ACTIVATIONS
    )


def _is_small(output: ir.Value | None) -> bool:
    """A dynamic batch counts as one. The kernel decides for itself where the image's size is dynamic."""
    batch, height, width = (static_dim(output, axis) for axis in (0, 2, 3))
    return height is not None and width is not None and (batch or 1) * height * width < _FEWEST_PIXELS
