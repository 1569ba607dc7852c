"""Blurs as MaxPool, Pad and a depthwise Conv. ONNX Runtime has no Conv in float64, so that keeps its body."""

import functools
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxshift.graph.build import Operand
from onnxshift.graph.constants import constant
from onnxshift.graph.edit import replace_node
from onnxshift.graph.read import is_op, static_shape
from onnxshift.graph.window import ENDLESS
from onnxshift.opset import written
from onnxshift.rewrite.lowering.conv3x3 import CONVOLVED, convolve
from onnxshift.rewrite.lowering.emitter import Emitter
from onnxshift.rewrite.lowering.pads import SLICED_MODES, extend, wrap_by_gather
from onnxshift.spec import DOMAIN
from onnxshift.spec.blur_pool import border_index
from onnxshift.spec.op import Shape

_BLUR = ("kernel_shape", "taps", "strides", "pads", "auto_pad", "border")


def blur_pool(out: Emitter) -> ir.Value | None:
    if out.dtype not in CONVOLVED:
        return None
    spec, (x, scale, bias) = out.spec, out.inputs
    _, channels, *sizes = out.shape(0, spec.rank + 2)
    for vector in (scale, bias):
        channels = channels or (static_shape(vector) or (None,))[0]
    x = out.to_channels_first(x)
    if out.op_type == "MaxBlurPool":
        x = out.op(
            "MaxPool", x, kernel_shape=spec.max_kernel_shape, pads=spec.max_pads, strides=[1] * spec.rank
        )
    if channels:
        bias = out.optional_input(2, np.zeros(channels))
    return out.to_layout(out.activate(blur(out, x, channels, spec.pooled_sizes(tuple(sizes)), scale, bias)))


def conv_blur_pool(out: Emitter) -> ir.Value | None:
    if out.dtype not in CONVOLVED:
        return None
    channels, sizes = out.shape(1, 4)[0], out.spec.convolved_sizes(out.shape(0, 4)[2:])
    return out.to_layout(blur(out, _convolve(out), channels, sizes, None, None))


def split_convolutions(model: ir.Model) -> None:
    """Turns each ConvBlurPool into a standard Conv, its activation and our BlurPool."""
    for node in [node for node in model.graph.all_nodes() if is_op(node, "ConvBlurPool", domain=DOMAIN)]:
        if node.outputs[0].dtype == ir.DataType.DOUBLE:  # If CUDA fails to start, the CPU has no such Conv.
            continue
        out = Emitter(node, can_wrap=False)
        y = _convolve(out)
        y.type = node.outputs[0].type
        replace_node(
            node, "BlurPool", [y], {name: v for name, v in written(out.spec).items() if name in _BLUR}, DOMAIN
        )


def _convolve(out: Emitter) -> ir.Value:
    return out.activate(convolve(out, out.spec.conv_pads))


def blur(
    out: Emitter,
    x: ir.Value,
    channels: int | None,
    sizes: Shape,
    scale: ir.Value | None,
    bias: ir.Value | None,
) -> ir.Value:
    x, padding = pad(out, x, sizes)
    return convolve_planes(out, "Conv", x, channels, scale, bias, **padding)


def convolve_planes(
    out: Emitter,
    op_type: str,
    x: ir.Value,
    channels: int | None,
    scale: ir.Value | None,
    bias: ir.Value | None,
    **padding: Any,
) -> ir.Value:
    """A Conv or ConvTranspose that gives each channel the op's filter."""
    spec = out.spec
    depthwise = functools.partial(
        out.op, op_type, kernel_shape=spec.kernel_shape, strides=spec.strides, **padding
    )
    taps = functools.reduce(np.multiply.outer, spec.axis_taps)
    filters = np.broadcast_to(taps, (channels or 1, 1, *taps.shape))
    if channels is None:  # `group` cannot be computed, so each plane becomes an image.
        planes = out.op("Reshape", x, out.op("Concat", [-1, 1], out.dims(x, [None] * spec.rank, 2), axis=0))
        y = depthwise(planes, filters)
        y = out.op(
            "Reshape",
            y,
            out.op("Concat", [-1], out.dims(x, [None], 1), out.dims(y, [None] * spec.rank, 2), axis=0),
        )
        y = y if scale is None else out.op("Mul", y, out.per_channel(scale))
        return y if bias is None else out.op("Add", y, out.per_channel(bias))
    per_filter = [-1] + [1] * (spec.rank + 1)
    if (values := constant(scale)) is not None:
        filters = filters * values.reshape(per_filter)
    elif scale is not None:
        return depthwise(
            x, out.op("Mul", filters, out.op("Reshape", scale, per_filter)), bias, group=channels
        )
    return depthwise(x, filters, bias, group=channels)


