"""Blurs on 8-bit data, in the QDQ form and in the QOperator form."""

import functools
import math

import numpy as np

from tests.graphs.builder import Builder
from tests.graphs.patterns.blur import draw_kernel, max_pool, padded
from tests.graphs.patterns.layers import activation, require, window_padding


def qdq_blur(g: Builder, x: str) -> str:
    rounding, kernel = _rounding(g), draw_kernel(g)
    x = _rounded(g, _shielded(g, x), rounding)
    if g.chance(0.35):
        x = _rounded(g, max_pool(g, x), rounding := _mostly(g, rounding))
    is_padded = g.chance(0.7)
    if is_padded:
        x = padded(g, x, kernel)
        x = _rounded(g, x, rounding := _mostly(g, rounding)) if g.chance(0.85) else x
    weights, scale, zero_point = _filters(g, g.channels(x), kernel, rounding)
    w = g.op("DequantizeLinear", weights, scale, zero_point, **_axis(scale))
    counts = _bias(g, len(weights))
    bias = None if counts is None else g.op("DequantizeLinear", counts, scale * rounding[0], **_axis(scale))
    y = g.op("Conv", x, w, bias, **_geometry(g, weights, is_padded))
    y = activation(g, y) if g.chance(0.15) else y
    return _shielded(g, _rounded(g, y, _rounding(g, rounding)) if g.chance(0.92) else y)


def operator_blur(g: Builder, x: str) -> str:
    rounding, kernel = _rounding(g), draw_kernel(g)
    x = g.op("QuantizeLinear", _shielded(g, x), *rounding)
    x = max_pool(g, x) if g.chance(0.35) else x
    is_padded = g.chance(0.7)
    if is_padded:
        pads = [0, 0, *((size - 1) // 2 for size in kernel), 0, 0, *(size // 2 for size in kernel)]
        mode = g.pick("reflect", "reflect", "edge", "constant", "constant")
        fill = g.pick(rounding[1], rounding[1], None) if mode == "constant" else None
        x = g.op("Pad", x, pads, fill, mode=mode)
    weights, result = _filters(g, g.channels(x), kernel, rounding), _rounding(g, rounding)
    bias, geometry = _bias(g, g.channels(x)), _geometry(g, weights[0], is_padded)
    y = g.op("QLinearConv", x, *rounding, *weights, *result, bias, **geometry)
    return _shielded(g, g.op("DequantizeLinear", y, *result))


def _shielded(g: Builder, x: str) -> str:
    """The runtime's optimizer would round the neighbouring layers' weights, or merge two roundings."""
    require(g.dtype == np.float32 and g.opset >= 13)
    return g.op("Neg", x)


def _rounding(g: Builder, like: tuple | None = None) -> tuple:
    # From opset 21 on, the runtime's optimizer breaks a graph where it carries an int8 rounding past a Slice.
    signed = np.int8 if g.opset < 21 else np.uint8
    dtype = like[1].dtype if like else np.dtype(g.pick(np.uint8, np.uint8, signed))
    zero_point = np.iinfo(dtype).min + g.pick(0, 128, g.random.randrange(256))
    return np.array(g.random.uniform(0.01, 0.04), np.float32), np.array(zero_point, dtype)


def _mostly(g: Builder, rounding: tuple) -> tuple:
    return rounding if g.chance(0.85) else _rounding(g, rounding)


def _rounded(g: Builder, x: str, rounding: tuple) -> str:
    return g.op("DequantizeLinear", g.op("QuantizeLinear", x, *rounding), *rounding)


def _filters(g: Builder, channels: int, kernel: list[int], rounding: tuple) -> tuple:
    """They have 7 bits, since the runtime's own sums of 8-bit ones saturate on some processors."""
    taps = functools.reduce(np.multiply.outer, [[math.comb(n - 1, i) for i in range(n)] for n in kernel])
    integers = np.tile(np.rint(np.multiply(taps, 63 / np.max(taps))), [channels, 1] + [1] * g.rank)
    scale = np.array(1 / integers[0].sum())
    if g.chance(0.6) and channels > 1:
        scale = scale * (g.arrays.uniform(0.5, 2, channels) if g.chance(0.4) else np.ones(channels))
    if g.chance(0.2):
        integers[g.random.randrange(channels)] *= -1
    is_unsigned = rounding[1].dtype == np.uint8 and g.chance(0.25)
    dtype, zero_point = (np.uint8, g.pick(63, 128)) if is_unsigned else (np.int8, 0)
    return (
        (integers + zero_point).astype(dtype),
        scale.astype(np.float32),
        np.full(scale.shape, zero_point, dtype),
    )


def _axis(scale: np.ndarray) -> dict:
    return {"axis": 0} if scale.ndim else {}


def _bias(g: Builder, channels: int) -> np.ndarray | None:
    return g.arrays.integers(-5000, 5000, channels, np.int32) if g.chance(0.3) else None


def _geometry(g: Builder, weights: np.ndarray, is_padded: bool) -> dict:
    kernel = weights.shape[2:]
    padding = window_padding(g, kernel) if not is_padded or g.chance(0.1) else {}
    return {"group": len(weights), "strides": g.per_axis(2, 2, 2, 1, 3), **padding}
