"""The ops that sample between pixels, with bounds. `onnxshift.reference` gives their values."""

import math
from collections.abc import Callable

import numpy as np

from onnxshift import reference
from tests.graphs import bounds
from tests.graphs.bounds import ROUNDING, Bounded, exact
from tests.graphs.windows import with_bias

# GridSample scales a position to the image's size and back.
POSITION_ROUNDINGS = 8


def deform_conv(x: Bounded, w, offset, bias=None, mask=None, *, kernel_shape=None, **attributes) -> Bounded:
    batch, channels, *sizes = x.shape
    _, depth, *kernel = w.shape
    taps = math.prod(kernel)
    fields = attributes.setdefault("offset_group", offset.shape[1] // (taps * len(kernel)))  # Paddle's way.
    x, mask = x.finite(), mask and mask.finite()
    value = reference.deform_conv(x.value, w.value, offset.value, None, mask and mask.value, **attributes)

    weights, widest, lost = _sample_weights(offset, sizes, kernel, **attributes)
    is_lost = np.isinf(x.error)
    pixels = np.where(is_lost, 0, [np.abs(x.value), x.size])
    least, most = pixels.reshape(2, batch, fields, channels // fields, -1)
    lost = lost[:, :, None] | (is_lost.reshape(most.shape) @ widest > 0)
    # An error is at most what the sum of sizes grows by, when every factor is at its largest.
    least, most = least @ weights, np.where(lost, np.inf, most @ widest)
    if mask is not None:
        gains = mask.moved(lambda part: part.reshape(batch, fields, 1, -1))
        least, most = least * np.abs(gains.value), most * gains.size

    def apply(matrix: np.ndarray, columns: np.ndarray) -> np.ndarray:
        matrices = matrix.reshape(channels // depth, -1, depth * taps)
        return (matrices @ columns.reshape(batch, len(matrices), depth * taps, -1)).reshape(value.shape)

    size = apply(w.size, most)
    error = np.abs(size - apply(np.abs(w.value), least))
    return with_bias(value, error, size, bias, x.dtype, depth * taps + 4 * 2 ** len(kernel))


def _sample_weights(offset: Bounded, sizes, kernel, *, offset_group, strides=(), dilations=(), pads=(), **_):
    """Returns `[N, offset_group, pixels, samples]` weights, their upper bounds, and the unknown samples."""
    rank, (batch, _, *counts) = len(kernel), offset.shape
    offset = offset.moved(lambda part: part.reshape(batch, offset_group, math.prod(kernel), rank, -1))
    taps, outputs = np.indices(kernel).reshape(rank, -1, 1), np.indices(counts).reshape(rank, 1, -1)
    weights = widest = np.ones((batch, offset_group, 1, 1))
    lost = False
    for axis, size in enumerate(sizes):
        base = outputs[axis] * (strides or [1] * rank)[axis] + taps[axis] * (dilations or [1] * rank)[axis]
        base = base - (pads or [0] * rank)[axis]
        move, error = offset.value[:, :, :, axis], offset.error[:, :, :, axis]
        slack = error + POSITION_ROUNDINGS * ROUNDING * (np.abs(base) + np.abs(move) + size)
        position, slack = (
            np.where(np.isnan(move), outside, part).reshape(batch, offset_group, 1, -1)
            for part, outside in ((base + move, -2), (slack, 0))
        )
        distance = np.abs(position - np.arange(size)[:, None])
        hat = np.maximum(1 - distance, 0)
        weights, widest = (
            (so_far[:, :, :, None] * line[:, :, None]).reshape(batch, offset_group, -1, hat.shape[-1])
            for so_far, line in (
                (weights, hat),
                (widest, hat + np.minimum(slack, 1) * (distance < 1 + slack)),
            )
        )
        lost = lost | np.isinf(slack[:, :, 0])
    return weights, widest, lost


def dcnv3(x, offset, mask, *, group, group_channels, offset_scale, remove_center=0, **sizes) -> Bounded:
    """Restates the node as a standard depthwise DeformConv."""
    kernel, strides, dilations, pads = (
        [sizes[f"{name}_{axis}"] for axis in "hw"] for name in ("kernel", "stride", "dilation", "pad")
    )
    x, offset, mask = (tensor.moved(lambda part: np.moveaxis(part, -1, 1)) for tensor in (x, offset, mask))
    batch, _, *counts = mask.shape

    def standard(part: np.ndarray, width: int, centre: float) -> np.ndarray:
        part = part.reshape(batch, group, -1, width, *counts)
        if remove_center:
            part = np.insert(part, kernel[1] // 2 * kernel[0] + kernel[0] // 2, centre, axis=2)
        part = part.reshape(batch, group, *kernel[::-1], width, *counts).swapaxes(2, 3)
        return part[:, :, :, :, ::-1].reshape(batch, -1, *counts)

    spread = (
        np.indices(kernel).reshape(2, -1).T * dilations - np.multiply(dilations, np.subtract(kernel, 1)) // 2
    )
    spread = np.tile(spread.ravel(), group)[:, None, None] * (offset_scale - 1)
    moves = standard(offset.value, 2, np.nan) * offset_scale
    error = standard(offset.error, 2, 0) * abs(offset_scale)
    offset = bounds.rounded(moves + spread, error, np.abs(moves) + np.abs(spread), np.dtype(np.float32), 2)
    mask = mask.moved(lambda part: standard(part, 1, 0))
    w = exact(np.ones((group * group_channels, 1, *kernel), x.dtype))
    geometry = {"strides": strides, "dilations": dilations, "pads": pads * 2}
    y = deform_conv(x, w, offset, None, mask, group=len(w.value), offset_group=group, **geometry)
    return y.moved(lambda part: np.moveaxis(part, 1, -1))


def with_leak(x: Bounded, y: Bounded, channels_last: bool) -> Bounded:
    """The runtime's DeformConv reads the first pixel for a corner outside, and multiplies it by zero."""
    error = np.moveaxis(x.finite().error, -1, 1) if channels_last else x.finite().error
    is_spoiled = np.isinf(error[:, :, 0, 0]).any(axis=1).reshape(-1, 1, 1, 1)
    return Bounded(y.value, np.where(is_spoiled, np.inf, y.error), y.dtype, y.terms)


def roi_pool(function: Callable, x: Bounded, rois: Bounded, offset: Bounded | None = None, **attributes):
    """Positions are specified to the bit in float32, so the boxes and offsets must be exact."""
    x = x.finite()
    boxes = [part and part.value.astype(np.float32) for part in (rois, offset)]
    value, error, size = (
        function(part.astype(np.float32), *boxes, **attributes).astype(np.float64)
        for part in (x.value, x.error, x.size)
    )
    return bounds.rounded(value, error, size, x.dtype, 4, 64 + math.prod(x.shape[2:]))


def mmcv_roi_pool(*inputs, pooled_height, pooled_width, sampling_ratio, gamma, spatial_scale) -> Bounded:
    return roi_pool(
        reference.deform_roi_pool,
        *inputs,
        pooled_shape=[pooled_height, pooled_width],
        sampling_ratio=int(sampling_ratio),
        offset_scale=gamma,
        spatial_scale=spatial_scale,
    )
