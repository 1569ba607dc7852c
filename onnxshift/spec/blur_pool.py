"""BlurPool and MaxBlurPool."""

import dataclasses
import math
from typing import Any

import numpy as np

from onnxshift.errors import OnnxShiftError
from onnxshift.spec.op import (
    MAX_KERNEL,
    MAX_STEP,
    ActivatedOp,
    Floats,
    Input,
    Ints,
    Shape,
    image_shape,
)


def binomial(size: int) -> list[float]:
    """The binomial filter of `size` taps, which sum to 1: [0.25, 0.5, 0.25] for 3."""
    if not 1 <= size <= MAX_KERNEL:
        raise OnnxShiftError(f"expected a filter of 1 to {MAX_KERNEL} taps, got {size}")
    return [float(np.float32(math.comb(size - 1, tap) / 2 ** (size - 1))) for tap in range(size)]


def border_index(index: np.ndarray, size: int, border: str) -> np.ndarray:
    """The pixel that each position reads. Under the zero border, `size` stands for a zero."""
    if border == "wrap":
        return index % size
    if border == "reflect":
        return size - 1 - np.abs(index % max(2 * size - 2, 1) - (size - 1))
    if border == "edge":
        return np.clip(index, 0, size - 1)
    return np.where((index >= 0) & (index < size), index, size)


@dataclasses.dataclass(frozen=True)
class Filtered(ActivatedOp):
    """The separable filter, strides and border of every op that resamples."""

    kernel_shape: Ints = ()
    taps: Floats = ()
    strides: Ints = ()
    pads: Ints = ()
    border: str = "reflect"

    @property
    def rank(self) -> int:
        return len(self.kernel_shape)

    @property
    def axis_taps(self) -> list[np.ndarray]:
        return np.split(np.array(self.taps), np.cumsum(self.kernel_shape)[:-1])

    def defaults(self, rank: int | None) -> dict[str, Any]:
        kernel = self.kernel_shape
        if not 1 <= self.rank <= 3:
            raise self.error("kernel_shape", "1, 2 or 3 values", kernel)
        self.check_ints("kernel_shape", self.rank, 1, MAX_KERNEL)
        return {
            "taps": self.taps or tuple(tap for size in kernel for tap in binomial(size)),
            "strides": self.strides or (2,) * self.rank,
            "pads": self.pads or (*((size - 1) // 2 for size in kernel), *(size // 2 for size in kernel)),
        }

    def check(self) -> None:
        super().check()
        if len(self.taps) != sum(self.kernel_shape):
            raise self.error(
                "taps", f"{sum(self.kernel_shape)} values, the sum of kernel_shape", len(self.taps)
            )
        self.check_ints("strides", self.rank, 1, MAX_STEP)
        self.check_ints("pads", 2 * self.rank, -MAX_STEP, MAX_STEP)
        self.check_choice("border", "reflect", "edge", "zero", "wrap")


@dataclasses.dataclass(frozen=True)
class Blur(Filtered):
    """A filter that slides over its padded input."""

    auto_pad: str = "NOTSET"

    def check(self) -> None:
        super().check()
        self.check_choice("auto_pad", "NOTSET", "SAME_UPPER", "SAME_LOWER")

    def pads_for(self, sizes: Shape) -> Ints:
        """`pads`, or what `auto_pad` makes of these sizes. An unknown size counts as 1."""
        if self.auto_pad == "NOTSET":
            return self.pads
        totals = [
            max(kernel - 1 - ((size or 1) - 1) % stride, 0)
            for size, kernel, stride in zip(sizes, self.kernel_shape, self.strides, strict=True)
        ]
        small, large = [total // 2 for total in totals], [total - total // 2 for total in totals]
        return (*small, *large) if self.auto_pad == "SAME_UPPER" else (*large, *small)

    def blurred_sizes(self, sizes: Shape) -> Shape:
        return self.slide(sizes, self.kernel_shape, self.strides, self.pads_for(sizes))


@dataclasses.dataclass(frozen=True)
class BlurPool(Blur):
    INPUTS = (Input("X"), Input("scale", required=False), Input("bias", required=False))

    channels_last: int = 0

    def check(self) -> None:
        super().check()
        self.check_choice("channels_last", 0, 1)

    def pooled_sizes(self, sizes: Shape) -> Shape:
        """The sizes that the blur sees."""
        return sizes

    def output_shape(self, *shapes: Any) -> Shape:
        x, scale, bias = shapes
        batch, channels, sizes = self.split_image(x, self.rank, self.channels_last)
        self.check_shape("scale", scale, (channels,))
        self.check_shape("bias", bias, (channels,))
        return image_shape(batch, channels, self.blurred_sizes(self.pooled_sizes(sizes)), self.channels_last)


@dataclasses.dataclass(frozen=True)
class MaxBlurPool(BlurPool):
    max_kernel_shape: Ints = ()
    max_pads: Ints = ()

    def defaults(self, rank: int | None) -> dict[str, Any]:
        return super().defaults(rank) | {
            "max_kernel_shape": self.max_kernel_shape or (2,) * self.rank,
            "max_pads": self.max_pads or (0,) * 2 * self.rank,
        }

    def check(self) -> None:
        super().check()
        self.check_ints("max_kernel_shape", self.rank, 1, MAX_KERNEL)
        self.check_ints("max_pads", 2 * self.rank, 0, MAX_KERNEL - 1)
        if any(pad >= window for pad, window in zip(self.max_pads, self.max_kernel_shape * 2, strict=True)):
            raise self.error(
                "max_pads", f"smaller than the window {list(self.max_kernel_shape)}", self.max_pads
            )

    def pooled_sizes(self, sizes: Shape) -> Shape:
        return self.slide(sizes, self.max_kernel_shape, (1,) * self.rank, self.max_pads)
