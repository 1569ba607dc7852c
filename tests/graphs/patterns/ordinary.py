"""Ops that no rewrite is after. Several change their form or meaning when the opset rises."""

import numpy as np
from onnx import helper

from tests.graphs.builder import Builder
from tests.graphs.patterns.layers import conv, epilogue, require, window_padding


def pointwise(g: Builder, x: str) -> str:
    if g.chance(0.25):
        return g.op("Softmax", x, axis=g.pick(1, 2, -1))
    if g.chance(0.2):
        axes = [g.pick(0, 2, -1)]
        return g.op("Squeeze", g.op("Unsqueeze", x, axes=axes), axes=axes)
    return epilogue(g, g.op(g.pick("Abs", "Identity", "Neg", "Sigmoid", "Tanh"), x))


def join(g: Builder, x: str) -> str:
    """Reads a second tensor, which is often inside an earlier pattern."""
    others = [y for y in g.images() if y != x and g.shapes(y) == g.shapes(x)]
    other = g.pick(*others) if others else x
    require(others or g.chance(0.2))
    if g.chance(0.25) and g.channels(x) <= 16:
        return g.op("Concat", x, other, axis=1)
    return g.op(g.pick("Add", "Add", "Sub", "Mul", "Max" if g.opset >= 12 else "Add"), x, other)


def strided(g: Builder, x: str) -> str:
    kernel = g.per_axis(2, 3)
    attributes = {"strides": g.per_axis(1, 2), **window_padding(g, kernel)}
    if g.chance(0.3):
        return g.op("MaxPool", x, kernel_shape=kernel, **attributes)
    return epilogue(g, conv(g, x, g.pick(1, 3, 4, 8, 16), g.pick(kernel), **attributes))


def upsample(g: Builder, x: str) -> str:
    require(g.opset < 11 and np.prod(g.shapes(x)[0][2:]) < 200)
    scales = g.constant(np.array([1, 1, *g.per_axis(1, 2, 2, 3)], np.float32), may_be_fed=False)
    return g.op("Upsample" if g.opset == 9 else "Resize", x, scales, mode="nearest")


def gate(g: Builder, x: str) -> str:
    """Squeeze and excitation."""
    pooled = (
        g.op("GlobalAveragePool", x) if g.chance(0.5) else g.op("ReduceMean", x, axes=range(2, g.rank + 2))
    )
    return g.op("Mul", x, g.op("Sigmoid", conv(g, pooled, g.channels(x), [1] * g.rank)))


def by_shape(g: Builder, x: str) -> str:
    """A wrong recorded or inferred shape changes these results."""
    if g.chance(0.5):
        return g.op("Reshape", g.op("Neg", g.op("Reshape", x, [0, 0, -1])), g.op("Shape", x))
    size = g.op("Gather", g.op("Shape", g.pick(x, x, *g.images())), g.pick(0, 2, -1))
    return g.op(g.pick("Add", "Div"), x, g.op("Cast", size, to=helper.np_dtype_to_tensor_dtype(g.dtype)))
