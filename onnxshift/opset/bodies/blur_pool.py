"""BlurPool and MaxBlurPool. Each axis in turn gathers the pixels that its taps read."""

from collections.abc import Sequence

from onnx import TensorProto
from onnxscript import opset19 as op
from onnxscript import script

from onnxshift.opset.bodies.common import (
    activate,
    column,
    from_pixels,
    halves,
    is_named,
    is_present,
    or_default,
    product,
    slide,
    split_image,
    to_pixels,
    widen,
)


@script(default_opset=op)
def one_if(name, choice: str):
    return op.Cast(is_named(name, choice), to=TensorProto.INT64)


@script(default_opset=op)
def border_index(index, size, border):
    """The pixel that each position reads. Under the zero border, -1 stands for a zero."""
    last = size - 1
    edge = op.Min(op.Max(index, 0), last)
    return (
        one_if(border, "reflect") * (last - op.Abs(op.Mod(index, op.Max(last + last, 1)) - last))
        + one_if(border, "edge") * edge
        + one_if(border, "wrap") * op.Mod(index, size)
        + one_if(border, "zero") * op.Where(op.Equal(index, edge), index, -1)
    )


@script(default_opset=op)
def along_axis(x, sizes, channels, axis):
    """`[..., size, rest]`, where the axes after `axis` still have `sizes`."""
    rest = product(op.Slice(op.Concat(sizes, channels, axis=0), axis + 1, [4]))
    return op.Reshape(x, op.Concat([-1], op.Gather(sizes, axis), rest, axis=0))


@script(default_opset=op)
def blur_window(sizes, kernel, step, pads: Sequence[int], auto_pad: str):
    """The padding before each axis, and the output's sizes."""
    padding = op.Constant(value_string=auto_pad)
    before, after = halves(op.Constant(value_ints=pads))
    explicit = one_if(padding, "NOTSET")
    same = (1 - explicit) * op.Max(kernel - 1 - op.Mod(sizes - 1, step), 0)
    counts = slide(sizes + explicit * (before + after) + same, kernel, step)
    before = explicit * before + (same + one_if(padding, "SAME_LOWER")) / 2
    return before, counts


@script(default_opset=op)
def blur(
    x,
    channels,
    sizes,
    kernel_shape: Sequence[int],
    taps: Sequence[float],
    strides: Sequence[int],
    pads: Sequence[int],
    auto_pad: str,
    border: str,
):
    """Returns `[N, pixels, C]` and its sizes."""
    kernel = op.Constant(value_ints=kernel_shape)
    step = op.Constant(value_ints=strides)
    weights = widen(op.Constant(value_floats=taps))
    rule = op.Constant(value_string=border)
    before, counts = blur_window(sizes, kernel, step, pads, auto_pad)
    tap_ends = op.CumSum(kernel, 0)
    for i in range(op.Size(kernel)):
        axis = op.Reshape(i, [1])
        starts = op.Range(0, op.Gather(counts, i), 1) * op.Gather(step, i) - op.Gather(before, i)
        index = column(op.Range(0, op.Gather(kernel, i), 1)) + starts
        lines = along_axis(x, sizes, channels, axis)
        if is_named(rule, "zero"):
            lines = op.Pad(lines, [0, 0, 0, 0, 1, 0])
        read = op.Gather(lines, border_index(index, op.Gather(sizes, i), rule), axis=1)
        read = op.Reshape(
            read, op.Concat([-1], op.Gather(kernel, axis), product(op.Shape(read, start=2)), axis=0)
        )
        row = op.Slice(weights, op.Gather(tap_ends - kernel, axis), op.Gather(tap_ends, axis))
        # MatMul cannot broadcast against an empty batch.
        x = op.MatMul(op.Expand(row, op.Concat(op.Shape(read, end=1), [1, 1], axis=0)), read)
    return op.Reshape(x, op.Concat([-1], product(counts), channels, axis=0)), counts


@script(default_opset=op)
def dense_max(x, channels, sizes, max_kernel_shape: Sequence[int], max_pads: Sequence[int]):
    """Padding reads the nearest pixel, which is in the same window."""
    window = op.Constant(value_ints=max_kernel_shape)
    before, after = halves(op.Constant(value_ints=max_pads))
    counts = slide(sizes + before + after, window, 1)
    for i in range(op.Size(window)):
        lines = along_axis(x, sizes, channels, op.Reshape(i, [1]))
        starts = op.Range(0, op.Gather(counts, i), 1) - op.Gather(before, i)
        last = op.Gather(sizes, i) - 1
        x = op.Gather(lines, op.Max(starts, 0), axis=1)
        for t in range(op.Gather(window, i) - 1):
            x = op.Max(x, op.Gather(lines, op.Clip(starts + t + 1, 0, last), axis=1))
    return x, counts


@script(default_opset=op)
def scale_and_shift(y, scale, bias, channels):
    if op.Or(is_present(scale), is_present(bias)):
        y = y * or_default(scale, 1.0, channels) + or_default(bias, 0.0, channels)
    return y


@script(default_opset=op)
def BlurPool(
    X,
    scale,
    bias,
    kernel_shape: Sequence[int],
    taps: Sequence[float],
    strides: Sequence[int],
    pads: Sequence[int],
    auto_pad: str,
    border: str,
    channels_last: int,
    activation: str,
    alpha: float,
    beta: float,
):
    """A separable filter at a stride, then a per-channel scale and bias, and an activation."""
    channels, sizes = split_image(X, channels_last)
    x = to_pixels(X, op.Shape(X, end=1), channels, sizes, channels_last)
    y, counts = blur(x, channels, sizes, kernel_shape, taps, strides, pads, auto_pad, border)
    y = activate(scale_and_shift(y, scale, bias, channels), activation, alpha, beta)
    return op.CastLike(from_pixels(y, channels, counts, channels_last), X)


@script(default_opset=op)
def MaxBlurPool(
    X,
    scale,
    bias,
    max_kernel_shape: Sequence[int],
    max_pads: Sequence[int],
    kernel_shape: Sequence[int],
    taps: Sequence[float],
    strides: Sequence[int],
    pads: Sequence[int],
    auto_pad: str,
    border: str,
    channels_last: int,
    activation: str,
    alpha: float,
    beta: float,
):
    """A max at stride 1, then BlurPool."""
    channels, sizes = split_image(X, channels_last)
    x = to_pixels(X, op.Shape(X, end=1), channels, sizes, channels_last)
    x, sizes = dense_max(x, channels, sizes, max_kernel_shape, max_pads)
    y, counts = blur(x, channels, sizes, kernel_shape, taps, strides, pads, auto_pad, border)
    y = activate(scale_and_shift(y, scale, bias, channels), activation, alpha, beta)
    return op.CastLike(from_pixels(y, channels, counts, channels_last), X)
