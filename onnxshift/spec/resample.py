"""BlurUpsample and AliasFreeActivation."""

import dataclasses
from typing import Any

import numpy as np

from onnxshift.errors import OnnxShiftError
from onnxshift.spec.blur_pool import Blur, Filtered, binomial
from onnxshift.spec.op import MAX_KERNEL, MAX_SIZE, MAX_STEP, Floats, Input, Ints, Shape, image_shape

# What AliasFreeActivation takes from BlurUpsample, each with the prefix `up_`.
UPSAMPLING = ("kernel_shape", "taps", "strides", "pads", "crops", "border")


@dataclasses.dataclass(frozen=True)
class BlurUpsample(Filtered):
    INPUTS = (Input("X"), Input("scale", required=False), Input("bias", required=False))

    crops: Ints = ()
    channels_last: int = 0

    def defaults(self, rank: int | None) -> dict[str, Any]:
        """By default a constant image stays the same, and each size is multiplied by its stride."""
        if self.rank not in (1, 2):
            raise self.error("kernel_shape", "1 or 2 values", self.kernel_shape)
        self.check_ints("kernel_shape", self.rank, 1, MAX_KERNEL)
        for name, count, low in (("strides", self.rank, 1), ("pads", 2 * self.rank, 0)):
            if getattr(self, name):
                self.check_ints(name, count, low, MAX_STEP)
        strides = self.strides or (2,) * self.rank
        axes = list(zip(self.kernel_shape, strides, strict=True))
        pads = self.pads or tuple((size - 1) // stride for size, stride in axes) * 2
        spare = [(size - stride + odd) // 2 for odd in (1, 0) for size, stride in axes]
        taps = (np.float32(tap) * np.float32(stride) for size, stride in axes for tap in binomial(size))
        crops = (pad * stride + extra for pad, stride, extra in zip(pads, strides * 2, spare, strict=True))
        return {
            "taps": self.taps or tuple(map(float, taps)),
            "strides": strides,
            "pads": pads,
            "crops": self.crops or tuple(crops),
        }

    def check(self) -> None:
        super().check()
        self.check_ints("crops", 2 * self.rank, -MAX_STEP, MAX_STEP)
        self.check_choice("channels_last", 0, 1)

    def added(self, axis: int) -> int:
        """An axis of `size` pixels becomes one of `size * stride + added`."""
        padded, cropped = sum(self.pads[axis :: self.rank]), sum(self.crops[axis :: self.rank])
        return (padded - 1) * self.strides[axis] + self.kernel_shape[axis] - cropped

    def upsampled_sizes(self, sizes: Shape) -> Shape:
        grown = [size and size * self.strides[axis] + self.added(axis) for axis, size in enumerate(sizes)]
        for axis, size in enumerate(grown):
            if size is not None and not 1 <= size <= MAX_SIZE:
                raise self.error("X", f"from 1 to 2^29 wide on spatial axis {axis}, once upsampled", size)
        return tuple(grown)

    def output_shape(self, *shapes: Any) -> Shape:
        x, scale, bias = shapes
        batch, channels, sizes = self.split_image(x, self.rank, self.channels_last)
        self.check_shape("scale", scale, (channels,))
        self.check_shape("bias", bias, (channels,))
        return image_shape(batch, channels, self.upsampled_sizes(sizes), self.channels_last)


@dataclasses.dataclass(frozen=True)
class AliasFreeActivation(Blur):
    INPUTS = (Input("X"), Input("frequency", required=False), Input("amplitude", required=False))

    up_kernel_shape: Ints = ()
    up_taps: Floats = ()
    up_strides: Ints = ()
    up_pads: Ints = ()
    up_crops: Ints = ()
    up_border: str = "reflect"

    @property
    def upsampling(self) -> BlurUpsample:
        try:
            return BlurUpsample.create({name: getattr(self, f"up_{name}") for name in UPSAMPLING})
        except OnnxShiftError as error:
            message = str(error).replace("BlurUpsample: expected ", "AliasFreeActivation: expected up_")
            raise OnnxShiftError(message) from None

    def defaults(self, rank: int | None) -> dict[str, Any]:
        for name in ("kernel_shape", "up_kernel_shape"):
            if len(getattr(self, name)) != 1:
                raise self.error(name, "1 value", getattr(self, name))
        up = self.upsampling
        return super().defaults(rank) | {f"up_{name}": getattr(up, name) for name in UPSAMPLING}

    def output_shape(self, *shapes: Any) -> Shape:
        x, frequency, amplitude = shapes
        batch, channels, sizes = self.split_image(x, 1, channels_last=0)
        self.check_shape("frequency", frequency, (channels,))
        self.check_shape("amplitude", amplitude, (channels,))
        return (batch, channels, *self.blurred_sizes(self.upsampling.upsampled_sizes(sizes)))
