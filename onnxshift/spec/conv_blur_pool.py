"""ConvBlurPool."""

import dataclasses
from typing import Any

from onnxshift.spec.blur_pool import Blur
from onnxshift.spec.op import MAX_STEP, Input, Ints, Shape


@dataclasses.dataclass(frozen=True)
class ConvBlurPool(Blur):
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
        batch, channels, sizes = self.split_image(x, 2, channels_last=0)
        self.check_shape("W", w, (None, None, 3, 3))
        self.check_channels(x, channels, w and w[1])
        filters = None if w is None else w[0]
        if filters == 0:
            raise self.error("W", "of at least one filter", w)
        self.check_shape("B", bias, (filters,))
        return (batch, filters, *self.blurred_sizes(self.convolved_sizes(sizes)))
