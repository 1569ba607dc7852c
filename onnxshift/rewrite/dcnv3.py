"""DCNv3 as a DeformConv, however the file spelled it."""

from typing import Any

import numpy as np
import onnx_ir as ir

from onnxshift.graph.build import Builder, Operand

_FAR_OUTSIDE = -60000.0  # An offset that float16 holds.


def dcnv3_operands(
    before: ir.Node,
    x: ir.Value,
    offset: ir.Value,
    mask: ir.Value,
    kernel: list[int],
    groups: int,
    depth: int,
    dtype: ir.DataType,
    has_centre: bool,
) -> tuple[list[Operand], dict[str, Any]]:
    """Returns the inputs, and the attributes apart from the geometry. `depth` is the channels of a group."""
    if not has_centre:
        taps, centre = kernel[0] * kernel[1], kernel[1] // 2 * kernel[0] + kernel[0] // 2
        offset = _with_tap(before, offset, groups, taps, centre, np.full(2, _FAR_OUTSIDE, dtype.numpy()))
        mask = _with_tap(before, mask, groups, taps, centre, np.zeros(1, dtype.numpy()))
    weight = np.ones((groups * depth, 1, *kernel), dtype.numpy())
    attributes = {"group": groups * depth, "offset_group": groups, "offset_order": "xy", "channels_last": 1}
    return [x, weight, offset, None, mask], attributes


def _with_tap(node: ir.Node, value: ir.Value, groups: int, taps: int, at: int, tap: np.ndarray) -> ir.Value:
    """Inserts `tap`, whose entries are all the same, at place `at` of each group's taps."""
    op, width = Builder(node).op, len(tap)
    grouped = op("Reshape", value, [0, 0, 0, groups, (taps - 1) * width])
    before = op("Pad", op("Slice", grouped, [0], [at * width], [4]), [0] * 9 + [width], np.array(tap[0]))
    after = op("Slice", grouped, [at * width], [taps * width], [4])
    return op("Reshape", op("Concat", before, after, axis=4), [0, 0, 0, groups * taps * width])
