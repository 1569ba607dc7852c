"""BlurUpsample and AliasFreeActivation. Each output gathers the pixels under its own phase's taps."""

from collections.abc import Sequence

from onnxscript import opset19 as op
from onnxscript import script

from onnxshift.opset.bodies.blur_pool import along_axis, blur, border_index, scale_and_shift
from onnxshift.opset.bodies.common import (
    activate,
    column,
    from_pixels,
    halves,
    is_present,
    or_default,
    product,
    slide,
    split_image,
    to_pixels,
    widen,
)


@script(default_opset=op)
def upsample(
    x,
    channels,
    sizes,
    kernel_shape: Sequence[int],
    taps: Sequence[float],
    strides: Sequence[int],
    pads: Sequence[int],
    crops: Sequence[int],
    border: str,
):
    """Returns `[N, pixels, C]` and its sizes."""
    kernel = op.Constant(value_ints=kernel_shape)
    steps = op.Constant(value_ints=strides)
    weights = op.Pad(widen(op.Constant(value_floats=taps)), [0, 1])
    rule = op.Constant(value_string=border)
    before, after = halves(op.Constant(value_ints=pads))
    skipped, dropped = halves(op.Constant(value_ints=crops))
    counts = slide((sizes + before + after - 1) * steps + kernel - skipped - dropped, 1, 1)
    tap_starts = op.CumSum(kernel, 0) - kernel
    for i in range(op.Size(kernel)):
        step = op.Gather(steps, i)
        position = op.Range(0, op.Gather(counts, i), 1) + op.Gather(skipped, i)
        tap = column(op.Range(0, op.Gather(kernel, i), step)) + op.Mod(position, step)
        pixel = (position - tap) / step
        is_read = (tap < op.Gather(kernel, i)) & (pixel >= 0) & (pixel < op.Gather(sizes + before + after, i))
        # Both have a zero at the end, which -1 reads.
        lines = op.Pad(along_axis(x, sizes, channels, op.Reshape(i, [1])), [0, 0, 0, 0, 1, 0])
        index = border_index(pixel - op.Gather(before, i), op.Gather(sizes, i), rule)
        weight = op.Gather(weights, op.Where(is_read, tap + op.Gather(tap_starts, i), -1))
        read = op.Gather(lines, op.Where(is_read, index, -1), axis=1)
        x = op.ReduceSum(read * op.Unsqueeze(weight, [2]), [1])
    return op.Reshape(x, op.Concat([-1], product(counts), channels, axis=0)), counts


@script(default_opset=op)
def BlurUpsample(
    X,
    scale,
    bias,
    kernel_shape: Sequence[int],
    taps: Sequence[float],
    strides: Sequence[int],
    pads: Sequence[int],
    crops: Sequence[int],
    border: str,
    channels_last: int,
    activation: str,
    alpha: float,
    beta: float,
):
    """A border, a transposed separable filter and a crop, then a scale, a bias and an activation."""
    channels, sizes = split_image(X, channels_last)
    x = to_pixels(X, op.Shape(X, end=1), channels, sizes, channels_last)
    y, counts = upsample(x, channels, sizes, kernel_shape, taps, strides, pads, crops, border)
    y = activate(scale_and_shift(y, scale, bias, channels), activation, alpha, beta)
    return op.CastLike(from_pixels(y, channels, counts, channels_last), X)


@script(default_opset=op)
def AliasFreeActivation(
    X,
    frequency,
    amplitude,
    up_kernel_shape: Sequence[int],
    up_taps: Sequence[float],
    up_strides: Sequence[int],
    up_pads: Sequence[int],
    up_crops: Sequence[int],
    up_border: str,
    kernel_shape: Sequence[int],
    taps: Sequence[float],
    strides: Sequence[int],
    pads: Sequence[int],
    auto_pad: str,
    border: str,
    activation: str,
    alpha: float,
    beta: float,
):
    """BlurUpsample, Snake if there is a frequency, an activation, and BlurPool."""
    channels, sizes = op.Shape(X, start=1, end=2), op.Shape(X, start=2)
    x = op.Transpose(widen(X), perm=[0, 2, 1])
    u, doubled = upsample(
        x, channels, sizes, up_kernel_shape, up_taps, up_strides, up_pads, up_crops, up_border
    )
    if is_present(frequency):
        wave = op.Sin(u * or_default(frequency, 0.0, channels))
        u = u + wave * wave * or_default(amplitude, 1.0, channels)
    u = activate(u, activation, alpha, beta)
    y, _ = blur(u, channels, doubled, kernel_shape, taps, strides, pads, auto_pad, border)
    return op.CastLike(op.Transpose(y, perm=[0, 2, 1]), X)
