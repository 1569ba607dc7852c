"""DeformRoIPool and DeformPSRoIPool. One box at a time gathers its pixels, so memory follows the largest box.

Arrays of axes are in the order y, x. Positions are computed in the order of docs/roi-ops.md.
"""

from collections.abc import Sequence

from onnx import TensorProto
from onnxscript import BOOL, INT64, graph, script
from onnxscript import opset19 as op

from onnxshift.opset.bodies.common import checked_zero, column, coordinates, product, widen


@script(default_opset=op)
def integer(x):
    return op.Cast(x, to=TensorProto.INT64)


@script(default_opset=op)
def taps(origins, step, count, size, sensitive):
    """Pixels and weights along one axis: `[classes, bins, 1]` origins give `[classes, bins, taps]`.

    A tap that reads no pixel has the index -1.
    """
    last = widen(size - 1)
    margin = 1.0 - 0.5 * sensitive
    # In a huge bin the samples are about a pixel apart, so those that are inside lie in one short run.
    run = op.Min(count, op.Max(last * 1.0625 + 25.0, 64.0))
    first = op.Floor(op.Neg(origins) * (count / step)) - 8.0
    first = op.Where(first > 0.0, op.Min(first, count - op.Floor(run)), 0.0)
    k = first + widen(op.Range(0, op.Squeeze(integer(run)), 1))
    positions = origins + ((k + (0.5 - 0.5 * sensitive)) * step) / count
    inside = op.And(positions >= op.Neg(margin), positions <= last + margin)
    positions = op.Min(op.Max(op.Where(inside, positions, 0.0), 0.0), last)
    low = op.Floor(positions)
    counted = op.ReduceSum(widen(inside), [2])
    divisor = op.Max(counted * sensitive + count * (1.0 - sensitive), 1.0)
    weights = op.Concat(1.0 - (positions - low), positions - low, axis=2) / divisor
    read = op.Concat(inside, op.And(inside, positions > low), axis=2)
    return op.Where(read, integer(op.Concat(low, low + 1.0, axis=2)), -1), weights


