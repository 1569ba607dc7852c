"""DeformConv."""

import itertools
import math
from typing import Any

import numpy as np

from onnxshift.reference._common import activate, blocks, evaluate
from onnxshift.spec import DeformConv


def deform_conv(
    x: np.ndarray,
    w: np.ndarray,
    offset: np.ndarray,
    b: np.ndarray | None = None,
    mask: np.ndarray | None = None,
    **attributes: Any,
) -> np.ndarray:
    """A convolution whose taps sample `x` at learned offsets, then an activation."""
    return evaluate(DeformConv, compute, (x, w, offset, b, mask), attributes)


def compute(op: DeformConv, y: np.ndarray, *inputs: Any) -> None:
    x, w, offset, bias, mask = inputs
    if not op.channels_last:
        x, offset = (np.moveaxis(array, 1, -1) for array in (x, offset))
        mask = None if mask is None else np.moveaxis(mask, 1, -1)
    if not op.output_channels_last:
        y = np.moveaxis(y, 1, -1)
    if op.mask_in_offset:
        offset, logits = np.split(offset, [offset.shape[-1] // (op.rank + 1) * op.rank], axis=-1)
        mask = 1 / (1 + np.exp(-logits.astype(np.float64)))
    shifts = op.tap_shifts(w.shape[2:])
    taps, channels, counts = len(shifts), x.shape[-1], y.shape[1:-1]
    ordered = w[(..., *op.kernel_taps(w.shape[2:]).T)].astype(np.float64)
    matrices = ordered.reshape(op.group, -1, *ordered.shape[1:]).transpose(0, 3, 2, 1)
    matrices = matrices.reshape(op.group, -1, len(w) // op.group)  # [group, K * C / group, M / group]
    axes = slice(None, None, -1 if op.offset_order == "xy" else 1)
    for n in range(len(x)):
        image = _Image(x[n], op.offset_group)
        for block in blocks(math.prod(counts), taps * channels, least=32):
            outputs = np.unravel_index(np.arange(block.start, block.stop), counts)
            moves = offset[n][outputs].astype(np.float64).reshape(-1, op.offset_group, taps, op.rank)
            origins = (np.array(outputs).T * op.strides)[:, None, None]
            points = origins + shifts + moves[..., axes] * op.offset_scale
            columns = image.sample(np.ascontiguousarray(points.transpose(3, 0, 2, 1)))
            if mask is not None:
                columns *= mask[n][outputs].reshape(-1, op.offset_group, taps, 1).swapaxes(1, 2)
            columns = columns.reshape(len(points), taps, op.group, -1).transpose(2, 0, 1, 3)
            sums = columns.reshape(op.group, len(points), -1) @ matrices
            sums = sums.swapaxes(0, 1).reshape(len(points), -1)
            y[n][outputs] = activate(op, sums if bias is None else sums + bias)


class _Image:
    """One channels-last image inside a border of zeros, as a row for each pixel and offset group."""

    def __init__(self, pixels: np.ndarray, groups: int) -> None:
        self.sizes = pixels.shape[:-1]
        self.groups = groups
        # Two zeros after the end, so that both corners of a sample parked at `size` are zero.
        padded = np.zeros((*(size + 3 for size in self.sizes), pixels.shape[-1]))
        padded[(slice(1, -2),) * len(self.sizes)] = pixels
        self.rows = padded.reshape(-1, pixels.shape[-1] // groups)
        self.steps = np.array(
            [groups * math.prod(padded.shape[axis + 1 : -1]) for axis in range(len(self.sizes))]
        )

    def sample(self, points: np.ndarray) -> np.ndarray:
        """Interpolates at `[rank, pixels, K, groups]`, to `[pixels, K, groups, channels in a group]`."""
        sizes = np.reshape(self.sizes, (-1, 1, 1, 1))
        points = np.where((points > -1) & (points < sizes), points, sizes)
        low = np.floor(points)
        weights = (1 - (points - low), points - low)
        first = np.tensordot(self.steps, low + 1, 1).astype(np.intp) + np.arange(self.groups)
        total = np.zeros((*first.shape, self.rows.shape[1]))
        for corner in itertools.product((0, 1), repeat=len(self.sizes)):
            values = self.rows.take(first + self.steps @ corner, axis=0)
            values *= np.prod([weights[side][axis] for axis, side in enumerate(corner)], axis=0)[..., None]
            total += values
        return total
