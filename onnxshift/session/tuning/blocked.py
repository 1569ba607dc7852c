"""Lets our nodes read and write the runtime's blocked layout, so that the reorders around them go.

The runtime blocks a node only where its inputs are blocked already. So each of our outputs is marked with a
MaxPool of one pixel, which changes nothing and which the runtime does block, and residual sums and
activations after it stay in that layout.
"""

import math

import numpy as np
import onnx_ir as ir

from onnxshift.graph.constants import constant
from onnxshift.graph.edit import append_node, prune, set_attributes, set_input
from onnxshift.graph.read import attribute, input_at, is_op, producer, static_dim
from onnxshift.opset import present
from onnxshift.rewrite.cpu.channels_last import BLURS, is_channels_first_2d, works_on_planes
from onnxshift.session.tuning.compiler import BLOCKED_DOMAIN
from onnxshift.spec import DOMAIN

SESSION_DOMAIN = "ai.onnxshift.session"
# The padded copy of each constant, for each padding, so that nodes go on sharing their weights.
_Padded = dict[tuple[ir.Value | None, tuple[int, ...]], ir.Value | None]


def set_private(node: ir.Node, **attributes: int) -> None:
    """Only the session's own domain has these attributes, so no saved file can give them a meaning."""
    node.domain = SESSION_DOMAIN
    set_attributes(node, **attributes)


def mark_outputs(model: ir.Model) -> None:
    """Adds the marks, before the runtime optimizes the model."""
    for node in _candidates(model):
        output = node.outputs[0]
        if output.dtype == ir.DataType.FLOAT and output.uses():
            append_node(node, "MaxPool", {"kernel_shape": [1, 1]})


def _remove_marks(model: ir.Model) -> None:
    """Removes the marks, blocked or not, and the reorders that only they needed."""
    for node in list(model.graph):
        if node.domain in ("", BLOCKED_DOMAIN) and node.op_type == "MaxPool" and _is_identity_pool(node):
            bypass(node.outputs[0], node.inputs[0])
    for node in [node for node in model.graph if _is_reorder(node, "ReorderOutput")]:
        before = producer(node.inputs[0], "ReorderInput", domain=BLOCKED_DOMAIN)
        if before is not None and _is_reorder(before, "ReorderInput"):
            bypass(node.outputs[0], before.inputs[0])


def remove_reorders(model: ir.Model, block: int) -> None:
    """Joins our nodes to their blocked neighbours, in a model that the runtime has optimized."""
    _remove_marks(model)
    padded: _Padded = {}
    for node in _candidates(model):
        is_blur = node.op_type in BLURS
        channels = _join_blur(node, block) if is_blur else _join_convolution(node, block, padded)
        if channels is None:
            continue
        blocked = node.outputs[0]
        plain = append_node(node, "ReorderOutput", {"channels": channels}, domain=BLOCKED_DOMAIN)
        blocked.shape = None  # The channels may be padded.
        for reader in [reader for reader in plain.consumers() if _is_reorder(reader, "ReorderInput")]:
            bypass(reader.outputs[0], blocked)


def _join_blur(node: ir.Node, block: int) -> int | None:
    """Blocks a blur whose input is blocked, and then returns its channels."""
    blocked, channels = _blocked_source(node.inputs[0])
    padding = -channels % block
    per_channel = {index: constant(node.inputs[index]) for index in (1, 2) if present(input_at(node, index))}
    if blocked is None or any(
        values is None or values.shape != (channels,) for values in per_channel.values()
    ):
        return None
    for index, values in per_channel.items():
        if padding and values is not None:
            set_input(node, index, np.pad(values, (0, padding)))
    set_input(node, 0, blocked)
    set_private(node, session_block=block)
    return channels


