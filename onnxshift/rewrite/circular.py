"""Reads the wrap border that legacy torch spells with Slices and a Concat."""

import numpy as np
import onnx_ir as ir

from onnxshift.graph.constants import constant
from onnxshift.graph.read import attribute, input_at, producer, static_dim
from onnxshift.graph.window import ENDLESS, Padding


def read_circular(
    node: ir.Node, spatial_axes: list[int], kernel: list[int]
) -> tuple[ir.Value, Padding] | None:
    """Reads `Concat(x[-before:], x, x[:after])`, legacy torch's wrap border. Returns x and its padding."""
    axis = attribute(node, "axis", 0) % (len(spatial_axes) + 2)
    parts = list(node.inputs)
    if axis not in spatial_axes or len(parts) not in (2, 3):
        return None
    for middle, x in enumerate(parts[:2]):
        if x is None or len(parts) - middle > 2:
            continue
        rank, size = len(spatial_axes) + 2, static_dim(x, axis)
        before = _end_slice(parts[0], x, axis, rank, tail=True) if middle else 0
        after = _end_slice(parts[-1], x, axis, rank, tail=False) if middle + 1 < len(parts) else 0
        if before is None or after is None:
            continue
        # A Slice stops at the image's end where wrap goes on, so no such image may fit the filter.
        short = max(before, after) - 1
        padded = min(before, short) + short + min(after, short)
        if size is None and padded >= kernel[spatial_axes.index(axis)] and short > 0:
            return None
        sides = np.zeros((2, rank), np.int64)
        sides[:, axis] = before, after
        return x, Padding("wrap", sides[:, spatial_axes])
    return None


def _end_slice(part: ir.Value | None, x: ir.Value, axis: int, rank: int, tail: bool) -> int | None:
    """Returns n if `part` is the last (`tail`) or the first n pixels of `x` along `axis`."""
    node = producer(part, "Slice")
    if node is None or node.inputs[0] is not x:
        return None
    operands = [constant(input_at(node, index)) for index in (1, 2, 3)]
    operands.append(np.ones(1) if input_at(node, 4) is None else constant(node.inputs[4]))
    numbers = [int(operand.item()) for operand in operands if operand is not None and operand.size == 1]
    if len(numbers) != 4 or numbers[2] % rank != axis or numbers[3] != 1:
        return None
    start, end = numbers[:2]
    if size := static_dim(x, axis):
        start, end, _ = slice(start, end).indices(size)
        return end - start if start <= end and (end == size if tail else start == 0) else None
    if tail:
        return -start if start < 0 and end >= ENDLESS else None
    return end if start == 0 <= end else None
