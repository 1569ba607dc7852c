"""DeformAttention as exporters write it: a GridSample for each level, a Mul and a sum."""

import itertools
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxshift.graph.build import Operand
from onnxshift.graph.read import static_dim
from onnxshift.graph.window import ENDLESS
from onnxshift.rewrite.lowering.deform_conv import without_wild_points
from onnxshift.rewrite.lowering.emitter import Emitter
from onnxshift.spec.op import MAX_SIZE, Ints


def deform_attention(out: Emitter) -> ir.Value | None:
    """It keeps its body where the levels cannot be counted, and in float64, which GridSample seldom has."""
    spec, dtype, op = out.spec, out.dtype, out.op
    value, level_shapes, locations, weights, level_starts, reference, scale = out.inputs
    levels, points = static_dim(level_shapes, 0), static_dim(locations, 3) or static_dim(weights, 3)
    if spec.points != (0,):
        levels, points = len(spec.points), sum(spec.points)
    if not (levels and points and dtype in (ir.DataType.FLOAT, ir.DataType.FLOAT16)):
        return None
    out.opset, out.dtype = 16, ir.DataType.FLOAT  # Positions need float32.
    counts = spec.counts(levels, points)

    def widened(x: ir.Value) -> ir.Value:
        return x if dtype == out.dtype else op("Cast", x, to=out.dtype)

    def reshaped(x: ir.Value, *sizes: Any) -> ir.Value:
        return op("Reshape", x, op("Concat", *sizes, axis=0), allowzero=1)

    batch, heads, width = (out.dims(value, [static_dim(value, axis)], axis) for axis in (0, 2, 3))
    images, queries = op("Mul", batch, heads), out.dims(locations, [static_dim(locations, 1)], 1)
    grid = widened(locations)
    for operand, combine in ((scale, "Mul"), (reference, "Add")):
        if operand is not None:
            grid = op(combine, grid, _for_each_point(out, widened(operand), static_dim(operand, 3), counts))
    if spec.coordinates == "unit":
        grid = op("Sub", op("Mul", grid, np.array(2.0)), np.array(1.0))
    grid = reshaped(op("Transpose", grid, perm=[0, 2, 1, 3, 4]), images, queries, [points, 2])
    planes = op("Transpose", widened(value), perm=[0, 2, 3, 1])

    # A negative size or start would count from the end. One that is too large is refused.
    level_shapes = op("Where", op("Less", level_shapes, [1]), [2 * MAX_SIZE], level_shapes)
    level_starts = level_starts and op("Where", op("Less", level_starts, [0]), [2 * MAX_SIZE], level_starts)
    samples = []
    end: Any = [0]
    for level, last in enumerate(itertools.accumulate(counts)):
        # A level that `value` does not hold, or pixels left over, make the Reshape fail.
        sizes = op("Gather", level_shapes, np.array(level))
        start = end if level_starts is None else op("Gather", level_starts, [level])
        is_rest = level_starts is None and level == levels - 1
        end = [ENDLESS] if is_rest else op("Add", start, op("ReduceProd", sizes))
        image = reshaped(op("Slice", planes, start, end, [3]), images, width, sizes)
        own = op("Slice", grid, [last - counts[level]], [last], [2])
        if spec.align_corners:  # With GridSample's own, no point would lie outside a level of one pixel.
            sides = op("Cast", op("Gather", sizes, [1, 0]), to=out.dtype)
            own = op("Mul", own, op("Div", op("Sub", sides, np.array(1.0)), sides))
        samples.append(op("GridSample", image, without_wild_points(out, own)))

    shares = op("Softmax", widened(weights), axis=3) if spec.softmax else widened(weights)
    shares = reshaped(op("Transpose", shares, perm=[0, 2, 1, 3]), images, [1], queries, [points])
    y = op("ReduceSum", op("Mul", op("Concat", *samples, axis=3), shares), [3], keepdims=0)
    y = op("Transpose", reshaped(y, batch, op("Mul", heads, width), queries), perm=[0, 2, 1])
    return y if dtype == out.dtype else op("Cast", y, to=dtype)


def _for_each_point(out: Emitter, operand: ir.Value, entries: int | None, counts: Ints) -> ir.Value:
    """`reference` or `scale`, such that its fourth axis broadcasts against the points."""
    if entries in (1, sum(counts)):
        return operand
    index: Operand = np.repeat(np.arange(len(counts)), counts)
    if entries is None:
        size = out.dims(operand, [None], 3)
        is_of_levels = out.op("Equal", size, [len(counts)])
        index = out.op("Where", is_of_levels, index, out.op("Mod", range(sum(counts)), size))
    return out.op("Gather", operand, index, axis=3)
