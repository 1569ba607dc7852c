"""Reads the strides, dilations and pads, which survive only in the base grid."""

import numpy as np

from onnxshift.errors import Declined
from onnxshift.rewrite.gather_form.anchors import Anchors


def read(layer: Anchors, padded: dict[int, int]) -> dict[str, list[int]]:
    """Returns DeformConv's attributes, having checked every entry of the grid against them."""
    taps = layer.kernel[0] * layer.kernel[1]
    full = (layer.offset_group, taps, 2, *layer.output)
    shape = (1,) * (6 - layer.grid.ndim) + layer.grid.shape
    if len(shape) != 6 or any(
        size not in (1, whole) for size, whole in zip(shape, (layer.batch, *full), strict=True)
    ):
        raise Declined("the base grid does not have the shape of the offsets")
    grid = np.broadcast_to(layer.grid, shape[:2] + full[1:]).reshape(-1, *layer.kernel, 2, *layer.output)
    # Each coordinate as [tap, output, the axes that it must not depend on].
    coordinates = grid[:, :, :, 0].transpose(1, 3, 0, 2, 4), grid[:, :, :, 1].transpose(2, 4, 0, 1, 3)
    strides, dilations, begins, ends = zip(
        *(_read_axis(coordinates[a], layer.pads[a], layer.pads[2 + a], padded[a]) for a in (0, 1)),
        strict=True,
    )
    return {"strides": list(strides), "dilations": list(dilations), "pads": [*begins, *ends]}


def _read_axis(coordinate: np.ndarray, before: int, after: int, padded: int) -> tuple[int, int, int, int]:
    line = coordinate[:, :, :1, :1, :1]
    taps, outputs = line.shape[:2]
    if not np.isfinite(line).all() or (coordinate != line).any():
        raise Declined("the base grid is not regular")
    first = int(line[0, 0].item())
    dilation = int(line[1, 0].item()) - first if taps > 1 else 1
    begin = before - first
    # How far the window can move with no padding at the end.
    room = padded - after - first - (dilation * (taps - 1) + 1)
    stride = int(line[0, 1].item()) - first if outputs > 1 else max(room + begin, 0) + 1
    expected = first + np.arange(float(taps))[:, None] * dilation + np.arange(float(outputs)) * stride
    if min(stride, dilation) < 1 or (line.reshape(taps, outputs) != expected).any():
        raise Declined("the base grid is not regular")
    for end in (begin, max((outputs - 1) * stride - room, 0)):
        if begin >= 0 and (room + end) // stride + 1 == outputs:
            return stride, dilation, begin, end
    raise Declined("the base grid does not cover the image")