def _join_convolution(node: ir.Node, block: int, padded: _Padded) -> int | None:
    """Blocks each side of a convolution that gains by it. Returns the channels if the output is one."""
    channels = (static_dim(node.inputs[1], 1) or 0) * attribute(node, "group", 1)
    if works_on_planes(node):
        return None
    filters, wanted = static_dim(node.inputs[1], 0) or 0, _is_wanted_blocked(node.outputs[0])
    blocked, given = _blocked_source(node.inputs[0])
    padding = (-filters % block if wanted else 0, -channels % block if given == channels else 0)
    fits = node.op_type == "ConvBlurPool" and any(padding) and _pad_weights(node, padding, padded)
    if blocked is not None and given == channels and (fits or channels % block == 0):
        set_input(node, 0, blocked)
        set_private(node, session_x_block=block)
    if node.op_type == "DeformConv":
        blocked, channels = _blocked_source(node.inputs[2])
        # Padding would hide a wrong number of channels from the kernel's own check.
        taps = math.prod(static_dim(node.inputs[1], axis) or 0 for axis in (2, 3))
        per_tap = 2 + attribute(node, "mask_in_offset", 0)
        if blocked is not None and channels == attribute(node, "offset_group", 1) * taps * per_tap:
            set_input(node, 2, blocked)
            set_private(node, session_offset_block=block)
    if not filters or not wanted or not (fits or filters % block == 0):
        return None
    set_private(node, session_y_block=block)
    return filters


def _pad_weights(node: ir.Node, padding: tuple[int, int], padded: _Padded) -> bool:
    """Adds filters and channels of zeros, as the runtime does for its own. Returns whether it could."""
    weights, bias = (constant(input_at(node, index)) for index in (1, 2))
    has_bias = present(input_at(node, 2)) is not None
    if (
        weights is None
        or weights.ndim != 4
        or (has_bias and (bias is None or bias.shape != weights.shape[:1]))
    ):
        return False
    key = node.inputs[1], padding
    set_input(node, 1, padded.get(key) or np.pad(weights, [(0, count) for count in (*padding, 0, 0)]))
    padded[key] = node.inputs[1]
    if has_bias and bias is not None:
        set_input(node, 2, np.pad(bias, (0, padding[0])))
    return True


def _is_wanted_blocked(value: ir.Value) -> bool:
    """A blur keeps the layout that it is given, so it passes on what its own readers want."""
    return any(
        _is_reorder(node, "ReorderInput") or (_is_ours(node, *BLURS) and _is_wanted_blocked(node.outputs[0]))
        for node in value.consumers()
    )


def _candidates(model: ir.Model) -> list[ir.Node]:
    return [
        node
        for node in model.graph
        if _is_ours(node, *BLURS, "DeformConv", "ConvBlurPool") and is_channels_first_2d(node)
    ]


def _is_ours(node: ir.Node, *op_types: str) -> bool:
    return node.domain in (DOMAIN, SESSION_DOMAIN) and node.op_type in op_types


def _is_reorder(node: ir.Node, op_type: str) -> bool:
    return is_op(node, op_type, domain=BLOCKED_DOMAIN) and not attribute(node, "channels_last")


def _is_identity_pool(node: ir.Node) -> bool:
    steps = attribute(node, "kernel_shape", []) + attribute(node, "strides", [])
    return set(steps) == {1} and not any(attribute(node, "pads", ())) and len(node.outputs) == 1


def _blocked_source(value: ir.Value | None) -> tuple[ir.Value | None, int]:
    """Returns the blocked tensor that `value` is a reordering of, if any, and its channels before padding."""
    reorder = value.producer() if value is not None else None
    if reorder is None or not _is_reorder(reorder, "ReorderOutput"):
        return None, 0
    return reorder.inputs[0], attribute(reorder, "channels")


def bypass(old: ir.Value, new: ir.Value | None) -> None:
    """Has the readers of `old` read `new`, which is equal."""
    assert new is not None
    if not old.is_graph_output():
        old.replace_all_uses_with(new)
    elif new.producer() is not None and not new.is_graph_output():
        new.name, new.shape, new.type = old.name, old.shape, old.type
        old.replace_all_uses_with(new, replace_graph_outputs=True)
    prune(old)
