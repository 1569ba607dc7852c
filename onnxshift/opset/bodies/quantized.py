"""The ops on 8-bit data, with the reference's very integers.

The products take uint8 on both sides: without VNNI, ONNX Runtime's product of uint8 and int8 saturates.
"""

from collections.abc import Sequence

from onnx import TensorProto
from onnxscript import opset19 as op
from onnxscript import script

from onnxshift.opset.bodies.blur_pool import blur_window, border_index, dense_max
from onnxshift.opset.bodies.common import (
    activate,
    checked_zero,
    column,
    coordinates,
    halves,
    is_named,
    is_present,
    or_default,
    product,
    slide,
    to_pixels,
    widen,
)


@script(default_opset=op)
def whole(x):
    return op.Cast(x, to=TensorProto.INT32)


@script(default_opset=op)
def lowest_of(x):
    """0 for uint8, and -128 for int8."""
    return op.Min(whole(op.CastLike(op.Cast(128, to=TensorProto.UINT8), x)), whole(0))


@script(default_opset=op)
def unsigned(values, lowest):
    return op.Cast(whole(values) - whole(lowest), to=TensorProto.UINT8)


@script(default_opset=op)
def at_least(x, low):
    """NaN gives `low`."""
    return op.Where(x > low, x, low)


@script(default_opset=op)
def rescale(sums, scale, w_scale, bias, step):
    """`[..., M]` sums, in units of `step`."""
    steps = widen(sums) * (widen(scale) * widen(w_scale) / step)
    return steps + or_default(bias, 0.0, op.Shape(sums, start=-1)) / step


@script(default_opset=op)
def requantize(
    sums,
    scale,
    w_scale,
    bias,
    x,
    y_scale: float,
    y_zero_point: int,
    activation: str,
    alpha: float,
    beta: float,
):
    step = widen(op.Constant(value_float=y_scale))
    name = op.Constant(value_string=activation)
    first = widen(op.Constant(value_float=alpha))
    y = rescale(sums, scale, w_scale, bias, step)
    if is_named(name, "leaky_relu"):
        y = op.Where(y < 0.0, y * first, y)
    if is_named(name, "relu"):
        y = at_least(y, widen(0.0))
    if is_named(name, "clip"):
        y = op.Min(at_least(y, first / step), widen(op.Constant(value_float=beta)) / step)
    lowest = widen(lowest_of(x))
    y = at_least(op.Round(y) + widen(op.Constant(value_int=y_zero_point)), lowest)
    return op.CastLike(op.Min(y, lowest + 255.0), x)


@script(default_opset=op)
def sigmoid(logits):
    x = op.Where(logits < -16.0, widen(-16.0), op.Where(logits > 16.0, widen(16.0), logits))
    below = x - 24.0
    above = x + 24.0
    ratio = (below * below + 192.0) / (above * above + 192.0)
    square = ratio * ratio
    fourth = square * square
    return op.Reciprocal(fourth * fourth + 1.0)


@script(default_opset=op)
def blend(rows, first_rows, points, row_step, column_step):
    """128 times the bilinear samples at `[count, 2]` points, in 128ths of a bordered pixel."""
    first = first_rows + op.ReduceSum(
        points / 128 * op.Concat(row_step, column_step, axis=0), [1], keepdims=0
    )
    down, right = op.Split(whole(op.Mod(points, 128)), axis=1, num_outputs=2)
    both = (down * right + 64) / 128
    return (
        op.Gather(rows, first) * (both - down - right + 128)
        + op.Gather(rows, first + column_step) * (right - both)
        + op.Gather(rows, first + row_step) * (down - both)
        + op.Gather(rows, first + row_step + column_step) * both
    )


