"""DeformConv."""

import dataclasses
import itertools
import math
from typing import Any

import numpy as np

from onnxshift.reference._op import (
    MAX_KERNEL,
    MAX_STEP,
    ActivatedOp,
    Ints,
    Shape,
    blocks,
    image_shape,
    product,
)

MAX_PIXELS = 2**31 - 1


@dataclasses.dataclass(frozen=True)
class DeformConv(ActivatedOp):
    INPUTS = ("X", "W", "offset", "B", "mask")
    REQUIRED_INPUTS = 3

    strides: Ints = ()
    dilations: Ints = ()
    pads: Ints = ()
    group: int = 1
    offset_group: int = 1
    offset_scale: float = 1.0
    offset_order: str = "yx"
    channels_last: int = 0

    @property
    def rank(self) -> int:
        return len(self.strides)

    def defaults(self, rank: int | None) -> dict[str, Any]:
        if rank is None:
            rank = len(self.strides) or len(self.dilations) or len(self.pads) // 2
            if not 1 <= rank <= 3:
                raise self.error("strides", "1, 2 or 3 values, as the rank of X is not known", self.strides)
        if not 1 <= rank <= 3:
            raise self.error("X", "of rank 3, 4 or 5", rank + 2)
        if self.strides:
            self.check_ints("strides", rank, 1, MAX_STEP)
        return {
            "strides": self.strides or (1,) * rank,
            "dilations": self.dilations or (1,) * rank,
            "pads": self.pads or (0,) * 2 * rank,
        }

    def check(self) -> None:
        super().check()
        self.check_ints("dilations", self.rank, 1, MAX_STEP)
        self.check_ints("pads", 2 * self.rank, 0, MAX_STEP)
        for name in ("group", "offset_group"):
            if getattr(self, name) < 1:
                raise self.error(name, "at least 1", getattr(self, name))
        if not math.isfinite(self.offset_scale):
            raise self.error("offset_scale", "finite", self.offset_scale)
        self.check_choice("offset_order", "yx", "xy")
        self.check_choice("channels_last", 0, 1)

    def output_shape(self, *shapes: Any) -> Shape:
        x, w, offset, bias, mask = shapes
        batch, channels, sizes = self.split_image(x, self.rank, self.channels_last)
        if math.prod((size or 1) + 4 for size in sizes) > MAX_PIXELS:
            raise self.error("X", "of under 2^31 pixels an image, with 4 more on each axis", x)
        for name in ("group", "offset_group"):
            if (channels or 0) % getattr(self, name):
                raise self.error(name, f"a divisor of the {channels} channels of X", getattr(self, name))
        w = (None,) * (self.rank + 2) if w is None else w
        self.check_shape("W", w, (None, channels and channels // self.group, *(None,) * self.rank))
        filters, _, *kernel = w
        if filters == 0 or not all(size is None or 1 <= size <= MAX_KERNEL for size in kernel):
            raise self.error("W", f"of at least one filter, 1 to {MAX_KERNEL} wide on each axis", w)
        if (filters or 0) % self.group:
            raise self.error("group", f"a divisor of the {filters} filters of W", self.group)
        spans = tuple(
            size and step * (size - 1) + 1 for size, step in zip(kernel, self.dilations, strict=True)
        )
        counts = self.slide(sizes, spans, self.strides, self.pads)
        taps = product(self.offset_group, *kernel)
        layout = self.channels_last
        self.check_shape("offset", offset, image_shape(batch, product(taps, self.rank), counts, layout))
        self.check_shape("B", bias, (filters,))
        self.check_shape("mask", mask, image_shape(batch, taps, counts, layout))
        return image_shape(batch, filters, counts, layout)

    def kernel_taps(self, kernel: Ints) -> np.ndarray:
        """`[K, rank]`: each tap's index on each axis, in the order of the offset's channels."""
        grid = np.indices(kernel)
        return grid.reshape(self.rank, -1, order="F" if self.offset_order == "xy" else "C").T

    def tap_shifts(self, kernel: Ints) -> np.ndarray:
        """`[K, rank]`: where each tap of the first output samples, before its scaled offset is added."""
        centre = np.array(self.dilations) * (np.array(kernel) - 1) // 2
        from_centre = self.kernel_taps(kernel) * self.dilations - centre
        return centre - self.pads[: self.rank] + from_centre * self.offset_scale

    def compute(self, y: np.ndarray, *inputs: Any) -> None:
        x, w, offset, bias, mask = inputs
        if not self.channels_last:
            x, offset, y = (np.moveaxis(array, 1, -1) for array in (x, offset, y))
            mask = None if mask is None else np.moveaxis(mask, 1, -1)
        shifts = self.tap_shifts(w.shape[2:])
        taps, channels, counts = len(shifts), x.shape[-1], y.shape[1:-1]
        ordered = w[(..., *self.kernel_taps(w.shape[2:]).T)].astype(np.float64)
        matrices = ordered.reshape(self.group, -1, *ordered.shape[1:]).transpose(0, 3, 2, 1)
        matrices = matrices.reshape(self.group, -1, len(w) // self.group)  # [group, K * C / group, M / group]
        axes = slice(None, None, -1 if self.offset_order == "xy" else 1)
        for n in range(len(x)):
            image = _Image(x[n], self.offset_group)
            for block in blocks(math.prod(counts), taps * channels, least=32):
                outputs = np.unravel_index(np.arange(block.start, block.stop), counts)
                moves = offset[n][outputs].astype(np.float64).reshape(-1, self.offset_group, taps, self.rank)
                origins = (np.array(outputs).T * self.strides)[:, None, None]
                points = origins + shifts + moves[..., axes] * self.offset_scale
                columns = image.sample(np.ascontiguousarray(points.transpose(3, 0, 2, 1)))
                if mask is not None:
                    columns *= mask[n][outputs].reshape(-1, self.offset_group, taps, 1).swapaxes(1, 2)
                columns = columns.reshape(len(points), taps, self.group, -1).transpose(2, 0, 1, 3)
                sums = columns.reshape(self.group, len(points), -1) @ matrices
                sums = sums.swapaxes(0, 1).reshape(len(points), -1)
                y[n][outputs] = self.activate(sums if bias is None else sums + bias)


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


def deform_conv(
    x: np.ndarray,
    w: np.ndarray,
    offset: np.ndarray,
    b: np.ndarray | None = None,
    mask: np.ndarray | None = None,
    **attributes: Any,
) -> np.ndarray:
    """A convolution whose taps sample `x` at learned offsets, then an activation."""
    return DeformConv.run((x, w, offset, b, mask), attributes)
