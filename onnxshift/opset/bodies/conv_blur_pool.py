"""ConvBlurPool. ONNX Runtime has no Conv in float64, so the convolution is a matrix product for each tap."""

from collections.abc import Sequence

from onnxscript import opset19 as op
from onnxscript import script

from onnxshift.opset.bodies.blur_pool import blur
from onnxshift.opset.bodies.common import (
    activate,
    checked_zero,
    from_pixels,
    halves,
    or_default,
    slide,
    widen,
)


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
    activation: str,
    alpha: float,
    beta: float,
):
    """A 3x3 convolution at stride 1, an activation, then a blur."""
    filters = op.Shape(W, end=1)
    filters = filters + checked_zero(W, op.Concat(filters, op.Shape(X, start=1, end=2), [3, 3], axis=0))
    before, after = halves(op.Constant(value_ints=conv_pads))
    sizes = slide(op.Shape(X, start=2) + before + after, 3, 1)
    x = op.Pad(op.Transpose(widen(X), perm=[0, 2, 3, 1]), op.Concat([0], before, [0, 0], after, [0], axis=0))
    matrices = op.Reshape(op.Transpose(widen(W), perm=[2, 3, 1, 0]), op.Concat([9], [-1], filters, axis=0))
    sums = or_default(B, 0.0, filters)
    for t in range(9):
        start = op.Mod(op.Div(t, [3, 1]), 3)
        window = op.Flatten(op.Slice(x, start, start + sizes, [1, 2]), axis=3)
        sums = sums + op.MatMul(window, op.Gather(matrices, t))
    x = activate(sums, activation, alpha, beta)
    y, counts = blur(x, filters, sizes, kernel_shape, taps, strides, pads, auto_pad, border)
    return op.CastLike(from_pixels(y, filters, counts, 0), X)
