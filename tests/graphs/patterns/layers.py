"""The pieces that several families of patterns share."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tests.graphs.builder import Builder


def require(condition: object) -> None:
    if not condition:
        raise ValueError("the pattern does not fit")


def to_last(g: Builder, x: str) -> str:
    return g.op("Transpose", x, perm=[0, *range(2, g.rank + 2), 1])


def to_first(g: Builder, x: str) -> str:
    return g.op("Transpose", x, perm=[0, g.rank + 1, *range(1, g.rank + 1)])


def window_padding(g: Builder, kernel: Sequence[int]) -> dict[str, Any]:
    """The attributes with which a Conv or MaxPool pads."""
    pads = [(size - 1) // 2 for size in kernel] + [size // 2 for size in kernel]
    if g.chance(0.6):
        if g.chance(0.2):
            pads = [g.random.randrange(size) for size in [*kernel, *kernel]]
        return {"pads": pads, "auto_pad": g.pick(None, None, None, "NOTSET", "")}
    return {"auto_pad": g.pick("SAME_UPPER", "SAME_UPPER", "SAME_LOWER", "VALID", "", "", None)}


def conv(g: Builder, x: str, filters: int, kernel: Sequence[int], scale: float = 1, **attributes: Any) -> str:
    weights = g.weights(filters, g.channels(x), kernel, scale)
    bias = g.normal([filters], scale / 2) if g.chance(0.5) else None
    return g.op("Conv", x, weights, bias, kernel_shape=g.pick(None, kernel), **attributes)


def epilogue(g: Builder, x: str, axis: int = 1) -> str:
    """What a rewrite may fold into the layer before it. The channels are on `axis`."""
    for _ in range(g.pick(0, 0, 1, 1, 2, 3)):
        x = batch_norm(g, x) if axis == 1 and g.chance(0.45) else arithmetic(g, x, axis)
    if g.chance(0.5):
        x = activation(g, x)
    return g.pick(arithmetic, activation)(g, x) if axis == 1 and g.chance(0.1) else x


def batch_norm(g: Builder, x: str) -> str:
    gamma, beta, mean = g.normal([3, g.channels(x)])
    if g.chance(0.1):
        gamma[0] = 0
    variance = g.arrays.uniform(0.3, 2, len(gamma))
    return g.op("BatchNormalization", x, gamma, beta, mean, variance, epsilon=g.pick(None, 1e-3, 0.1))


def arithmetic(g: Builder, x: str, axis: int = 1) -> str:
    """With a constant a channel or, as a near miss, along another axis."""
    if g.chance(0.15):
        axis = g.random.randrange(g.rank + 2)
    shape = [g.shapes(x)[0][axis]] + [1] * (g.rank + 1 - axis)
    operands = [x, g.normal(g.pick(shape, shape, [1] * axis + shape, [], [1]))]
    op_type = g.pick("Add", "Add", "Mul", "Mul", "Sub", "Div")
    return g.op(op_type, *(operands[::-1] if g.chance(0.25) else operands))


def activation(g: Builder, x: str) -> str:
    if g.chance(0.5):
        return g.op("Relu", x)
    if g.chance(0.4):
        return g.op("LeakyRelu", x, alpha=g.pick(None, 0.2, 0.0, 1.5, -0.5))
    limits = g.pick(
        (0.0, 6.0), (0.0, 6.0), (-0.5, 0.75), (None, 0.5), (0.25, None), (None, None), (1.0, -1.0)
    )
    if g.opset >= 15 and g.chance(0.4):
        limits = [None if end is None else g.op("CastLike", np.float32(end), x) for end in limits]
    return g.op("Clip", x, *limits)
