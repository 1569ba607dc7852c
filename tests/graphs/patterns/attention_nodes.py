"""Deformable attention as one node: ours with no body, mmdeploy's, or TensorRT's."""

import numpy as np
from onnx import TensorProto

from tests.graphs.builder import Builder
from tests.graphs.patterns.layers import conv, require


def attention_node(g: Builder, x: str) -> str:
    """Each pixel of `x` is a query, the levels are strided copies of it, and the result is an image."""
    require(g.rank == 2)
    heads, width, each, levels = g.pick(1, 2, 3), g.pick(1, 4, 5), g.pick(1, 2, 3), g.pick(1, 2, 3)
    maps = [conv(g, x, heads * width, [1, 1], strides=[2**level] * 2) for level in range(levels)]

    def rows(image: str, *sizes: int) -> str:
        flat = g.op("Transpose", g.op("Reshape", image, np.array([0, 0, -1])), perm=[0, 2, 1])
        return g.op("Reshape", flat, np.array([0, 0, heads, *sizes]))

    def sides(image: str) -> str:
        return g.op("Gather", g.op("Shape", image), np.array([2, 3]))

    value = g.op("Concat", *(rows(image, width) for image in maps), axis=1)
    shapes = g.op("Reshape", g.op("Concat", *map(sides, maps), axis=0), np.array([levels, 2]))
    areas = [g.op("Gather", g.op("Shape", rows(image, width)), np.array([1])) for image in maps[:-1]]
    firsts = [g.constant(np.array([0]), may_be_fed=False)]
    for area in areas:
        firsts.append(g.op("Add", firsts[-1], area))
    starts = g.op("Concat", *firsts, axis=0)
    moves, logits = (conv(g, x, heads * levels * each * depth, [1, 1], 0.5) for depth in (2, 1))

    if g.chance(0.5):
        origin, scale = (
            g.arrays.uniform(0.2, 0.8, (1, 1, g.pick(1, heads), g.pick(1, levels, levels * each), 2))
            if g.chance(0.6)
            else None
            for _ in range(2)
        )
        inputs = (
            value,
            shapes,
            rows(moves, levels * each, 2),
            rows(logits, levels * each),
            g.pick(None, starts),
        )
        settings = {
            "softmax": g.pick(0, 1),
            "align_corners": g.pick(0, 1),
            "coordinates": g.pick("unit", "grid"),
        }
        y = g.op("DeformAttention", *inputs, origin, scale, domain="ai.onnxshift", **settings)
    else:
        if g.chance(0.5):
            shapes, starts = (g.op("Cast", sizes, to=TensorProto.INT32) for sizes in (shapes, starts))
        locations = rows(moves, levels, each, 2)
        for op_type in g.pick(["Add"], ["Div", "Add"], ["Mul", "Mul", "Add"], ["Add", "Mul"]):
            shape = g.pick([], [2], [levels, 1, 2], [heads, levels, each, 2], [each, 1])
            locations = g.op(op_type, locations, g.arrays.uniform(0.5, 1, shape))
        if g.chance(0.1):
            locations = g.op("Sub", g.op("Mul", locations, 2.0), 1.0)
        weights = g.op("Softmax", rows(logits, *g.pick([-1], [-1], [levels, each])), axis=g.pick(-1, 3, 2))
        inputs = (
            value,
            shapes,
            starts,
            locations,
            g.op("Reshape", weights, np.array([0, 0, heads, levels, each])),
        )
        if g.chance(0.5):
            y = g.op("MMCVMultiScaleDeformableAttention", *inputs, domain="mmdeploy", im2col_step=64)
        else:
            y = g.op("Reshape", g.op("MultiscaleDeformableAttnPlugin_TRT", *inputs), np.array([0, 0, -1]))
    return g.op("Reshape", g.op("Transpose", y, perm=[0, 2, 1]), g.op("Shape", maps[0]))
