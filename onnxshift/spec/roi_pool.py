"""DeformRoIPool and DeformPSRoIPool."""

import dataclasses
import math
from typing import Any, ClassVar

import numpy as np

from onnxshift.spec.op import MAX_KERNEL, Input, Ints, Op, Shape

MAX_BINS = 1024
MAX_MAP = 2**20
MAX_CORNER = 2**22


@dataclasses.dataclass(frozen=True)
class DeformRoIPool(Op):
    INPUTS = (Input("X"), Input("rois"), Input("offset", required=False))
    BATCH_INPUT = 1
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


@dataclasses.dataclass(frozen=True)
class DeformPSRoIPool(DeformRoIPool):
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
