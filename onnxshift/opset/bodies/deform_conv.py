"""DeformConv. Each tap in turn gathers its corners and adds a matrix product: there is no column buffer."""

from collections.abc import Sequence

from onnx import TensorProto
from onnxscript import opset19 as op
from onnxscript import script

from onnxshift.opset.bodies.common import (
    activate,
    column,
    coordinates,
    from_pixels,
    halves,
    is_named,
    is_present,
    or_default,
    output_layout,
    product,
    slide,
    split_image,
    steps_of,
    to_pixels,
    widen,
)


@script(default_opset=op)
def sample(rows, first_rows, points, gains, sizes, steps):
    """Interpolates at `[rank, count]` points, to `[count, 1, C / offset_group]`. The last row is zero."""
    limits = column(sizes)
    # A point outside, or NaN, is parked where both of its corners are outside.
    points = op.Where(op.And(points > -1.0, points < widen(limits)), points, widen(limits))
    low = op.Floor(points)
    sides = op.Unsqueeze(coordinates(op.Expand(2, op.Shape(sizes))), [2])
    corners = op.Unsqueeze(op.Cast(low, to=TensorProto.INT64), [1]) + sides
    weights = op.Abs(op.Unsqueeze(points - low, [1]) - widen(1 - sides))
    inside = op.And(corners >= 0, corners < column(limits))
    inside = op.ReduceMin(op.Cast(inside, to=TensorProto.INT32), [0], keepdims=0) > 0
    index = op.Where(inside, op.ReduceSum(corners * column(column(steps)), [0], keepdims=0) + first_rows, -1)
    blend = column(op.Transpose(op.ReduceProd(weights, [0], keepdims=0) * gains))
    return op.MatMul(blend, op.Gather(rows, op.Transpose(index)))


@script(default_opset=op)
def DeformConv(
    X,
    W,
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
    channels_last: int,
    transpose_output: int,
    activation: str,
    alpha: float,
    beta: float,
):
    """A convolution whose taps sample X at learned offsets, then an activation."""
    channels, sizes = split_image(X, channels_last)
    batch = op.Shape(X, end=1)
    filters = op.Shape(W, end=1)
    kernel = op.Shape(W, start=2)
    rank = op.Shape(kernel)
    tap_count = product(kernel)
    groups = op.Reshape(op.Constant(value_int=group), [1])
    fields = op.Reshape(op.Constant(value_int=offset_group), [1])
    scale = widen(op.Constant(value_float=offset_scale))
    step = op.Constant(value_ints=strides)
    dilation = op.Constant(value_ints=dilations)
    before, after = halves(op.Constant(value_ints=pads))
    counts = slide(sizes + before + after, dilation * (kernel - 1) + 1, step)

    # `axes` is the order of the offset's axes, and its own inverse.
    axes = op.Range(0, op.Squeeze(rank), 1)
    is_reversed = is_named(op.Constant(value_string=offset_order), "xy")
    axes = op.Where(is_reversed, rank - 1 - axes, axes)
    taps = op.Gather(coordinates(op.Gather(kernel, axes)), axes)
    centre = dilation * (kernel - 1) / 2
    shifts = widen(taps * column(dilation) - column(centre)) * scale
    tap_order = op.ReduceSum(taps * column(steps_of(kernel)), [0], keepdims=0)
    matrices = op.Reshape(widen(W), op.Concat(groups, filters / groups, channels / groups, tap_count, axis=0))
    matrices = op.Gather(op.Transpose(matrices, perm=[3, 0, 2, 1]), tap_order)

    # A point is an image, an output pixel and an offset group. A row is the same for an input pixel.
    rows = op.Reshape(
        to_pixels(X, batch, channels, sizes, channels_last), op.Concat([-1], channels / fields, axis=0)
    )
    rows = op.Pad(rows, [0, 0, 1, 0])
    point_shape = op.Concat(batch, product(counts), fields, axis=0)
    images = op.Range(0, op.Gather(point_shape, 0), 1) * product(sizes) * fields
    first_rows = op.Unsqueeze(images, [1, 2]) + op.Range(0, op.Squeeze(fields), 1)
    first_rows = op.Reshape(op.Expand(first_rows, point_shape), [-1])
    origins = op.Unsqueeze(coordinates(counts) * column(step) + column(centre - before), [1, 3])
    origins = op.Reshape(op.Expand(widen(origins), op.Concat(rank, point_shape, axis=0)), [0, -1])
    holds_mask = op.Constant(value_int=mask_in_offset)
    # The run fails if the mask is given twice.
    depth = fields * tap_count * rank + op.Gather(
        [0], holds_mask * op.Cast(is_present(mask), to=TensorProto.INT64)
    )
    field = to_pixels(offset, batch, depth + holds_mask * fields * tap_count, counts, channels_last)
    moves = op.Slice(field, [0], depth, [2])
    moves = op.Transpose(op.Reshape(moves, op.Concat([-1], tap_count * rank, axis=0)))
    if is_present(mask):
        gains = to_pixels(mask, batch, fields * tap_count, counts, channels_last)
        gains = op.Transpose(op.Reshape(gains, op.Concat([-1], tap_count, axis=0)))
    elif holds_mask > 0:
        gains = op.Sigmoid(op.Slice(field, depth, depth + depth, [2]))
        gains = op.Transpose(op.Reshape(gains, op.Concat([-1], tap_count, axis=0)))
    else:
        gains = op.Expand(widen(1.0), op.Concat(tap_count, [1], axis=0))

    steps = steps_of(sizes) * fields
    sums = op.Expand(widen(0.0), [1, 1, 1])  # OpenVINO needs a loop to keep its rank.
    for t in range(op.Squeeze(tap_count)):
        points = origins + (column(op.Gather(shifts, t, axis=1)) + op.Gather(moves, t * rank + axes) * scale)
        samples = sample(rows, first_rows, points, op.Gather(gains, t), sizes, steps)
        samples = op.Reshape(samples, op.Concat([-1], groups, channels / groups, axis=0))
        # The Reshape keeps ONNX Runtime 1.20 from fusing the Transpose into a kernel that lacks float64.
        samples = op.Reshape(op.Transpose(samples, perm=[1, 0, 2]), [0, -1, 0])
        sums = sums + op.MatMul(samples, op.Gather(matrices, t))
    y = op.Reshape(op.Transpose(sums, perm=[1, 0, 2]), op.Concat([-1], filters, axis=0))
    y = activate(y + or_default(B, 0.0, filters), activation, alpha, beta)
    return op.CastLike(from_pixels(y, filters, counts, output_layout(channels_last, transpose_output)), X)


@script(default_opset=op)
def StandardDeformConv(
    X,
    W,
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
    channels_last: int,
    transpose_output: int,
    activation: str,
    alpha: float,
    beta: float,
):
    """Standard DeformConv, then an activation: for nodes whose other attributes have their defaults."""
    bias = op.CastLike(or_default(B, 0.0, op.Shape(W, end=1)), X)
    if is_present(mask):
        y = op.DeformConv(
            X, W, offset, bias, mask,
            strides=strides, dilations=dilations, pads=pads, group=group, offset_group=offset_group,
        )  # fmt: skip
    else:
        y = op.DeformConv(
            X, W, offset, bias,
            strides=strides, dilations=dilations, pads=pads, group=group, offset_group=offset_group,
        )  # fmt: skip
    # The runtime can lose the result of an If that it folds, if the next node reads that result's shape.
    return op.CastLike(op.Reshape(activate(widen(y), activation, alpha, beta), [0, 0, 0, 0]), X)