@script(default_opset=op)
def QuantizedDeformConv(
    X,
    W,
    w_scale,
    offset,
    B,
    mask,
    strides: Sequence[int],
    dilations: Sequence[int],
    pads: Sequence[int],
    group: int,
    offset_group: int,
    offset_scale: float,
    offset_order: str,
    mask_in_offset: int,
    x_scale: float,
    x_zero_point: int,
    sample_scale: float,
    sample_zero_point: int,
    y_scale: float,
    y_zero_point: int,
    activation: str,
    alpha: float,
    beta: float,
):
    """DeformConv on 8-bit data, whose samples are rounded to 8 bits too."""
    batch = op.Shape(X, end=1)
    sizes = op.Shape(X, start=1, end=3)
    channels = op.Shape(X, start=3)
    filters = op.Shape(W, end=1)
    kernel = op.Shape(W, start=2)
    tap_count = product(kernel)
    groups = op.Reshape(op.Constant(value_int=group), [1])
    fields = op.Reshape(op.Constant(value_int=offset_group), [1])
    merged = op.Constant(value_int=mask_in_offset)
    step = op.Constant(value_ints=strides)
    dilation = op.Constant(value_ints=dilations)
    before, after = halves(op.Constant(value_ints=pads))
    counts = slide(sizes + before + after, dilation * (kernel - 1) + 1, step)

    axes = op.Where(is_named(op.Constant(value_string=offset_order), "xy"), [1, 0], [0, 1])
    taps = op.Transpose(op.Gather(coordinates(op.Gather(kernel, axes)), axes))
    centre = dilation * (kernel - 1) / 2
    leads = widen(taps * dilation - centre)
    tap_order = op.ReduceSum(taps * op.Concat(op.Shape(W, start=3), [1], axis=0), [1], keepdims=0)
    matrices = op.Reshape(W, op.Concat(groups, filters / groups, channels / groups, tap_count, axis=0))
    matrices = op.Gather(op.Transpose(unsigned(matrices, -128), perm=[3, 0, 2, 1]), tap_order)

    # A point is an image, an output pixel and an offset group. A row is the same for a bordered pixel.
    rows = op.Pad(widen(X) - widen(op.Constant(value_int=x_zero_point)), [0, 1, 1, 0, 0, 2, 2, 0])
    rows = op.Reshape(whole(rows), op.Concat([-1], channels / fields, axis=0))
    row_step = (op.Shape(X, start=2, end=3) + 3) * fields
    point_shape = op.Concat(batch, product(counts), fields, axis=0)
    images = op.Range(0, op.Squeeze(batch), 1) * product(sizes + 3) * fields
    first_rows = op.Unsqueeze(images, [1, 2]) + op.Range(0, op.Squeeze(fields), 1)
    first_rows = op.Reshape(op.Expand(first_rows, point_shape), [-1])
    origins = column(op.Transpose(coordinates(counts)) * step + centre - before + 1) * 128
    origins = op.Reshape(op.Expand(origins, op.Concat(point_shape, [2], axis=0)), [-1, 2])

    field = to_pixels(offset, batch, fields * tap_count * (merged + 2), counts, channels_last=1)
    moves = op.Reshape(
        op.Slice(field, [0], fields * tap_count * 2, [2]), op.Concat([-1], tap_count, [2], axis=0)
    )
    moves = (op.Gather(moves, axes, axis=2) + leads) * (widen(op.Constant(value_float=offset_scale)) * 128.0)
    moves = op.Round(op.Min(at_least(moves, widen(-1073741824.0)), widen(1073741824.0)))
    moves = op.Cast(moves, to=TensorProto.INT64)
    if merged > 0:
        gains = sigmoid(op.Slice(field, fields * tap_count * 2, fields * tap_count * 3, [2]))
    elif is_present(mask):
        gains = to_pixels(mask, batch, fields * tap_count, counts, channels_last=1)
    else:
        gains = op.Expand(widen(1.0), op.Concat([1, 1], tap_count, axis=0))
    sample_step = widen(op.Constant(value_float=sample_scale))
    gains = gains * (widen(op.Constant(value_float=x_scale)) / sample_step * 256.0)
    gains = op.Clip(op.Where(op.IsNaN(gains), widen(0.0), gains), widen(-32512.0), widen(32512.0))
    gains = op.Reshape(whole(op.Round(gains)), op.Concat([-1], tap_count, [1], axis=0))

    zero = unsigned(op.Constant(value_int=sample_zero_point), lowest_of(X))
    sums = op.Expand(whole(0), [1, 1, 1])
    for t in range(op.Squeeze(tap_count)):
        points = op.Min(op.Max(origins + op.Gather(moves, t, axis=1), 0), (sizes + 1) * 128)
        scaled = blend(rows, first_rows, points, row_step, fields) * op.Gather(gains, t, axis=1)
        # Div rounds towards zero, so 2^30 is added before it and taken away after.
        samples = op.Clip((scaled + 1073758208) / 32768 - 32768 + whole(zero), whole(0), whole(255))
        samples = op.Reshape(unsigned(samples, 0), op.Concat([-1], groups, channels / groups, axis=0))
        samples = op.Transpose(samples, perm=[1, 0, 2])
        sums = sums + op.MatMulInteger(samples, op.Gather(matrices, t), zero, unsigned(128, 0))
    y = op.Reshape(op.Transpose(sums, perm=[1, 0, 2]), op.Concat([-1], counts, filters, axis=0))
    scales = widen(w_scale) + widen(checked_zero(w_scale, filters))
    return requantize(y, sample_step, scales, B, X, y_scale, y_zero_point, activation, alpha, beta)