@script(default_opset=op)
def pool(
    X,
    rois,
    corners,
    offset,
    parts,
    pooled,
    groups,
    sensitive,
    spatial_scale: float,
    sampling_ratio: int,
    offset_scale: float,
):
    """`corners` are `[R, 4]`, before scaling; `parts` is the last three sizes that `offset` must have."""
    box_count = op.Shape(rois, end=1)
    box_count = box_count + checked_zero(rois, op.Concat(box_count, [5], axis=0))
    box_count = box_count + checked_zero(offset, op.Concat(box_count, parts, axis=0))
    batch, height, width = op.Shape(X, end=1), op.Shape(X, start=2, end=3), op.Shape(X, start=3)
    channels = op.Shape(X, start=1, end=2) / product(groups)
    classes = op.Gather(parts, [0]) / 2
    bins = coordinates(pooled)

    # An invalid box becomes a valid one with its samples outside the map. One more such box follows the
    # last, so that the loop always runs.
    corners = op.Pad(corners * widen(op.Constant(value_float=spatial_scale)) - 0.5, [0, 0, 1, 0])
    images = op.Pad(widen(op.Gather(rois, [0], axis=1)), [0, 0, 1, 0], widen(-1.0))
    start = op.Gather(corners, [1, 0], axis=1)
    size = op.Gather(corners, [3, 2], axis=1) - start
    size = op.Where(sensitive > 0.0, op.Max(size, widen(1.0) / 10.0), size)
    step = size / widen(pooled)
    ratio = widen(op.Constant(value_int=sampling_ratio))
    counts = op.Where(ratio > 0.0, ratio, op.Ceil(step))
    conditions = op.Concat(
        op.Abs(corners) <= 4194304.0, counts > 0.0, images >= 0.0, images < widen(batch), axis=1
    )
    valid = op.ReduceMin(integer(conditions), [1]) > 0
    start, step, counts = (
        op.Where(valid, start, -9.0),
        op.Where(valid, step, 1.0),
        op.Where(valid, counts, 1.0),
    )
    reach = op.Where(valid, widen(op.Constant(value_float=offset_scale)) * size, 0.0)

    # [R + 1, 2, classes, bins, 1]
    moves = op.Reshape(widen(offset), [-1])
    missing = (box_count + 1) * product(parts) - op.Shape(moves)
    moves = op.Concat(moves, op.Expand(widen(0.0), missing), axis=0)
    part_shape = op.Slice(parts, [1], [3])
    moves = op.Reshape(moves, op.Concat([-1], classes, [2], product(part_shape), axis=0))
    part = bins * column(part_shape) / column(pooled)
    moves = op.Gather(moves, op.Gather(part, 0) * op.Gather(parts, 2) + op.Gather(part, 1), axis=3)
    moves = op.Gather(op.Transpose(moves, perm=[0, 2, 1, 3]), [1, 0], axis=1)
    origins = op.Unsqueeze(start, [2, 3]) + column(widen(bins)) * op.Unsqueeze(step, [2, 3])
    origins = op.Unsqueeze(origins + op.Unsqueeze(reach, [2, 3]) * moves, [4])

    # A row holds one class's channels, for one image, score map and pixel. The last row is zero.
    class_rows = product(groups) * height * width
    rows = op.Reshape(
        widen(X), op.Concat(batch * classes, channels / classes, class_rows, axis=0), allowzero=1
    )
    rows = op.Pad(op.Flatten(op.Transpose(rows, perm=[0, 2, 1]), axis=2), [0, 0, 1, 0])
    group = bins * column(groups) / column(pooled)
    first_rows = (op.Gather(group, 0) * op.Gather(groups, 1) + op.Gather(group, 1)) * height * width
    first_rows = op.Unsqueeze(column(op.Range(0, op.Squeeze(classes), 1) * class_rows) + first_rows, [2, 3])
    image_rows = integer(op.Where(valid, images, 0.0)) * classes * class_rows

    @graph()
    def pool_box(r: INT64, keep_going: BOOL):
        origin, box_step, box_counts = op.Gather(origins, r), op.Gather(step, r), op.Gather(counts, r)
        y, down = taps(
            op.Gather(origin, 0), op.Gather(box_step, 0), op.Gather(box_counts, 0), height, sensitive
        )
        x, across = taps(
            op.Gather(origin, 1), op.Gather(box_step, 1), op.Gather(box_counts, 1), width, sensitive
        )
        y, x = op.Unsqueeze(y, [3]), op.Unsqueeze(x, [2])
        index = op.Where(op.And(y >= 0, x >= 0), first_rows + op.Gather(image_rows, r) + y * width + x, -1)
        weights = op.Reshape(op.Unsqueeze(down, [3]) * op.Unsqueeze(across, [2]), [0, 0, 1, -1])
        means = op.MatMul(weights, op.Gather(rows, op.Reshape(index, [0, 0, -1])))
        return op.Identity(keep_going), op.Transpose(op.Reshape(means, [0, 0, -1]), perm=[0, 2, 1])

    boxes = op.Loop(op.Squeeze(box_count + 1), None, body=pool_box)
    boxes = op.Reshape(boxes, op.Concat([-1], channels, pooled, axis=0))
    return op.CastLike(op.Slice(boxes, [0], [-1], [0]), X)


@script(default_opset=op)
def DeformRoIPool(
    X,
    rois,
    offset,
    pooled_shape: Sequence[int],
    spatial_scale: float,
    sampling_ratio: int,
    offset_scale: float,
):
    """RoiAlign with an offset for each bin."""
    pooled = op.Constant(value_ints=pooled_shape)
    corners = widen(op.Slice(rois, [1], [5], [1]))
    parts = op.Concat([2], pooled, axis=0)
    groups = op.Constant(value_ints=[1, 1])
    return pool(
        X,
        rois,
        corners,
        offset,
        parts,
        pooled,
        groups,
        widen(0.0),
        spatial_scale,
        sampling_ratio,
        offset_scale,
    )


@script(default_opset=op)
def DeformPSRoIPool(
    X,
    rois,
    offset,
    pooled_shape: Sequence[int],
    spatial_scale: float,
    sampling_ratio: int,
    offset_scale: float,
    group_shape: Sequence[int],
):
    """Position-sensitive RoI pooling, with an offset for each class and part."""
    pooled = op.Constant(value_ints=pooled_shape)
    boxes = widen(op.Slice(rois, [1], [5], [1]))
    whole = op.Floor(op.Abs(boxes))  # Round takes halves to the even side.
    corners = op.Sign(boxes) * (whole + op.Floor(2.0 * (op.Abs(boxes) - whole))) + widen([0, 0, 1, 1])
    parts = op.Slice(op.Concat(op.Shape(offset, start=1), [2, 1, 1], axis=0), [0], [3])
    groups = op.Constant(value_ints=group_shape)
    return pool(
        X,
        rois,
        corners,
        offset,
        parts,
        pooled,
        groups,
        widen(1.0),
        spatial_scale,
        sampling_ratio,
        offset_scale,
    )
