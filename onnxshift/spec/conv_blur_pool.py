"""ConvBlurPool."""

import dataclasses
from typing import Any

from onnxshift.spec.blur_pool import Blur
from onnxshift.spec.conv3x3 import Convolution
from onnxshift.spec.op import MAX_STEP, Input, Ints, Shape, image_shape


@dataclasses.dataclass(frozen=True)
class ConvBlurPool(Blur, Convolution):
    INPUTS = (Input("X"), Input("W"), Input("B", required=False))

    conv_pads: Ints = (1, 1, 1, 1)

    def check(self) -> None:
        if self.rank != 2:
            raise self.error("kernel_shape", "2 values", self.kernel_shape)
        super().check()
        self.check_ints("conv_pads", 4, 0, MAX_STEP)

    def convolved_sizes(self, sizes: Shape) -> Shape:
        return self.slide(sizes, (3, 3), (1, 1), self.conv_pads)

    def output_shape(self, *shapes: Any) -> Shape:
        x, w, bias = shapes
        batch, filters, sizes = self.convolve_3x3(x, w, bias, self.conv_pads)
        return image_shape(batch, filters, self.blurred_sizes(sizes), self.output_channels_last)
