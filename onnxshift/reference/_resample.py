"""BlurUpsample and AliasFreeActivation."""

import functools
from typing import Any

import numpy as np

from onnxshift.reference._blur_pool import blur, resample_planes
from onnxshift.reference._common import activate, blocks, evaluate
from onnxshift.spec.blur_pool import border_index
from onnxshift.spec.resample import AliasFreeActivation, BlurUpsample


def blur_upsample(
    x: np.ndarray, scale: np.ndarray | None = None, bias: np.ndarray | None = None, **attributes: Any
) -> np.ndarray:
    """A border, a transposed separable filter and a crop, then a scale, a bias and an activation."""
    return evaluate(BlurUpsample, _compute_upsample, (x, scale, bias), attributes)


def alias_free_activation(
    x: np.ndarray, frequency: np.ndarray | None = None, amplitude: np.ndarray | None = None, **attributes: Any
) -> np.ndarray:
    """`blur_upsample`, Snake if there is a frequency, an activation, and `blur_pool`."""
    return evaluate(AliasFreeActivation, _compute_activation, (x, frequency, amplitude), attributes)


def _compute_upsample(op: BlurUpsample, y: np.ndarray, *inputs: Any) -> None:
    resample_planes(op, functools.partial(_upsample, op), y, *inputs)


def _compute_activation(op: AliasFreeActivation, y: np.ndarray, *inputs: Any) -> None:
    (x, frequency, amplitude), upsampling = inputs, op.upsampling
    for channels in blocks(x.shape[1], x.shape[2] * upsampling.strides[0]):
        for signal, out in zip(x[:, channels], y[:, channels], strict=True):
            u = _upsample(upsampling, signal.astype(np.float64))
            if frequency is not None:
                wave = np.sin(frequency[channels, None] * u) ** 2
                u += wave if amplitude is None else amplitude[channels, None] * wave
            out[...] = blur(op, activate(op, u))


def _upsample(op: BlurUpsample, planes: np.ndarray) -> np.ndarray:
    """Spreads float64 `[channels, spatial...]`, one axis at a time."""
    counts: Any = op.upsampled_sizes(planes.shape[1:])
    for axis, taps in enumerate(op.axis_taps):
        lines = np.moveaxis(planes, axis + 1, -1)
        size, stride, (before, after) = lines.shape[-1], op.strides[axis], op.pads[axis :: op.rank]
        lines = np.concatenate([lines, np.zeros_like(lines[..., :1])], -1)
        lines = lines.take(border_index(np.arange(-before, size + after), size, op.border), -1)
        spread = np.zeros((*lines.shape[:-1], counts[axis]))
        for t, tap in enumerate(taps):
            first = max(-((t - op.crops[axis]) // stride), 0)  # the first pixel whose tap the crop keeps
            targets = spread[..., first * stride + t - op.crops[axis] :: stride]
            sources = lines[..., first : first + targets.shape[-1]]
            targets[..., : sources.shape[-1]] += tap * sources
        planes = np.moveaxis(spread, -1, axis + 1)
    return planes