@script(default_opset=op)
def QuantizedConvToFloat(
    X,
    W,
    w_scale,
    B,
    strides: Sequence[int],
    dilations: Sequence[int],
    pads: Sequence[int],
    group: int,
    x_scale: float,
    x_zero_point: int,
    activation: str,
    alpha: float,
    beta: float,
):
    """A convolution of 8-bit data, whose result is float32."""
    lowest = lowest_of(X)
    sums = op.ConvInteger(
        op.Transpose(unsigned(X, lowest), perm=[0, 3, 1, 2]), unsigned(W, -128),
        unsigned(op.Constant(value_int=x_zero_point), lowest), unsigned(128, 0),
        strides=strides, dilations=dilations, pads=pads, group=group,
    )  # fmt: skip
    scales = widen(w_scale) + widen(checked_zero(w_scale, op.Shape(W, end=1)))
    sums = op.Transpose(sums, perm=[0, 2, 3, 1])
    y = rescale(sums, op.Constant(value_float=x_scale), scales, B, widen(1.0))
    return op.CastLike(activate(y, activation, alpha, beta), w_scale)


@script(default_opset=op)
def filter_sums(
    x,
    w,
    w_zero_point,
    kernel_shape: Sequence[int],
    strides: Sequence[int],
    pads: Sequence[int],
    auto_pad: str,
    border: str,
):
    """`x` is `[N, H, W, C]`, less its zero point."""
    sizes = op.Shape(x, start=1, end=3)
    kernel = op.Constant(value_ints=kernel_shape)
    step = op.Constant(value_ints=strides)
    rule = op.Constant(value_string=border)
    before, counts = blur_window(sizes, kernel, step, pads, auto_pad)
    rows = op.Range(0, op.Gather(counts, 0), 1) * op.Gather(step, 0) - op.Gather(before, 0)
    columns = op.Range(0, op.Gather(counts, 1), 1) * op.Gather(step, 1) - op.Gather(before, 1)
    zero = or_default(w_zero_point, 0.0, op.Max(op.Shape(w_zero_point), 1))
    taps = op.Reshape(widen(w), op.Concat(op.Shape(w, end=1), product(kernel), axis=0))
    taps = whole(op.Transpose(taps) - zero)
    image = whole(op.Pad(x, [0, 0, 0, 0, 0, 1, 1, 0]))
    sums = op.Expand(whole(0), [1, 1, 1, 1])
    for t in range(op.Squeeze(product(kernel))):
        down = border_index(rows + t / op.Gather(kernel, 1), op.Gather(sizes, 0), rule)
        across = border_index(columns + op.Mod(t, op.Gather(kernel, 1)), op.Gather(sizes, 1), rule)
        sums = sums + op.Gather(op.Gather(image, down, axis=1), across, axis=2) * op.Gather(taps, t)
    return sums


@script(default_opset=op)
def QuantizedBlurPool(
    X,
    W,
    w_scale,
    B,
    w_zero_point,
    kernel_shape: Sequence[int],
    strides: Sequence[int],
    pads: Sequence[int],
    auto_pad: str,
    border: str,
    x_scale: float,
    x_zero_point: int,
    y_scale: float,
    y_zero_point: int,
    activation: str,
    alpha: float,
    beta: float,
):
    """An integer filter over each channel of 8-bit data, at a stride."""
    x = widen(X) - widen(op.Constant(value_int=x_zero_point))
    sums = filter_sums(x, W, w_zero_point, kernel_shape, strides, pads, auto_pad, border)
    scale = op.Constant(value_float=x_scale)
    return requantize(sums, scale, w_scale, B, X, y_scale, y_zero_point, activation, alpha, beta)


@script(default_opset=op)
def QuantizedMaxBlurPool(
    X,
    W,
    w_scale,
    B,
    w_zero_point,
    max_kernel_shape: Sequence[int],
    max_pads: Sequence[int],
    kernel_shape: Sequence[int],
    strides: Sequence[int],
    pads: Sequence[int],
    auto_pad: str,
    border: str,
    x_scale: float,
    x_zero_point: int,
    y_scale: float,
    y_zero_point: int,
    activation: str,
    alpha: float,
    beta: float,
):
    """A max at stride 1, then QuantizedBlurPool."""
    channels = op.Shape(X, start=3)
    x = widen(X) - widen(op.Constant(value_int=x_zero_point))
    x, sizes = dense_max(x, channels, op.Shape(X, start=1, end=3), max_kernel_shape, max_pads)
    x = op.Reshape(x, op.Concat([-1], sizes, channels, axis=0))
    sums = filter_sums(x, W, w_zero_point, kernel_shape, strides, pads, auto_pad, border)
    scale = op.Constant(value_float=x_scale)
    return requantize(sums, scale, w_scale, B, X, y_scale, y_zero_point, activation, alpha, beta)
