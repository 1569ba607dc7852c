"""Reads the strides, dilations and pads, which survive only in the base grid."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxshift.errors import Declined
from onnxshift.graph.formula import Size
from onnxshift.graph.sizes import slid
from onnxshift.rewrite.spelled_out.trials import Trial

IRREGULAR = "the base grid is not regular"


@dataclass(frozen=True)
class Frame:
    """The padded image that a grid points into, and the output that it is for."""

    pads: Sequence[int]  # top, left, bottom, right
    padded: Sequence[Size]
    output: Sequence[Size]

    def read(self, grid: np.ndarray, trial: Trial, scale: float = 1, tolerance: float = 0) -> dict[str, Any]:
        """Returns DeformConv's attributes, having checked every entry of the grid against them.

        The grid is `[any, tap row, tap column, y or x, row, column]`, in pixels, as is `tolerance`.
        """
        # Each coordinate as [tap, output, the axes that it must not depend on].
        coordinates = grid[:, :, :, 0].transpose(1, 3, 0, 2, 4), grid[:, :, :, 1].transpose(2, 4, 0, 1, 3)
        strides, dilations, begins, ends = zip(
            *(self._read_axis(a, coordinates[a], trial, scale, tolerance) for a in (0, 1)), strict=True
        )
        return {"strides": list(strides), "dilations": list(dilations), "pads": [*begins, *ends]}

    def _read_axis(
        self, a: int, coordinate: np.ndarray, trial: Trial, scale: float, tolerance: float
    ) -> tuple[int, int, int, int]:
        line = coordinate[:, :, 0, 0, 0].astype(np.float64)
        taps, outputs = line.shape
        if not (np.abs(line) < 2**31).all():
            raise Declined(IRREGULAR)
        dilation = round((line[1, 0] - line[0, 0]) / scale) if taps > 1 else 1
        span, size = dilation * (taps - 1) + 1, self.padded[a] - sum(self.pads[a::2])
        centre = (span - 1) // 2
        first = round(line[0, 0] + centre * (scale - 1))
        begin = self.pads[a] - first
        room = trial.size(size) + begin - span  # How far the window can move with no padding at the end.
        stride = round(line[0, 1] - line[0, 0]) if outputs > 1 else max(room + begin, 0) + 1
        reach = centre + (np.arange(float(taps)) * dilation - centre) * scale
        expected = first + reach[:, None] + np.arange(float(outputs)) * stride
        errors = np.abs(coordinate - expected[..., None, None, None])
        if min(stride, dilation) < 1 or not (errors <= tolerance).all():
            raise Declined(IRREGULAR)
        least = max((outputs - 1) * stride - room, 0)
        for end in (begin, *range(least, least + min(stride, span + 1))):
            if begin >= 0 and slid(size, span, stride, begin + end) == self.output[a]:
                return stride, dilation, begin, end
        raise Declined("the base grid does not cover the image")


def agreed(readings: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """The attributes that every trial gave."""
    if any(reading != readings[0] for reading in readings):
        raise Declined("its sampling positions change with the size of the image")
    return readings[0]
