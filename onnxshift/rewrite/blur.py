"""A depthwise Conv with one separable filter, its padding and a dense MaxPool before it: a BlurPool."""

import contextlib
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxshift.errors import Declined
from onnxshift.graph.constants import constant, require_constant
from onnxshift.graph.edit import replace_node
from onnxshift.graph.read import attribute, input_at, is_needed, is_op, producer, static_dim
from onnxshift.graph.window import Padding, Window, read_pad, read_window
from onnxshift.rewrite import conv_blur_pool, filters
from onnxshift.rewrite.circular import read_circular
from onnxshift.rewrite.fold import CHANNELS
from onnxshift.rewrite.journal import Journal, rewrite_each
from onnxshift.rewrite.layout import comes_from, insert_transpose, is_transpose
from onnxshift.rewrite.limits import require_supported, without_zeros
from onnxshift.spec import DOMAIN

# A filter this close to a blur earns a reason in the report. Other depthwise layers are passed over.
_RESEMBLANCE = 0.05
# The runtime blocks a depthwise Conv whose channels are a multiple of this.
_BLOCKED_CHANNELS = 4


@dataclass
class _Input:
    """What a blur reads once the nodes before its Conv, `absorbed`, are part of it."""

    x: ir.Value
    padding: Padding
    channels_last: bool = False
    max_stage: dict[str, list[int]] = field(default_factory=dict)
    absorbed: tuple[ir.Node, ...] = ()


def apply(model: ir.Model, journal: Journal, fuse_blocked: bool = False) -> None:
    """Rewrites each blur. `fuse_blocked` also takes those of the main graph that stock runs blocked."""
    rewrite_each(
        model,
        journal,
        lambda conv, journal: _rewrite(conv, journal, fuse_blocked and conv.graph is model.graph),
        "Conv",
    )


def _rewrite(conv: ir.Node, journal: Journal, fuse_blocked: bool) -> None:
    if not _resembles_blur(conv):
        return
    if producer(conv.inputs[1], "DequantizeLinear"):
        raise Declined("it is inside a quantized region")
    weights = require_constant(conv.inputs[1], "the filter")
    channels, window = len(weights), read_window(conv, weights.shape[2:])
    kernel, strides = window.kernel, window.strides
    dtype = ir.DataType.from_numpy(weights.dtype)
    require_supported(dtype, kernel)
    if max(window.dilations) > 1:
        raise Declined("the filter is dilated")
    blur = filters.factor(weights[:, 0])
    if blur is None:
        raise Declined("the channels do not share one separable filter")

    source = _read_input(conv, window)
    pads = source.padding.sides.ravel().tolist()
    require_supported(dtype, source.max_stage.get("max_kernel_shape", ()), strides + pads, source.x)
    quantized_next = any(is_op(node, "QuantizeLinear") for node in conv.successors())
    if quantized_next or producer(source.x, "DequantizeLinear"):
        raise Declined("it is inside a quantized region")
    bias = without_zeros(input_at(conv, 2), channels)
    stock_is_blocked = (
        (dtype, len(kernel), source.padding.border) == (ir.DataType.FLOAT, 2, "zero")
        and channels % _BLOCKED_CHANNELS == 0
        and comes_from(source.x, lambda node: is_op(node, "Conv"), "Transpose")
    )
    if stock_is_blocked and not fuse_blocked and not source.max_stage:
        reader = source.absorbed[0] if source.absorbed else conv
        if blur.scale is not None or bias is not None or conv_blur_pool.match(source.x, reader) is None:
            raise Declined("the runtime runs a zero-border blur after a Conv faster in its own layout")

    attributes: dict[str, Any] = {
        "kernel_shape": kernel,
        "taps": np.concatenate(blur.taps).tolist(),
        "strides": strides,
        "pads": pads,
        "border": source.padding.border,
        **source.max_stage,
    }
    if window.pads_by_size:
        attributes["auto_pad"] = window.same
    # The op starts channels first, like the Conv. The layout pass then removes what Transposes it can.
    x = insert_transpose(conv, source.x, len(kernel)) if source.channels_last else source.x
    op_type = "MaxBlurPool" if source.max_stage else "BlurPool"
    fused = replace_node(conv, op_type, [x, blur.scale, bias], attributes, DOMAIN)
    fused.outputs[0].dtype = dtype
    fused.meta[CHANNELS] = channels
    journal.fuse(fused, *(node.op_type for node in source.absorbed), "Conv")


