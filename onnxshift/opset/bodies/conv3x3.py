"""Conv3x3 and ConvBlurPool. ONNX Runtime has no Conv in float64, so each tap is a matrix product."""

from collections.abc import Sequence

from onnxscript import opset19 as op
from onnxscript import script

from onnxshift.opset.bodies.blur_pool import blur
from onnxshift.opset.bodies.common import (
    activate,
    checked_zero,
    from_pixels,
    halves,
    image_shape,
    or_default,
    output_layout,
    product,
    slide,
    split_image,
    to_pixels,
    widen,
)


@script(default_opset=op)
def convolve(X, W, B, pads: Sequence[int], channels_last: int):
    """Returns `[N * pixels, M]`, M and the sizes."""
    channels, sizes = split_image(X, channels_last)
    filters = op.Shape(W, end=1)
    filters = filters + checked_zero(W, op.Concat(filters, channels, [3, 3], axis=0))
    before, after = halves(op.Constant(value_ints=pads))
    counts = slide(sizes + before + after, 3, 1)
    x = to_pixels(X, op.Shape(X, end=1), channels, sizes, channels_last)
    x = op.Reshape(x, op.Concat([-1], sizes, channels, axis=0))
    x = op.Pad(x, op.Concat([0], before, [0, 0], after, [0], axis=0))
    matrices = op.Reshape(op.Transpose(widen(W), perm=[2, 3, 1, 0]), op.Concat([9], [-1], filters, axis=0))
    sums = or_default(B, 0.0, filters)
    for t in range(9):
        start = op.Mod(op.Div(t, [3, 1]), 3)
        window = op.Flatten(op.Slice(x, start, start + counts, [1, 2]), axis=3)
        sums = sums + op.MatMul(window, op.Gather(matrices, t))
    return sums, filters, counts


@script(default_opset=op)
def Conv3x3(
    X,
    W,
    B,
    addend,
    pads: Sequence[int],
    channels_last: int,
    transpose_output: int,
    activation: str,
    alpha: float,
    beta: float,
):
    """A 3x3 convolution at stride 1, plus an addend, then an activation."""
    sums, filters, sizes = convolve(X, W, B, pads, channels_last)
    is_last = output_layout(channels_last, transpose_output)
    y = from_pixels(sums, filters, sizes, is_last)
    shape = image_shape(op.Shape(X, end=1), filters, sizes, is_last)
    # Zeros make up for an absent addend.
    given = op.Reshape(widen(addend), op.Add(checked_zero(addend, shape), [-1]))
    given = op.Pad(given, op.Concat([0], product(shape) - op.Shape(given), axis=0))
    y = y + op.Reshape(given, op.Concat([-1], op.Slice(shape, [1], [4]), axis=0))
    return op.CastLike(activate(y, activation, alpha, beta), X)


@script(default_opset=op)
def ConvBlurPool(
    X,
    W,
    B,
    conv_pads: Sequence[int],
    kernel_shape: Sequence[int],
    taps: Sequence[float],
    strides: Sequence[int],
    pads: Sequence[int],
    auto_pad: str,
    border: str,
    channels_last: int,
    transpose_output: int,
    activation: str,
    alpha: float,
    beta: float,
):
    """A 3x3 convolution at stride 1, an activation, then a blur."""
    sums, filters, sizes = convolve(X, W, B, conv_pads, channels_last)
    x = activate(sums, activation, alpha, beta)
    y, counts = blur(x, filters, sizes, kernel_shape, taps, strides, pads, auto_pad, border)
    return op.CastLike(from_pixels(y, filters, counts, output_layout(channels_last, transpose_output)), X)
