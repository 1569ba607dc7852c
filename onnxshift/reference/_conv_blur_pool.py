"""ConvBlurPool."""

import dataclasses
import itertools
from typing import Any

import numpy as np

from onnxshift.reference._blur_pool import Blur
from onnxshift.reference._op import MAX_STEP, Ints, Shape, blocks


@dataclasses.dataclass(frozen=True)
class ConvBlurPool(Blur):
    INPUTS = ("X", "W", "B")
    REQUIRED_INPUTS = 2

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
        self.check_shape("W", w, (None, channels, 3, 3))
        filters = None if w is None else w[0]
        if filters == 0:
            raise self.error("W", "of at least one filter", w)
        self.check_shape("B", bias, (filters,))
        return (batch, filters, *self.blurred_sizes(self.convolved_sizes(sizes)))

    def compute(self, y: np.ndarray, *inputs: Any) -> None:
        x, w, bias = inputs
        top, left, bottom, right = self.conv_pads
        matrices = np.ascontiguousarray(w.transpose(2, 3, 0, 1), np.float64)
        for image, out in zip(x, y, strict=True):
            padded = np.pad(image.astype(np.float64), [(0, 0), (top, bottom), (left, right)])
            height, width = padded.shape[1] - 2, padded.shape[2] - 2
            sums = np.zeros((len(w), height, width))
            for i, j in itertools.product(range(3), repeat=2):
                sums += np.tensordot(matrices[i, j], padded[:, i : i + height, j : j + width], 1)
            if bias is not None:
                sums += bias[:, None, None]
            for channels in blocks(len(w), height * width):
                out[channels] = self.blur(self.activate(sums[channels]))


def conv_blur_pool(
    x: np.ndarray, w: np.ndarray, b: np.ndarray | None = None, **attributes: Any
) -> np.ndarray:
    """A 3x3 convolution at stride 1, an activation, then a blur."""
    return ConvBlurPool.run((x, w, b), attributes)
