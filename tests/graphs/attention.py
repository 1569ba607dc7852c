"""Deformable attention, with bounds. `onnxshift.reference` gives its values."""

import numpy as np

from onnxshift import reference
from onnxshift.errors import OnnxShiftError
from onnxshift.spec import DeformAttention
from tests.graphs import bounds
from tests.graphs.bounds import ROUNDING, Bounded
from tests.graphs.sampling import POSITION_ROUNDINGS


def deform_attention(
    value, level_shapes, locations, weights, level_starts=None, origin=None, scale=None, **attributes
) -> Bounded:
    sizes, starts = level_shapes.value.astype(np.int64), level_starts and level_starts.value.astype(np.int64)
    try:
        spec = DeformAttention.create(attributes)
        given = (value, level_shapes, locations, weights, level_starts, origin, scale)
        spec.output_shape(*(each and each.shape for each in given))
        levels = spec.levels(sizes, starts, value.shape[1])
    except OnnxShiftError as error:
        raise ValueError(error) from None
    level_of = np.repeat(np.arange(len(sizes)), spec.counts(len(sizes), weights.shape[3]))
    for operand, combine in ((scale, bounds.multiply), (origin, bounds.add)):
        if operand:
            if operand.shape[3] == len(sizes):
                operand = operand.moved(lambda part: part[:, :, :, level_of])
            locations = combine(locations, operand)
    value, weights = value.finite(), (bounds.softmax(weights, axis=3) if spec.softmax else weights).finite()
    plain = attributes | {"softmax": 0}
    y = reference.deform_attention(value.value, sizes, locations.value, weights.value, starts, **plain)

    _, positions, _ = reference.attention_points(spec, sizes, locations.value, weights.value, None, None)
    sides = sizes[level_of, ::-1]
    slack = locations.error * sides + POSITION_ROUNDINGS * ROUNDING * (np.abs(positions) + sides)
    positions, slack = (np.where(np.isnan(positions), *pair) for pair in ((-2, positions), (0, slack)))
    is_lost = np.isinf(value.error)
    pixels = np.where(is_lost, 0, [np.abs(value.value), value.size])
    shares = np.where(np.isinf(weights.error), 0, [np.abs(weights.value), weights.size])
    least = most = 0
    lost = (np.isinf(slack).any(axis=-1) | np.isinf(weights.error)).any(axis=-1, keepdims=True)
    for index, (height, width, start) in enumerate(levels):
        own, inside = level_of == index, slice(start, start + height * width)
        (across, wide), (down, tall) = (
            _hats(positions[:, :, :, own, axis], slack[:, :, :, own, axis], side)
            for axis, side in enumerate((width, height))
        )
        least = least + _total(shares[0][..., own], down, across, pixels[0][:, inside])
        most = most + _total(shares[1][..., own], tall, wide, pixels[1][:, inside])
        lost = lost | (_total(np.ones(tall.shape[:4]), tall, wide, is_lost[:, inside]) > 0)
    # An error is at most what the sum of sizes grows by, when every factor is at its largest.
    least, most = least.reshape(y.shape), np.where(lost, np.inf, most).reshape(y.shape)
    return bounds.rounded(y, most - least, most, value.dtype, 4, 4 * len(level_of) + 16)


def _hats(positions: np.ndarray, slack: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Each pixel's weight along one axis, and the most that it can be."""
    distance, slack = np.abs(positions[..., None] - np.arange(size)), slack[..., None]
    hat = np.maximum(1 - distance, 0)
    return hat, hat + np.minimum(slack, 1) * (distance < 1 + slack)


def _total(shares: np.ndarray, down: np.ndarray, across: np.ndarray, pixels: np.ndarray) -> np.ndarray:
    """`[N, queries, heads, width]`, of one level."""
    maps = (shares[..., None] * down).swapaxes(3, 4) @ across
    return (maps.reshape(*maps.shape[:3], -1).swapaxes(1, 2) @ pixels.swapaxes(1, 2)).swapaxes(1, 2)


def _custom(value, shapes, starts, locations, weights, **ignored) -> Bounded:
    locations, weights = (
        each.moved(lambda part: part.reshape(*part.shape[:3], -1, *part.shape[5:]))
        for each in (locations, weights)
    )
    return deform_attention(value, shapes, locations, weights, starts)


def _tensorrt(value, *inputs, **ignored) -> Bounded:
    return _custom(value, *inputs).moved(lambda part: part.reshape(*part.shape[:2], *value.shape[2:]))


CUSTOM_RULES = {"MMCVMultiScaleDeformableAttention": _custom, "MultiscaleDeformableAttnPlugin_TRT": _tensorrt}
RULES = {"DeformAttention": deform_attention, **CUSTOM_RULES}
