"""Reads the ways in which a graph pads an image."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxshift.rewrite.constants import constant, require_constant, static_dim
from onnxshift.rewrite.graph import attribute, input_at, producer
from onnxshift.rewrite.report import Declined

_BORDERS = {"constant": "zero", "reflect": "reflect", "edge": "edge", "wrap": "wrap"}
_ENDLESS = 2**31 - 1  # Exporters write this, or the largest int64, for "to the end".


@dataclass(frozen=True)
class Padding:
    """`sides` is `[2, spatial axes]`: beginnings, then ends. Only a positive one has a border."""

    border: str
    sides: np.ndarray

    def after(self, inner: "Padding") -> "Padding":
        """Returns the one padding that equals `inner` and then this one."""
        grows, inner_grows = (self.sides > 0).any(), (inner.sides > 0).any()
        if grows and inner_grows and self.border != inner.border:
            raise Declined(f"it is padded with both {inner.border} and {self.border} borders")
        border = self.border if grows else inner.border
        if border in ("zero", "edge"):
            adds_up = not (self.sides * inner.sides < 0).any()
        else:
            adds_up = not (self.sides.any(axis=0) & inner.sides.any(axis=0)).any()
        if not adds_up:
            raise Declined("one axis is padded twice, and not as a single padding would")
        return Padding(border, self.sides + inner.sides)


def window_pads(node: ir.Node, kernel: list[int]) -> list[int]:
    """Returns the pads of a Conv or MaxPool. SAME is resolved as for stride 1, where no size enters."""
    short, long = [(size - 1) // 2 for size in kernel], [size // 2 for size in kernel]
    automatic = {"SAME_UPPER": short + long, "SAME_LOWER": long + short, "VALID": [0] * 2 * len(kernel)}
    return automatic.get(attribute(node, "auto_pad")) or attribute(node, "pads", automatic["VALID"])


def read_pad(node: ir.Node, spatial_axes: list[int]) -> Padding:
    """Reads a Pad node."""
    rank = len(spatial_axes) + 2
    pads = np.ravel(attribute(node, "pads") or require_constant(input_at(node, 1), "the Pad's `pads`"))
    axes = np.arange(rank)
    if input_at(node, 3) is not None:
        axes = require_constant(node.inputs[3], "the Pad's `axes`").ravel()
    border = _BORDERS.get(attribute(node, "mode", "constant"))
    distinct = {axis % rank for axis in axes if -rank <= axis < rank}
    if border is None or len(pads) != 2 * len(axes) or len(distinct) != len(axes):
        raise Declined("the Pad is malformed")
    if border == "zero":
        fill = input_at(node, 2)
        if np.any(attribute(node, "value", 0) if fill is None else require_constant(fill, "the pad value")):
            raise Declined("the pad value is not zero")

    sides = np.zeros((2, rank), np.int64)
    sides[:, axes] = pads.reshape(2, -1)
    if np.delete(sides, spatial_axes, axis=1).any():
        raise Declined("the Pad changes the batch or the channels")
    for axis in spatial_axes:
        cut, added = sorted(sides[:, axis].tolist())
        # Pad crops first and applies its border to what is left. Our border reads the whole input.
        kept = (static_dim(node.inputs[0], axis) or _ENDLESS) + cut
        if cut < 0 < added and (border == "wrap" or (border == "reflect" and added >= kept)):
            raise Declined(f"the {border} border reaches an end that the Pad crops")
    return Padding(border, sides[:, spatial_axes])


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
        return -start if start < 0 and end >= _ENDLESS else None
    return end if start == 0 <= end else None
