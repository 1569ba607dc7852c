"""DeformAttention. A row is one head of one query. A loop takes the rows in blocks that stay in cache."""

from collections.abc import Sequence

from onnx import TensorProto
from onnxscript import BOOL, INT64, graph, script
from onnxscript import opset19 as op

from onnxshift.opset.bodies.common import checked_zero, column, is_named, is_present, widen


@script(default_opset=op)
def count_of(conditions):
    return op.ReduceSum(op.Reshape(op.Cast(conditions, to=TensorProto.INT64), [-1]))


@script(default_opset=op)
def starts_of(level_shapes, level_starts, pixels):
    """Each level's first pixel. The run fails if the levels disagree with the pixels."""
    areas = op.ReduceProd(level_shapes, [1], keepdims=0)
    count = op.Shape(areas) + checked_zero(level_starts, op.Shape(areas))
    starts = op.Slice(op.Concat(level_starts, op.CumSum(areas, 0, exclusive=1), axis=0), [0], count)
    faults = (
        count_of(op.Or(level_shapes < 1, level_shapes > 1048576))
        + count_of(op.Or(starts < 0, starts > pixels - areas))
        + count_of(op.And(op.Not(is_present(level_starts)), op.ReduceSum(areas) < pixels))
    )
    return starts + op.Gather([0], faults)


@script(default_opset=op)
def for_each_point(operand, default, levels, level_count):
    """`reference` or `scale`, or else the default, with an entry for each point on its fourth axis."""
    sizes = op.Slice(op.Concat([1, 1, 1, 1], op.Shape(operand), axis=0), [-5], [-1])
    missing = 2 * count_of(op.Not(is_present(operand)))
    filled = op.Concat(op.Reshape(widen(operand), [-1]), op.Expand(widen(default), missing), axis=0)
    entries, points = op.Gather(sizes, [3]), op.Shape(levels)
    index = op.Where(
        op.Equal(entries, points), op.Range(0, op.Squeeze(points), 1), op.Min(levels, entries - 1)
    )
    index = index + op.Gather(
        [0], op.Min(entries - 1, op.Abs(entries - level_count), op.Abs(entries - points))
    )
    return op.Gather(op.Reshape(filled, op.Concat(sizes, [2], axis=0), allowzero=1), index, axis=3)


@script(default_opset=op)
def in_blocks(rows, count, size):
    """`[rows, n]` as `[count, size, n]`, with zeros at the end."""
    padded = op.Pad(rows, op.Concat([0, 0], count * size - op.Shape(rows, end=1), [0], axis=0))
    return op.Reshape(padded, op.Concat(count, size, [-1], axis=0))


@script(default_opset=op)
def by_row(corners):
    """From `[2, 2, points, rows]` to `[rows, corners]`."""
    return op.Transpose(op.Flatten(corners, axis=3), perm=[1, 0])