def pad(out: Emitter, x: ir.Value, sizes: Shape) -> tuple[ir.Value, dict[str, Any]]:
    """Applies the border, and returns whatever padding the Conv can do itself."""
    spec, rank = out.spec, out.spec.rank
    if spec.auto_pad != "NOTSET" and None in sizes:
        # Where a stride is longer than the filter, runtimes disagree on `auto_pad`.
        if spec.border == "zero" and all(np.less_equal(spec.strides, spec.kernel_shape)):
            return x, {"auto_pad": spec.auto_pad}
        return _pad_same(out, x), {}
    pads = spec.pads_for(sizes)
    grown = [max(width, 0) for width in pads]
    in_conv = [0] * 2 * rank
    if spec.border == "zero" and min(pads) >= 0:
        in_conv, grown = grown, in_conv
    for axis, size in enumerate(sizes):
        sides = slice(axis, None, rank)
        too_wide = size is not None and max(grown[sides]) >= size  # Pad does not repeat its rule.
        if out.slice_pads and spec.border in SLICED_MODES:
            x = extend(out, x, axis + 2, size, spec.border, *grown[sides])
            grown[sides] = [0, 0]
        elif (spec.border in SLICED_MODES and too_wide) or (spec.border == "wrap" and not out.can_wrap):
            x = _gather(out, x, axis, size, *map(np.array, grown[sides]))
            grown[sides] = [0, 0]
    x = _pad_op(out, x, [0, 0, *grown[:rank], 0, 0, *grown[rank:]], needed=any(grown))
    # The crop comes after the padding, as the border reads the whole input.
    starts = [max(-width, 0) for width in pads[:rank]]
    ends = [width if width < 0 else ENDLESS for width in pads[rank:]]
    return out.optional(min(pads) < 0, "Slice", x, starts, ends, range(2, rank + 2)), {"pads": in_conv}


def _pad_op(out: Emitter, x: ir.Value, pads: Operand, needed: bool = True) -> ir.Value:
    if needed and out.spec.border == "wrap":
        out.opset = 19
    return out.optional(
        needed, "Pad", x, pads, mode="constant" if out.spec.border == "zero" else out.spec.border
    )


def _pad_same(out: Emitter, x: ir.Value) -> ir.Value:
    """Computes the pads of SAME from dynamic sizes."""
    spec = out.spec
    overhang = out.op("Mod", out.op("Sub", out.dims(x, [None] * spec.rank, 2), [1]), spec.strides)
    spare = np.array(spec.kernel_shape) - 1
    total = out.op("Where", out.op("Less", overhang, spare), out.op("Sub", spare, overhang), [0])
    small = out.op("Div", total, [2])
    before, after = (small, out.op("Sub", total, small))[:: 1 if spec.auto_pad == "SAME_UPPER" else -1]
    if spec.border != "wrap" or out.can_wrap:
        return _pad_op(out, x, out.op("Concat", [0, 0], before, [0, 0], after, axis=0))
    for axis in range(spec.rank):
        x = _gather(out, x, axis, None, *(out.op("Gather", pads, np.array(axis)) for pads in (before, after)))
    return x


def _gather(
    out: Emitter,
    x: ir.Value,
    axis: int,
    size: int | None,
    before: Any,
    after: Any,
) -> ir.Value:
    """Pads one axis by reading the pixels that the border names. An axis of dynamic size wraps."""
    if size is not None:
        return out.op(
            "Gather", x, border_index(np.arange(-before, size + after), size, out.spec.border), axis=axis + 2
        )
    return wrap_by_gather(out, x, axis + 2, before, after)
