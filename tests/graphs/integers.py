"""The ops that round to 8 bits, with bounds. An integer is one off where rounding may decide."""

import numpy as np

from tests.graphs import bounds, windows
from tests.graphs.bounds import Bounded, exact

_FLOAT = np.dtype(np.float32)


def _along(parameter: Bounded, like: Bounded, axis: int) -> Bounded:
    shape = [-1] + [1] * (like.value.ndim - 1 - axis) if parameter.value.size > 1 else []
    return parameter.moved(lambda part: part.reshape(shape))


def quantize(x: Bounded, scale: Bounded, zero_point: Bounded | None = None, *, axis=1) -> Bounded:
    zero_point = zero_point or exact(np.uint8(0))
    steps = bounds.divide(x.finite(), _along(scale, x, axis)).finite()
    slack = np.nan_to_num(steps.error + 4 * bounds.ROUNDING * (np.abs(steps.value) + 256), nan=np.inf)
    limits = np.iinfo(zero_point.dtype)
    value, low, high = (
        np.clip(np.rint(steps.value + side) + _along(zero_point, x, axis).value, limits.min, limits.max)
        for side in (0, -slack, slack)
    )
    return Bounded(value, np.maximum(high - value, value - low), zero_point.dtype)


def dequantize(x: Bounded, scale: Bounded, zero_point: Bounded | None = None, *, axis=1) -> Bounded:
    shift = _along(zero_point, x, axis).value if zero_point else 0
    return bounds.multiply(
        Bounded(x.value.astype(np.float64) - shift, x.error, _FLOAT), _along(scale, x, axis)
    )


def conv(x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, bias=None, **attributes) -> Bounded:
    bias = bias and dequantize(bias, bounds.multiply(x_scale, w_scale), axis=0)
    real = dequantize(x, x_scale, x_zero), dequantize(w, w_scale, w_zero, axis=0), bias
    return quantize(windows.conv(*real, **attributes), y_scale, y_zero)


RULES = {"DequantizeLinear": dequantize, "QLinearConv": conv, "QuantizeLinear": quantize}
