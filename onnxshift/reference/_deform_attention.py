"""DeformAttention."""

from typing import Any

import numpy as np

from onnxshift.reference._common import blocks, evaluate
from onnxshift.spec.deform_attention import DeformAttention

_CORNERS = np.array([[0, 1, 0, 1], [0, 0, 1, 1]])  # x, then y


def deform_attention(
    value: np.ndarray,
    level_shapes: np.ndarray,
    locations: np.ndarray,
    weights: np.ndarray,
    level_starts: np.ndarray | None = None,
    reference: np.ndarray | None = None,
    scale: np.ndarray | None = None,
    **attributes: Any,
) -> np.ndarray:
    """Multi-scale deformable attention: for each query and head, a weighted sum of bilinear samples."""
    inputs = (value, level_shapes, locations, weights, level_starts, reference, scale)
    return evaluate(DeformAttention, compute, inputs, attributes)


def attention_points(
    op: DeformAttention,
    level_shapes: np.ndarray,
    locations: np.ndarray,
    weights: np.ndarray,
    reference: np.ndarray | None,
    scale: np.ndarray | None,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each point's level, its (x, y) in that level's pixels, and its final weight."""
    points = weights.shape[-1]
    levels = np.repeat(np.arange(len(level_shapes)), op.counts(len(level_shapes), points))
    locations, weights = locations.astype(np.float64), weights.astype(np.float64)
    for operand, combine in ((scale, np.multiply), (reference, np.add)):
        if operand is not None:
            locations = combine(
                locations, operand if operand.shape[-2] in (1, points) else operand[..., levels, :]
            )
    if op.coordinates == "grid":
        locations = (locations + 1) / 2
    sizes = level_shapes[levels, ::-1]
    if op.softmax:
        weights = np.exp(weights - weights.max(axis=-1, keepdims=True))
        weights /= weights.sum(axis=-1, keepdims=True)
    return levels, locations * (sizes - 1) if op.align_corners else locations * sizes - 0.5, weights


def compute(op: DeformAttention, y: np.ndarray, *inputs: Any) -> None:
    value, level_shapes, locations, weights, level_starts, reference, scale = inputs
    table = np.array(op.levels(level_shapes, level_starts, value.shape[1]))
    batch, queries, heads, points = weights.shape
    head = np.arange(heads).reshape(-1, 1, 1)
    operands = [
        each if each is None else np.broadcast_to(each, (batch, queries, *each.shape[2:]))
        for each in (locations, weights, reference, scale)
    ]
    for n in range(batch):
        for block in blocks(queries, 4 * points * y.shape[2]):
            own: list[Any] = [each if each is None else each[n, block] for each in operands]
            levels, positions, shares = attention_points(op, level_shapes, *own)
            height, width, start = table[levels].T[..., None]
            inside = ((positions > -1) & (positions < np.hstack([width, height]))).all(axis=-1, keepdims=True)
            positions = np.where(inside, positions, -2)
            low = np.floor(positions)
            columns, rows = (low[..., [a]].astype(np.intp) + _CORNERS[a] for a in (0, 1))
            across, down = (abs(1 - _CORNERS[a] - (positions - low)[..., [a]]) for a in (0, 1))
            read = (columns >= 0) & (columns < width) & (rows >= 0) & (rows < height)
            pixels = value[n][np.where(read, start + rows * width + columns, 0), head]
            pixels[~read] = 0
            factors = (across * down * shares[..., None]).reshape(-1, 1, 4 * points)
            sums = factors @ pixels.reshape(len(factors), 4 * points, -1).astype(np.float64)
            y[n, block] = sums.reshape(len(positions), -1)
