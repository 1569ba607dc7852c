"""DeformConv."""

import dataclasses
import math
from typing import Any

import numpy as np

from onnxshift.spec.conv3x3 import Convolution
from onnxshift.spec.op import (
    MAX_KERNEL,
    MAX_STEP,
    Input,
    Ints,
    Shape,
    image_shape,
    product,
)

MAX_PIXELS = 2**31 - 1


@dataclasses.dataclass(frozen=True)
class DeformConv(Convolution):
    INPUTS = (
        Input("X"),
        Input("W"),
        Input("offset"),
        Input("B", required=False),
        Input("mask", required=False),
    )

    strides: Ints = ()
    dilations: Ints = ()
    pads: Ints = ()
    group: int = 1
    offset_group: int = 1
    offset_scale: float = 1.0
    offset_order: str = "yx"
    mask_in_offset: int = 0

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
        self.check_choice("mask_in_offset", 0, 1)

    def output_shape(self, *shapes: Any) -> Shape:
        x, w, offset, bias, mask = shapes
        batch, channels, sizes = self.split_image(x, self.rank, self.channels_last)
        if math.prod((size or 1) + 4 for size in sizes) > MAX_PIXELS:
            raise self.error("X", "of under 2^31 pixels an image, with 4 more on each axis", x)
        w = (None,) * (self.rank + 2) if w is None else w
        self.check_shape("W", w, (None,) * (self.rank + 2))
        self.check_channels(x, channels, w[1], self.group)
        for name in ("group", "offset_group"):
            if (channels or 0) % getattr(self, name):
                raise self.error(name, f"a divisor of the {channels} channels of X", getattr(self, name))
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
        depth = product(taps, self.rank + self.mask_in_offset)
        self.check_shape("offset", offset, image_shape(batch, depth, counts, layout))
        if self.mask_in_offset and mask is not None:
            raise self.error("mask", "absent with mask_in_offset = 1", tuple(mask))
        self.check_shape("B", bias, (filters,))
        self.check_shape("mask", mask, image_shape(batch, taps, counts, layout))
        return image_shape(batch, filters, counts, self.output_channels_last)

    def kernel_taps(self, kernel: Ints) -> np.ndarray:
        """`[K, rank]`: each tap's index on each axis, in the order of the offset's channels."""
        grid = np.indices(kernel)
        return grid.reshape(self.rank, -1, order="F" if self.offset_order == "xy" else "C").T

    def tap_shifts(self, kernel: Ints) -> np.ndarray:
        """`[K, rank]`: where each tap of the first output samples, before its scaled offset is added."""
        centre = np.array(self.dilations) * (np.array(kernel) - 1) // 2
        from_centre = self.kernel_taps(kernel) * self.dilations - centre
        return centre - self.pads[: self.rank] + from_centre * self.offset_scale
