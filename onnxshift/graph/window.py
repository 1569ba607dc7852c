"""The one parsed description of a Conv's, a pool's or a Pad's window, read as ONNX Runtime reads it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxshift.errors import Declined
from onnxshift.graph.constants import require_constant
from onnxshift.graph.read import attribute, input_at, static_dim, static_shape

_BORDERS = {"constant": "zero", "reflect": "reflect", "edge": "edge", "wrap": "wrap"}
ENDLESS = 2**31 - 1  # Exporters write this, or the largest int64, for "to the end".


@dataclass(frozen=True)
class Window:
    """`same` is SAME_UPPER, SAME_LOWER or None. Under it, `pads` are those of stride 1."""

    kernel: list[int]
    strides: list[int]
    dilations: list[int]
    pads: list[int]
    same: str | None = None
    ceil_mode: bool = False

    @property
    def rank(self) -> int:
        return len(self.kernel)

    @property
    def spans(self) -> list[int]:
        return [(size - 1) * step + 1 for size, step in zip(self.kernel, self.dilations, strict=True)]

    @property
    def is_dense(self) -> bool:
        return set(self.strides + self.dilations) == {1}

    @property
    def pads_by_size(self) -> bool:
        return self.same is not None and max(self.strides) > 1

    def pads_for(self, sizes: Sequence[int]) -> list[int]:
        """The pads for an input of these sizes, which matter only under `pads_by_size`."""
        if not self.pads_by_size:
            return self.pads
        totals = np.maximum(np.array(self.spans) - 1 - (np.array(sizes) - 1) % self.strides, 0)
        begins = (totals + (self.same == "SAME_LOWER")) // 2
        return [*begins.tolist(), *(totals - begins).tolist()]

    def size_rule(self, axis: int) -> tuple[int, int]:
        """`(shift, stride)`: without `pads_by_size` or `ceil_mode`, `n` becomes `(n + shift) // stride`."""
        stride = self.strides[axis]
        return self.pads[axis] + self.pads[self.rank + axis] - self.spans[axis] + stride, stride

    def output_size(self, axis: int, size: int | None) -> int | None:
        """None where the size is not known, or where versions of the runtime disagree."""
        stride, before = self.strides[axis], self.pads[axis]
        if size is None or (self.same and self.dilations[axis] > 1):
            return None
        slack = size + before + self.pads[self.rank + axis] - self.spans[axis]
        steps = -(-slack // stride) if self.ceil_mode else slack // stride
        is_unsure = self.ceil_mode and (self.same or steps * stride >= size + before)
        return None if slack < 0 or is_unsure else steps + 1


def read_window(node: ir.Node, kernel: Sequence[int | None] | None = None) -> Window:
    """Reads a convolution or a pool. Without `kernel`, the weights or else `kernel_shape` give its size."""
    stated = attribute(node, "kernel_shape")
    sizes = list(kernel or (static_shape(input_at(node, 1)) or ())[2:])
    if sizes and None not in sizes and stated and stated != sizes:
        raise Declined("kernel_shape disagrees with the weights")
    known: Any = stated or sizes
    if not known or None in known:
        raise Declined("its kernel size is not known")
    rank = len(known)
    strides, dilations = (attribute(node, name) or [1] * rank for name in ("strides", "dilations"))
    pads, automatic = attribute(node, "pads") or [0] * 2 * rank, attribute(node, "auto_pad") or "NOTSET"
    if (
        not all(isinstance(values, list) for values in (known, strides, dilations, pads))
        or (len(strides), len(dilations), len(pads)) != (rank, rank, 2 * rank)
        or min(*known, *strides, *dilations) < 1
        or automatic not in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    ):
        raise Declined(f"the {node.op_type} is malformed")
    if min(pads) < 0:
        raise Declined("a pad is negative")
    totals = [(size - 1) * step for size, step in zip(known, dilations, strict=True)]
    short, long = [total // 2 for total in totals], [total - total // 2 for total in totals]
    pads = {"VALID": [0] * 2 * rank, "SAME_UPPER": short + long, "SAME_LOWER": long + short}.get(
        automatic, pads
    )
    same = automatic if automatic.startswith("SAME") else None
    return Window(known, strides, dilations, pads, same, bool(attribute(node, "ceil_mode")))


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
        if not grows:  # A crop takes from the border as it does from the image.
            adds_up = True
        elif border in ("zero", "edge"):
            adds_up = not (self.sides * inner.sides < 0).any()
        else:
            adds_up = not (self.sides.any(axis=0) & inner.sides.any(axis=0)).any()
        if not adds_up:
            raise Declined("one axis is padded twice, and not as a single padding would")
        return Padding(border, self.sides + inner.sides)


def read_pad(node: ir.Node, spatial_axes: list[int], zero: int = 0) -> Padding:
    """Reads a Pad node. In quantized data, `zero` is the integer that stands for 0."""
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
        value = attribute(node, "value", 0) if fill is None else require_constant(fill, "the pad value")
        if np.any(value != zero):
            raise Declined("the pad value is not zero")

    sides = np.zeros((2, rank), np.int64)
    sides[:, axes] = pads.reshape(2, -1)
    if np.delete(sides, spatial_axes, axis=1).any():
        raise Declined("the Pad changes the batch or the channels")
    for axis in spatial_axes:
        cut, added = sorted(sides[:, axis].tolist())
        # Pad crops first and applies its border to what is left. Our border reads the whole input.
        kept = (static_dim(node.inputs[0], axis) or ENDLESS) + cut
        if cut < 0 < added and (border == "wrap" or (border == "reflect" and added >= kept)):
            raise Declined(f"the {border} border reaches an end that the Pad crops")
    return Padding(border, sides[:, spatial_axes])
