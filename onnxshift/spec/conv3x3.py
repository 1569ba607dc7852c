"""Conv3x3, and what it shares with the other convolutions."""

import dataclasses
from typing import Any

from onnxshift.spec.op import MAX_STEP, ActivatedOp, Input, Ints, Shape, image_shape


@dataclasses.dataclass(frozen=True)
class Convolution(ActivatedOp):
    """An op that can write its output in another layout than it reads."""

    channels_last: int = 0
    transpose_output: int = 0

    @property
    def output_channels_last(self) -> int:
        return self.channels_last ^ self.transpose_output

    def check(self) -> None:
        super().check()
        self.check_choice("channels_last", 0, 1)
        self.check_choice("transpose_output", 0, 1)

    def convolve_3x3(self, x: Shape, w: Any, bias: Any, pads: Ints) -> tuple[int | None, int | None, Shape]:
        """Checks the inputs of a dense 3x3 convolution, and returns its batch, filters and sizes."""
        batch, channels, sizes = self.split_image(x, 2, self.channels_last)
        self.check_shape("W", w, (None, None, 3, 3))
        self.check_channels(x, channels, w and w[1])
        filters = None if w is None else w[0]
        if filters == 0:
            raise self.error("W", "of at least one filter", w)
        self.check_shape("B", bias, (filters,))
        return batch, filters, self.slide(sizes, (3, 3), (1, 1), pads)


@dataclasses.dataclass(frozen=True)
class Conv3x3(Convolution):
    INPUTS = (Input("X"), Input("W"), Input("B", required=False), Input("addend", required=False))

    pads: Ints = (1, 1, 1, 1)

    @property
    def rank(self) -> int:
        return 2

    def check(self) -> None:
        super().check()
        self.check_ints("pads", 4, 0, MAX_STEP)

    def output_shape(self, *shapes: Any) -> Shape:
        x, w, bias, addend = shapes
        shape = image_shape(*self.convolve_3x3(x, w, bias, self.pads), self.output_channels_last)
        self.check_shape("addend", addend, shape)
        return shape
