"""The ops on 8-bit data. Every float step is in float32, so that the kernels give these very integers."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from onnxshift.reference._blur_pool import dense_max
from onnxshift.reference._common import activate, blocks, evaluate
from onnxshift.spec import quantized
from onnxshift.spec.blur_pool import border_index
from onnxshift.spec.quantized import GAIN, MAX_GAIN, PIXEL

_F = np.float32


def quantized_deform_conv(
    x: np.ndarray,
    w: np.ndarray,
    w_scale: np.ndarray,
    offset: np.ndarray,
    b: np.ndarray | None = None,
    mask: np.ndarray | None = None,
    **attributes: Any,
) -> np.ndarray:
    """`deform_conv` on 8-bit data, whose samples are rounded to 8 bits too."""
    return evaluate(quantized.QuantizedDeformConv, _deform, (x, w, w_scale, offset, b, mask), attributes)


def quantized_conv_to_float(
    x: np.ndarray, w: np.ndarray, w_scale: np.ndarray, b: np.ndarray | None = None, **attributes: Any
) -> np.ndarray:
    """A convolution of 8-bit data, whose result is float32."""
    return evaluate(quantized.QuantizedConvToFloat, _conv, (x, w, w_scale, b), attributes)


def quantized_blur_pool(
    x: np.ndarray,
    w: np.ndarray,
    w_scale: np.ndarray,
    b: np.ndarray | None = None,
    w_zero_point: np.ndarray | None = None,
    **attributes: Any,
) -> np.ndarray:
    """An integer filter over each channel of 8-bit data, with the borders of `blur_pool`."""
    return evaluate(quantized.QuantizedBlurPool, _blur, (x, w, w_scale, b, w_zero_point), attributes)


def quantized_max_blur_pool(
    x: np.ndarray,
    w: np.ndarray,
    w_scale: np.ndarray,
    b: np.ndarray | None = None,
    w_zero_point: np.ndarray | None = None,
    **attributes: Any,
) -> np.ndarray:
    """A max at stride 1, then `quantized_blur_pool`."""
    return evaluate(quantized.QuantizedMaxBlurPool, _blur, (x, w, w_scale, b, w_zero_point), attributes)


def sigmoid(logits: np.ndarray) -> np.ndarray:
    """Within 1e-5 of the sigmoid, in steps that round alike everywhere, as no exponential does."""
    x = np.clip(logits, _F(-16), _F(16))
    ratio = ((x - _F(24)) * (x - _F(24)) + _F(192)) / ((x + _F(24)) * (x + _F(24)) + _F(192))
    for _ in range(3):
        ratio = ratio * ratio
    return _F(1) / (_F(1) + ratio)


def _deform(op: quantized.QuantizedDeformConv, y: np.ndarray, *inputs: Any) -> None:
    x, w, w_scale, offset, bias, mask = inputs
    taps = op.float_op.kernel_taps(w.shape[2:])
    count = op.offset_group * len(taps)
    if op.mask_in_offset:
        offset, mask = offset[..., : 2 * count], sigmoid(offset[..., 2 * count :])
    gains = (np.ones_like(offset[..., :count]) if mask is None else mask) * (
        _F(op.x_scale) / _F(op.sample_scale) * _F(GAIN)
    )
    gains = np.rint(np.clip(np.where(np.isnan(gains), 0, gains), -MAX_GAIN, MAX_GAIN)).astype(np.int32)
    centre = np.array(op.dilations) * (np.array(w.shape[2:]) - 1) // 2
    leads = (taps * op.dilations - centre).astype(_F)
    sizes, limits = np.array(x.shape[1:3]), np.iinfo(x.dtype)
    fields = np.arange(op.offset_group)[:, None]
    for n in range(len(x)):
        bordered = np.pad(x[n].astype(np.int32) - op.x_zero_point, [(1, 2), (1, 2), (0, 0)])
        image = bordered.reshape(*bordered.shape[:2], op.offset_group, -1)

        def samples(outputs: np.ndarray, n: int = n, image: np.ndarray = image) -> np.ndarray:
            moves = offset[n][*outputs.T].reshape(len(outputs), op.offset_group, -1, 2)
            moves = moves[..., ::-1] if op.offset_order == "xy" else moves
            moves = np.fmax((moves + leads) * (_F(op.offset_scale) * _F(PIXEL)), _F(-(2**30)))
            origins = (outputs * op.strides + centre - op.pads[:2])[:, None, None]
            points = np.clip(origins * PIXEL + np.rint(moves), -PIXEL, sizes * PIXEL).astype(np.int32)
            (row, column), (down, right) = (np.moveaxis(a, -1, 0) for a in np.divmod(points + PIXEL, PIXEL))
            both = (down * right + PIXEL // 2) // PIXEL
            weights = (PIXEL - down - right + both, right - both, down - both, both)
            blend = sum(
                weight[..., None] * image[row + i, column + j, fields]
                for weight, (i, j) in zip(weights, itertools.product((0, 1), repeat=2), strict=True)
            )
            gain = gains[n][*outputs.T].reshape(*row.shape, 1)
            steps = (blend * gain + PIXEL * GAIN // 2) // (PIXEL * GAIN)
            steps = np.clip(steps, limits.min - op.sample_zero_point, limits.max - op.sample_zero_point)
            return steps.swapaxes(1, 2)

        y[n] = _round(op, _sums(op, w, taps, y[n].shape, samples), op.sample_scale, w_scale, bias, y.dtype)


def _conv(op: quantized.QuantizedConvToFloat, y: np.ndarray, *inputs: Any) -> None:
    x, w, w_scale, bias = inputs
    taps = op.float_op.kernel_taps(w.shape[2:])
    for n in range(len(x)):
        image = np.pad(x[n].astype(np.int32) - op.x_zero_point, [(0, 1), (0, 1), (0, 0)])

        def windows(outputs: np.ndarray, image: np.ndarray = image) -> np.ndarray:
            points = (outputs * op.strides - op.pads[:2])[:, None] + taps * op.dilations
            return image[*(border_index(points[..., a], x.shape[1 + a], "zero") for a in range(2))]

        sums = _sums(op, w, taps, y[n].shape, windows)
        y[n] = activate(op, _rescale(sums, op.x_scale, w_scale, bias, 1.0))


def _sums(
    op: Any, w: np.ndarray, taps: np.ndarray, shape: tuple[int, ...], read: Callable[..., np.ndarray]
) -> np.ndarray:
    """`read` gives `[pixels, K, C]` for `[pixels, 2]` outputs. float64 holds these sums exactly."""
    ordered = w[(..., *taps.T)].astype(np.float64)
    matrices = ordered.reshape(op.group, -1, *ordered.shape[1:]).transpose(0, 3, 2, 1)
    matrices = matrices.reshape(op.group, -1, len(w) // op.group)
    outputs = np.indices(shape[:2]).reshape(2, -1).T
    sums = np.empty((len(outputs), len(w)))
    for block in blocks(len(outputs), op.group * math.prod(w.shape[1:]), least=32):
        columns = read(outputs[block]).reshape(-1, len(taps), op.group, w.shape[1]).transpose(2, 0, 1, 3)
        rows = columns.reshape(op.group, -1, matrices.shape[1]).astype(np.float64)
        sums[block] = (rows @ matrices).swapaxes(0, 1).reshape(-1, len(w))
    return sums.reshape(shape)


def _blur(op: quantized.QuantizedBlurPool, y: np.ndarray, *inputs: Any) -> None:
    x, w, w_scale, bias, w_zero_point = inputs
    filters = w[:, 0].astype(np.int32).transpose(1, 2, 0) - (0 if w_zero_point is None else w_zero_point)
    geometry = op.float_op
    for n in range(len(x)):
        image = x[n].astype(np.int32) - op.x_zero_point
        if isinstance(op, quantized.QuantizedMaxBlurPool):
            image = np.moveaxis(dense_max(geometry, np.moveaxis(image, -1, 0).astype(_F)), 0, -1)
        sizes = image.shape[:2]
        image, pads = np.pad(image.astype(np.int32), [(0, 1), (0, 1), (0, 0)]), geometry.pads_for(sizes)
        starts = [np.arange(y.shape[1 + a]) * op.strides[a] - pads[a] for a in range(2)]
        sums = np.zeros(y[n].shape, np.int32)
        for tap in np.ndindex(*op.kernel_shape):
            rows, columns = (border_index(starts[a] + tap[a], sizes[a], op.border) for a in range(2))
            sums += image[rows[:, None], columns] * filters[tap]
        y[n] = _round(op, sums, op.x_scale, w_scale, bias, y.dtype)


def _rescale(sums: np.ndarray, scale: float, w_scale: np.ndarray, bias: Any, y_scale: float) -> np.ndarray:
    steps = sums.astype(_F) * (_F(scale) * w_scale / _F(y_scale))
    return steps if bias is None else steps + bias / _F(y_scale)


def _round(op: Any, sums: np.ndarray, scale: float, w_scale: np.ndarray, bias: Any, dtype: Any) -> np.ndarray:
    steps = _rescale(sums, scale, w_scale, bias, op.y_scale)
    if op.activation == "leaky_relu":
        steps = activate(op, steps)
    if op.activation == "relu":
        steps = np.fmax(steps, 0)
    if op.activation == "clip":
        steps = np.minimum(np.fmax(steps, _F(op.alpha) / _F(op.y_scale)), _F(op.beta) / _F(op.y_scale))
    return np.minimum(np.fmax(np.rint(steps) + op.y_zero_point, np.iinfo(dtype).min), np.iinfo(dtype).max)
