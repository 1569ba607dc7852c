"""DeformRoIPool and DeformPSRoIPool. Positions keep the precision of docs/roi-ops.md; sums are float64."""

import math
from typing import Any

import numpy as np

from onnxshift.reference._common import evaluate
from onnxshift.spec.op import MAX_KERNEL
from onnxshift.spec.roi_pool import MAX_CORNER, DeformPSRoIPool, DeformRoIPool


def deform_roi_pool(
    x: np.ndarray, rois: np.ndarray, offset: np.ndarray | None = None, **attributes: Any
) -> np.ndarray:
    """RoiAlign with an offset for each bin."""
    return evaluate(DeformRoIPool, compute, (x, rois, offset), attributes)


def deform_ps_roi_pool(
    x: np.ndarray, rois: np.ndarray, offset: np.ndarray | None = None, **attributes: Any
) -> np.ndarray:
    """Position-sensitive RoI pooling, with an offset for each class and part."""
    return evaluate(DeformPSRoIPool, compute, (x, rois, offset), attributes)


def compute(op: DeformRoIPool, y: np.ndarray, *inputs: Any) -> None:
    x, rois, offset = inputs
    real = np.promote_types(x.dtype, np.float32).type
    images = rois[:, 0].astype(np.float64)
    corners, is_sensitive = rois[:, 1:].astype(real), isinstance(op, DeformPSRoIPool)
    if is_sensitive:
        whole = np.trunc(corners)
        corners = whole + np.trunc(2 * (corners - whole)) + np.array([0, 0, 1, 1], real)
    corners = corners * real(op.spatial_scale) - real(0.5)
    start, size = corners[:, 1::-1], corners[:, :1:-1] - corners[:, 1::-1]
    size = np.maximum(size, real(0.1)) if is_sensitive else size
    step = size / np.array(op.pooled_shape, real)
    counts = np.full_like(step, op.sampling_ratio) if op.sampling_ratio else np.ceil(step)
    valid = (images >= 0) & (images < len(x)) & (abs(corners) <= MAX_CORNER).all(1) & (counts > 0).all(1)

    offset = np.zeros((len(rois), 2, 1, 1)) if offset is None else offset
    classes, (height, width) = offset.shape[1] // 2, x.shape[2:]
    bins = np.indices(op.pooled_shape).reshape(2, -1)
    pooled = np.reshape(op.pooled_shape, (2, 1))
    part = bins * np.reshape(offset.shape[2:], (2, 1)) // pooled
    group = np.ravel_multi_index(tuple(bins * np.reshape(op.groups, (2, 1)) // pooled), op.groups)
    # A row of `pixels` holds one class's channels, for one image, score map and pixel.
    pixels = x.reshape(len(x), classes, y.shape[1] // classes, math.prod(op.groups) * height * width)
    pixels = pixels.swapaxes(2, 3)
    class_index = np.arange(classes).reshape(-1, 1, 1, 1)

    y[...] = 0
    for r in np.flatnonzero(valid):
        moves = offset[r][:, part[0], part[1]].astype(real).reshape(classes, 2, -1)[:, ::-1]
        origins = start[r, :, None] + bins.astype(real) * step[r, :, None]
        origins = origins + (real(op.offset_scale) * size[r, :, None]) * moves
        (rows, down), (columns, across) = (
            _taps(op, origins[:, a], step[r, a], int(counts[r, a]), x.shape[2 + a]) for a in (0, 1)
        )
        index = (group[:, None] * height + rows)[..., None] * width + columns[..., None, :]
        weights = down[..., None] * across[..., None, :]
        values = pixels[int(images[r]), class_index, index]
        values[weights == 0] = 0
        flat = (*origins[:, 0].shape, weights[0, 0].size)
        means = weights.reshape(flat)[:, :, None] @ values.reshape(*flat, pixels.shape[-1])
        y[r] = means[:, :, 0].swapaxes(1, 2).reshape(y.shape[1:])


def _taps(
    op: DeformRoIPool, origins: np.ndarray, step: Any, count: int, size: int
) -> tuple[np.ndarray, np.ndarray]:
    """Each bin's pixels and weights along one axis, on a new last axis. Weight zero reads no pixel."""
    real, is_sensitive = origins.dtype.type, isinstance(op, DeformPSRoIPool)
    phase, margin = (0, 0.5) if is_sensitive else (0.5, 1)  # A sample counts within `margin` of the map.
    k = np.arange(min(count, max(size + size // 16 + 24, MAX_KERNEL)))
    if len(k) < count:  # The samples are about a pixel apart, so those that are inside lie in this run.
        first = np.nan_to_num(np.floor(-origins * (real(count) / step)) - 8)
        k = k + np.clip(first, 0, count - len(k))[..., None]
    positions = origins[..., None] + ((k.astype(real) + real(phase)) * step) / real(count)
    inside = (positions >= -margin) & (positions <= size - 1 + margin)
    positions = np.where(inside, positions, 0).clip(0, size - 1).astype(np.float64)
    low = np.floor(positions)
    share = inside / (np.maximum(inside.sum(axis=-1, keepdims=True), 1) if is_sensitive else count)
    weights = np.concatenate([(1 - (positions - low)) * share, (positions - low) * share], axis=-1)
    return np.concatenate([low, np.ceil(positions)], axis=-1).astype(np.intp), weights