@script(default_opset=op)
def DeformAttention(
    value,
    level_shapes,
    locations,
    weights,
    level_starts,
    reference,
    scale,
    points: Sequence[int],
    coordinates: str,
    align_corners: int,
    softmax: int,
):
    """Multi-scale deformable attention: for each query and head, a weighted sum of bilinear samples."""
    batch, pixels = op.Shape(value, end=1), op.Shape(value, start=1, end=2)
    heads, width = op.Shape(value, start=2, end=3), op.Shape(value, start=3)
    queries, level_count = op.Shape(locations, start=1, end=2), op.Shape(level_shapes, end=1)
    given = op.Constant(value_ints=points)
    counts = op.Where(given > 0, given, op.Shape(locations, start=3, end=4) / level_count)
    ends = op.CumSum(op.Expand(counts, level_count), 0)
    total = op.Gather(ends, [-1])
    shape = op.Concat(batch, queries, heads, total, axis=0)
    total = total + checked_zero(weights, shape) + checked_zero(locations, op.Concat(shape, [2], axis=0))
    passed = column(op.Range(0, op.Squeeze(total), 1)) >= ends
    levels = op.ReduceSum(op.Cast(passed, to=TensorProto.INT64), [1], keepdims=0)

    sizes = op.Gather(op.Gather(level_shapes, [1, 0], axis=1), levels)
    aligned = widen(op.Constant(value_int=align_corners))
    centred = widen(is_named(op.Constant(value_string=coordinates), "grid"))
    gain = (widen(sizes) - aligned) * (1.0 - 0.5 * centred)
    moved = widen(locations) * for_each_point(scale, 1.0, levels, level_count)
    moved = moved + for_each_point(reference, 0.0, levels, level_count)
    positions = moved * gain + (gain * centred - 0.5 * (1.0 - aligned))
    shares = op.Flatten(widen(weights), axis=3)
    # Not an If: inside a subgraph, ONNX Runtime may lose its output while folding it.
    shares = op.Where(op.Constant(value_int=softmax) > 0, op.Softmax(shares, axis=1), shares)

    # There is always a block, even for no rows. The last entry of `table` is zero.
    row_count = batch * queries * heads
    block_count = row_count / op.Max(65536 / (total * width), 1) + 1
    block_size = row_count / block_count + 1
    table = op.Pad(op.Flatten(widen(value), axis=3), [0, 0, 1, 0])
    row = op.Range(0, op.Squeeze(row_count), 1)
    origins = row / op.Max(queries * heads, 1) * (pixels * heads) + op.Mod(row, heads)
    origins = op.Squeeze(in_blocks(column(origins), block_count, block_size), [2])
    positions = in_blocks(op.Flatten(positions, axis=3), block_count, block_size)
    shares = in_blocks(shares, block_count, block_size)
    limits = widen(op.Unsqueeze(op.Transpose(sizes, perm=[1, 0]), [2]))
    first = column(op.Gather(starts_of(level_shapes, level_starts, pixels), levels)) * heads
    row_step = op.Gather(sizes, [0], axis=1) * heads
    last_entry = batch * pixels * heads
    far = 2.0 * widen(batch * pixels + 1)  # A corner in this row or column lies past the whole table.

    @graph()
    def attend(block: INT64, keep_going: BOOL):
        # [x or y, points, rows]. A position that is outside on one axis has no corner inside.
        pairs = op.Transpose(op.Gather(positions, block), perm=[1, 0])
        at = op.Transpose(op.Reshape(pairs, op.Concat(total, [2, -1], axis=0)), perm=[1, 0, 2])
        at = op.Where(op.And(at > -1.0, at < limits), at, -2.0)
        low = op.Floor(at)
        high = low + 1.0
        # [low or high, x or y, points, rows]
        whole = op.Concat(op.Unsqueeze(low, [0]), op.Unsqueeze(high, [0]), axis=0)
        near = op.Concat(op.Unsqueeze(high - at, [0]), op.Unsqueeze(at - low, [0]), axis=0)
        index = op.Cast(op.Where(op.And(whole >= 0.0, whole < limits), whole, far), to=TensorProto.INT64)
        down = op.Gather(index, [1], axis=1) * row_step + (first + op.Gather(origins, block))
        entries = op.Min(down + op.Gather(index, 0, axis=1) * heads, last_entry)
        share = op.Transpose(op.Gather(shares, block), perm=[1, 0])
        factors = op.Gather(near, [1], axis=1) * share * op.Gather(near, 0, axis=1)
        sums = op.MatMul(op.Unsqueeze(by_row(factors), [1]), op.Gather(table, by_row(entries)))
        return op.Identity(keep_going), sums

    y = op.Reshape(op.Loop(op.Squeeze(block_count), None, body=attend), op.Concat([-1], width, axis=0))
    y = op.Reshape(
        op.Slice(y, [0], row_count, [0]), op.Concat(batch, queries, heads * width, axis=0), allowzero=1
    )
    return op.CastLike(y, value)