def _resembles_blur(conv: ir.Node) -> bool:
    """Tells whether a Conv is depthwise, and has a blur's padding or about a blur's filter."""
    weight, channels = input_at(conv, 1), attribute(conv, "group", 1)
    if weight is None or static_dim(weight, 1) not in (None, 1):  # Settled without reading the weights.
        return False
    if (dequantize := producer(weight, "DequantizeLinear")) is not None:
        weight = dequantize.inputs[0] or weight
    weights = constant(weight) if weight.const_value is None else weight.const_value.numpy()
    pad = producer(conv.inputs[0], "Pad")
    has_border = pad is not None and attribute(pad, "mode", "constant") != "constant"
    if weights is None:
        return has_border and channels > 1
    kernel = list(weights.shape[2:])
    return (
        weights.shape[:2] == (channels, 1)
        and static_dim(conv.inputs[0], 1) in (None, channels)
        and 1 <= len(kernel) <= 3
        and max(kernel) > 1
        and attribute(conv, "kernel_shape", kernel) == kernel
        and (has_border or filters.factor(weights[:, 0].astype(np.float64), _RESEMBLANCE) is not None)
    )


def _read_input(conv: ir.Node, window: Window) -> _Input:
    """Walks up from the Conv through padding and layout changes, as far as a MaxPool."""
    rank, x = window.rank, conv.inputs[0]
    if x is None:
        raise Declined("the Conv is malformed")
    if window.pads_by_size and np.greater(window.strides, window.kernel).any():
        raise Declined("runtimes disagree on SAME padding when the stride exceeds the filter")

    found = _Input(x, Padding("zero", np.reshape(window.pads, (2, rank))))
    channels_last, unshared = False, True
    passed: list[ir.Node] = []
    while (node := x.producer()) is not None and node.graph is conv.graph:
        unshared = unshared and (len(x.consumers()) == 1 or is_op(passed[0] if passed else None, "Concat"))
        passed.insert(0, node)
        operand = input_at(node, 0)
        spatial_axes = list(range(2 - channels_last, 2 - channels_last + rank))
        if operand is None:
            break
        is_copy = is_op(node, "Identity") or (is_op(node, "Cast") and attribute(node, "to") == operand.dtype)
        if is_copy or is_transpose(node, rank, to_last=channels_last):
            x, channels_last = operand, channels_last != is_op(node, "Transpose")
            continue
        if is_op(node, "MaxPool"):
            # A max that another node reads too would be computed twice.
            if (
                unshared
                and not x.is_graph_output()
                and not channels_last
                and (stage := _read_max(node, rank))
            ):
                return _Input(operand, found.padding, False, stage, tuple(passed))
            break
        if is_op(node, "Pad"):
            step = operand, read_pad(node, spatial_axes)
        elif is_op(node, "Concat") and (circular := read_circular(node, spatial_axes, window.kernel)):
            step = circular
        else:
            break
        x, padding = step
        if window.pads_by_size and padding.sides.any():
            raise Declined("SAME padding follows another padding")
        found = _Input(x, found.padding.after(padding), channels_last, {}, tuple(passed))
    return found


def _read_max(pool: ir.Node, rank: int) -> dict[str, list[int]]:
    """Returns the attributes for a MaxPool that is dense, and nothing for any other."""
    with contextlib.suppress(Declined):
        window = read_window(pool)
        inside = np.less(window.pads, window.kernel * 2).all()
        if window.is_dense and window.rank == rank and inside and not any(map(is_needed, pool.outputs[1:])):
            return {"max_kernel_shape": window.kernel, "max_pads": window.pads}
    return {}
