"""BlurPool and MaxBlurPool."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from onnxshift.reference._common import activate, blocks, evaluate
from onnxshift.spec.blur_pool import Blur, BlurPool, MaxBlurPool, border_index


def blur_pool(
    x: np.ndarray, scale: np.ndarray | None = None, bias: np.ndarray | None = None, **attributes: Any
) -> np.ndarray:
    """A separable filter at a stride, then a per-channel scale and bias, and an activation."""
    return evaluate(BlurPool, compute, (x, scale, bias), attributes)


def max_blur_pool(
    x: np.ndarray, scale: np.ndarray | None = None, bias: np.ndarray | None = None, **attributes: Any
) -> np.ndarray:
    """A max at stride 1, then `blur_pool`."""
    return evaluate(MaxBlurPool, compute, (x, scale, bias), attributes)


def compute(op: BlurPool, y: np.ndarray, *inputs: Any) -> None:
    def pool(planes: np.ndarray) -> np.ndarray:
        return blur(op, dense_max(op, planes) if isinstance(op, MaxBlurPool) else planes)

    resample_planes(op, pool, y, *inputs)


def resample_planes(
    op: Any, resample: Callable[[np.ndarray], np.ndarray], y: np.ndarray, *inputs: Any
) -> None:
    """Fills `y` from `resample` of float64 `[channels, spatial...]`, with the scale, bias and activation."""
    x, scale, bias = inputs
    if op.channels_last:
        x, y = np.moveaxis(x, -1, 1), np.moveaxis(y, -1, 1)
    per_channel = (-1,) + (1,) * op.rank
    for channels in blocks(x.shape[1], math.prod(x.shape[2:])):
        for image, out in zip(x[:, channels], y[:, channels], strict=True):
            planes = resample(image.astype(np.float64, order="C"))
            if scale is not None:
                planes *= scale[channels].reshape(per_channel)
            if bias is not None:
                planes += bias[channels].reshape(per_channel)
            out[...] = activate(op, planes)


def blur(op: Blur, planes: np.ndarray) -> np.ndarray:
    """Filters float64 `[channels, spatial...]`, one axis at a time."""
    sizes = planes.shape[1:]
    pads, counts = op.pads_for(sizes), op.blurred_sizes(sizes)
    if op.border == "zero":
        planes = np.pad(planes, [(0, 0)] + [(0, 1)] * op.rank)
    for axis, taps in enumerate(op.axis_taps):
        first = np.arange(counts[axis] or 0) * op.strides[axis] - pads[axis]
        terms = (
            tap * planes.take(border_index(first + t, sizes[axis], op.border), axis + 1)
            for t, tap in enumerate(taps)
        )
        planes = functools.reduce(np.add, terms)
    return planes


def dense_max(op: MaxBlurPool, planes: np.ndarray) -> np.ndarray:
    pads = zip(op.max_pads[: op.rank], op.max_pads[op.rank :], strict=True)
    planes = np.pad(planes, [(0, 0), *pads], constant_values=-np.inf)
    for axis, window in enumerate(op.max_kernel_shape, start=1):
        windows = np.lib.stride_tricks.sliding_window_view(planes, window, axis)
        planes = functools.reduce(np.maximum, np.moveaxis(windows, -1, 0))
    return planes
