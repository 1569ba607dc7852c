"""DeformRoIPool and DeformPSRoIPool. Positions keep the precision of docs/roi-ops.md; sums are float64."""

import dataclasses
import math
from typing import Any, ClassVar

import numpy as np

from onnxshift.reference._op import MAX_KERNEL, Ints, Op, Shape

MAX_BINS = 1024
MAX_MAP = 2**20
MAX_CORNER = 2**22


@dataclasses.dataclass(frozen=True)
class DeformRoIPool(Op):
    INPUTS = ("X", "rois", "offset")
    REQUIRED_INPUTS = 2
    BATCH_INPUT = 1
    PHASE: ClassVar[float] = 0.5
    MARGIN: ClassVar[float] = 1  # how far outside the outer pixels a sample counts
    LEAST_RATIO: ClassVar[int] = 0

    pooled_shape: Ints = ()
    spatial_scale: float = 1.0
    sampling_ratio: int = 0
    offset_scale: float = 0.1

    @property
    def groups(self) -> Ints:
        return (1, 1)

    def defaults(self, rank: int | None) -> dict[str, Any]:
        return {"offset_scale": float(np.float32(self.offset_scale))}

    def check(self) -> None:
        self.check_ints("pooled_shape", 2, 1, MAX_BINS)
        if not self.LEAST_RATIO <= self.sampling_ratio <= MAX_KERNEL:
            raise self.error(
                "sampling_ratio", f"from {self.LEAST_RATIO} to {MAX_KERNEL}", self.sampling_ratio
            )
        if not 0 < self.spatial_scale < math.inf:
            raise self.error("spatial_scale", "positive and finite", self.spatial_scale)
        if not math.isfinite(self.offset_scale):
            raise self.error("offset_scale", "finite", self.offset_scale)

    def output_shape(self, *shapes: Any) -> Shape:
        x, rois, offset = shapes
        _, channels, sizes = self.split_image(x, 2, 0)
        if any((size or 0) > MAX_MAP for size in sizes):
            raise self.error("X", "of at most 2^20 pixels on an axis", tuple(x))
        groups = math.prod(self.groups)
        if (channels or 0) % groups:
            raise self.error("X", f"of a multiple of {groups} channels, one for each score map", tuple(x))
        self.check_shape("rois", rois, (None, 5))
        shape = (rois[0] if rois else None, channels and channels // groups, *self.pooled_shape)
        self.check_offset(offset, shape)
        return shape

    def check_offset(self, offset: Shape | None, output: Shape) -> None:
        self.check_shape("offset", offset, (output[0], 2, *self.pooled_shape))

    def corners(self, boxes: np.ndarray) -> np.ndarray:
        """`[R, 4]`, before scaling."""
        return boxes

    def extent(self, start: np.ndarray, end: np.ndarray) -> np.ndarray:
        return end - start

    def divisor(self, inside: np.ndarray, count: int) -> Any:
        """One axis's factor of what a bin's sum is divided by."""
        return count

    def compute(self, y: np.ndarray, *inputs: Any) -> None:
        x, rois, offset = inputs
        real = np.promote_types(x.dtype, np.float32).type
        images = rois[:, 0].astype(np.float64)
        corners = self.corners(rois[:, 1:].astype(real)) * real(self.spatial_scale) - real(0.5)
        start, size = corners[:, 1::-1], self.extent(corners[:, 1::-1], corners[:, :1:-1])
        step = size / np.array(self.pooled_shape, real)
        counts = np.full_like(step, self.sampling_ratio) if self.sampling_ratio else np.ceil(step)
        valid = (images >= 0) & (images < len(x)) & (abs(corners) <= MAX_CORNER).all(1) & (counts > 0).all(1)

        offset = np.zeros((len(rois), 2, 1, 1)) if offset is None else offset
        classes, (height, width) = offset.shape[1] // 2, x.shape[2:]
        bins = np.indices(self.pooled_shape).reshape(2, -1)
        pooled = np.reshape(self.pooled_shape, (2, 1))
        part = bins * np.reshape(offset.shape[2:], (2, 1)) // pooled
        group = np.ravel_multi_index(tuple(bins * np.reshape(self.groups, (2, 1)) // pooled), self.groups)
        # A row of `pixels` holds one class's channels, for one image, score map and pixel.
        pixels = x.reshape(len(x), classes, y.shape[1] // classes, math.prod(self.groups) * height * width)
        pixels = pixels.swapaxes(2, 3)
        class_index = np.arange(classes).reshape(-1, 1, 1, 1)

        y[...] = 0
        for r in np.flatnonzero(valid):
            moves = offset[r][:, part[0], part[1]].astype(real).reshape(classes, 2, -1)[:, ::-1]
            origins = start[r, :, None] + bins.astype(real) * step[r, :, None]
            origins = origins + (real(self.offset_scale) * size[r, :, None]) * moves
            (rows, down), (columns, across) = (
                self.taps(origins[:, a], step[r, a], int(counts[r, a]), x.shape[2 + a]) for a in (0, 1)
            )
            index = (group[:, None] * height + rows)[..., None] * width + columns[..., None, :]
            weights = down[..., None] * across[..., None, :]
            values = pixels[int(images[r]), class_index, index]
            values[weights == 0] = 0
            flat = (*origins[:, 0].shape, weights[0, 0].size)
            means = weights.reshape(flat)[:, :, None] @ values.reshape(*flat, pixels.shape[-1])
            y[r] = means[:, :, 0].swapaxes(1, 2).reshape(y.shape[1:])

    def taps(self, origins: np.ndarray, step: Any, count: int, size: int) -> tuple[np.ndarray, np.ndarray]:
        """Each bin's pixels and weights along one axis, on a new last axis. Weight zero reads no pixel."""
        real = origins.dtype.type
        k = np.arange(min(count, max(size + size // 16 + 24, MAX_KERNEL)))
        if len(k) < count:  # The samples are about a pixel apart, so those that are inside lie in this run.
            first = np.nan_to_num(np.floor(-origins * (real(count) / step)) - 8)
            k = k + np.clip(first, 0, count - len(k))[..., None]
        positions = origins[..., None] + ((k.astype(real) + real(self.PHASE)) * step) / real(count)
        inside = (positions >= -self.MARGIN) & (positions <= size - 1 + self.MARGIN)
        positions = np.where(inside, positions, 0).clip(0, size - 1).astype(np.float64)
        low = np.floor(positions)
        share = inside / self.divisor(inside, count)
        weights = np.concatenate([(1 - (positions - low)) * share, (positions - low) * share], axis=-1)
        return np.concatenate([low, np.ceil(positions)], axis=-1).astype(np.intp), weights


@dataclasses.dataclass(frozen=True)
class DeformPSRoIPool(DeformRoIPool):
    PHASE = 0
    MARGIN = 0.5
    LEAST_RATIO = 1

    sampling_ratio: int = 1
    group_shape: Ints = ()

    @property
    def groups(self) -> Ints:
        return self.group_shape

    def defaults(self, rank: int | None) -> dict[str, Any]:
        return super().defaults(rank) | {"group_shape": self.group_shape or self.pooled_shape}

    def check(self) -> None:
        super().check()
        self.check_ints("group_shape", 2, 1, MAX_BINS)

    def check_offset(self, offset: Shape | None, output: Shape) -> None:
        self.check_shape("offset", offset, (output[0], None, None, None))
        depth, *parts = (2 if size is None else size for size in (offset or (None,) * 4)[1:])
        if (
            not depth
            or depth % 2
            or (output[1] or 0) % (depth // 2)
            or not 1 <= min(parts) <= max(parts) <= MAX_BINS
        ):
            expected = f"of shape [R, 2 * classes, 1 to {MAX_BINS}, 1 to {MAX_BINS}]"
            raise self.error("offset", f"{expected}, where classes divides the output's channels", offset)

    def corners(self, boxes: np.ndarray) -> np.ndarray:
        whole = np.trunc(boxes)
        return whole + np.trunc(2 * (boxes - whole)) + np.array([0, 0, 1, 1], boxes.dtype)

    def extent(self, start: np.ndarray, end: np.ndarray) -> np.ndarray:
        return np.maximum(end - start, start.dtype.type(0.1))

    def divisor(self, inside: np.ndarray, count: int) -> Any:
        return np.maximum(inside.sum(axis=-1, keepdims=True), 1)


def deform_roi_pool(
    x: np.ndarray, rois: np.ndarray, offset: np.ndarray | None = None, **attributes: Any
) -> np.ndarray:
    """RoiAlign with an offset for each bin."""
    return DeformRoIPool.run((x, rois, offset), attributes)


def deform_ps_roi_pool(
    x: np.ndarray, rois: np.ndarray, offset: np.ndarray | None = None, **attributes: Any
) -> np.ndarray:
    """Position-sensitive RoI pooling, with an offset for each class and part."""
    return DeformPSRoIPool.run((x, rois, offset), attributes)
