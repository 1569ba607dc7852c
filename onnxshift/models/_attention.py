"""Multi-scale deformable attention, as one layer."""

import math
from collections.abc import Sequence
from typing import Any, Unpack

import numpy as np
import onnx
import onnx_ir as ir

from onnxshift.models._net import Feature, Net, Options


def deformable_attention(
    shape: Sequence[int] = (1, 256, 64, 64),
    levels: int = 4,
    heads: int = 8,
    points: int = 4,
    **options: Unpack[Options],
) -> onnx.ModelProto:
    """An encoder's layer: a pyramid of max pools, three projections, and DeformAttention.

    Each pixel of each level is a query, and samples `points` places near itself on every level. The output
    is `[N, queries, C]`, with C rounded down to a multiple of `heads`.
    """
    net = Net("deformable_attention", **options)
    maps = [net.input("input", shape)]
    for _ in range(levels - 1):
        maps.append(net.max_pool(maps[-1], 3, 2))
    batch, channels = shape[:2]
    pixels = sum(math.prod(each.shape[2:]) for each in maps)

    def reshaped(x: Feature, *sizes: int, shape: Any = None) -> Feature:
        return net.node("Reshape", x, np.array(sizes), shape=shape or sizes)

    def project(*sizes: int, gain: float = 1) -> Feature:
        y = net.node("MatMul", tokens, net.weights(heads * math.prod(sizes), channels, gain=gain).T)
        return reshaped(y, 0, 0, heads, *sizes, shape=(batch, pixels, heads, *sizes))

    tokens = net.node("Concat", *(reshaped(each, 0, 0, -1) for each in maps), axis=2)
    tokens = net.node("Transpose", tokens, perm=[0, 2, 1])
    sizes = [net.node("Shape", each, start=2) for each in maps]
    level_shapes = reshaped(net.node("Concat", *sizes, axis=0), levels, 2)
    centres = net.node("Concat", *(_centres(net, each) for each in sizes), axis=0)
    reference = reshaped(centres, 1, -1, 1, 1, 2, shape=(1, pixels, 1, 1, 2))
    sides = _real(net, net.node("Gather", level_shapes, np.array([1, 0]), axis=1))
    scale = reshaped(net.node("Reciprocal", sides), 1, 1, 1, levels, 2)
    value, offsets, logits = project(channels // heads), project(levels * points, 2), project(levels * points)
    y = net.ours("DeformAttention", value, level_shapes, offsets, logits, None, reference, scale, softmax=1)
    return net.finish(Feature(y.value, y.shape, channels_last=True))


def _real(net: Net, x: Feature) -> Feature:
    return net.node("Cast", x, to=ir.DataType.from_numpy(net.dtype))


def _centres(net: Net, sizes: Feature) -> Feature:
    """`[pixels, 2]`: the (x, y) of each pixel of a level, from 0 to 1."""
    ones = net.node("ConstantOfShape", sizes, value=ir.tensor(np.ones(1, np.int64)))
    columns = []
    for axis in (1, 0):
        count = _real(net, net.node("CumSum", ones, np.array(axis)))
        size = _real(net, net.node("Gather", sizes, np.array(axis)))
        centres = net.node("Div", net.node("Sub", count, np.array(0.5)), size)
        columns.append(net.node("Reshape", centres, np.array([-1, 1])))
    return net.node("Concat", *columns, axis=1)
