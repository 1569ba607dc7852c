"""GridSample on images, with bounds. It shares no code with the package."""

import numpy as np

from tests.graphs import bounds
from tests.graphs.bounds import ROUNDING, Bounded

# The runtime converts a position to an integer, which is undefined for a huge one.
_FARTHEST = 1e6


def grid_sample(
    x: Bounded, grid: Bounded, *, align_corners=0, mode="linear", padding_mode="zeros"
) -> Bounded:
    x, grid = x.finite(), grid.finite()
    if len(x.value) != len(grid.value) or grid.shape[3:] != (2,):
        raise ValueError("the grid does not fit")
    is_lost = ~(grid.size < _FARTHEST).all(axis=-1)
    shares, most = [], []
    for at, size in ((1, x.shape[2]), (0, x.shape[3])):
        value, error = (np.where(is_lost, 0, part[..., at])[..., None] for part in (grid.value, grid.error))
        position = (value + 1) * (size - align_corners) / 2 - 0.5 * (1 - align_corners)
        slack = error * size / 2 + 8 * ROUNDING * (np.abs(position) + size)
        position = position.clip(0, size - 1) if padding_mode == "border" else position
        distance = np.abs(position - np.arange(size))
        if mode == "nearest":
            shares.append(1.0 * (distance < 0.5 - slack))
            most.append(1.0 * (distance <= 0.5 + slack))
        else:
            shares.append(np.maximum(1 - distance, 0))
            most.append(shares[-1] + np.minimum(slack, 1) * (distance <= 1 + slack))

    def sampled(pixels, rows, columns):
        return np.einsum("ncqpw,nqpw->ncqp", np.einsum("nchw,nqph->ncqpw", pixels, rows), columns)

    unknown = np.isinf(x.error)
    size = sampled(np.where(unknown, 0, x.size), *most)
    size = np.where(is_lost[:, None] | (sampled(1.0 * unknown, *most) > 0), np.inf, size)
    error = np.abs(size - sampled(np.abs(x.value), *shares))
    return bounds.rounded(sampled(x.value, *shares), error, size, x.dtype, 2, 16)


def reduce_sum(x: Bounded, axes: Bounded, *, keepdims=1) -> Bounded:
    """A fused node may add every corner of every sample in one chain."""
    parts = (part.sum(tuple(axes.value), keepdims=bool(keepdims)) for part in (x.value, x.error, x.size))
    value, error, size = parts
    return bounds.rounded(value, error, size, x.dtype, 2, 4 * x.value.size // value.size)
