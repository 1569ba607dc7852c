"""The arithmetic that makes attention's grid: `2 * (reference + offsets * scale) - 1`."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxshift.graph.build import Builder, Operand
from onnxshift.graph.constants import constant
from onnxshift.graph.formula import Size
from onnxshift.graph.read import producer
from onnxshift.graph.sizes import Shape, Sizes
from onnxshift.rewrite.spelled_out.attention.tracing import laid_out, uncast
from onnxshift.rewrite.spelled_out.axes import Layout
from onnxshift.rewrite.spelled_out.views import Step

FORM = ("batch", "query", "head", "level point", "xy")
_BY_LEVEL = ("batch", "query", "head", "level", "point", "xy")


@dataclass
class Locations:
    """The op takes `offsets` times or over each factor, plus `reference`."""

    offsets: Step
    coordinates: str = "grid"
    reference: ir.Value | None = None
    factors: list[tuple[str, ir.Value]] = field(default_factory=list)

    @property
    def others(self) -> list[ir.Value]:
        """What the op reads besides the offsets."""
        return [value for value in (self.reference, *(factor for _, factor in self.factors)) if value]

    def operands(self, build: Builder, sizes: Sizes, dtype: ir.DataType) -> list[Operand]:
        """Writes the op's `reference` and `scale`."""
        rank = len(self.offsets[1].shape)

        reference = self.reference and _joined(
            build, cast(build, self.reference, dtype), len(sizes.shape(self.reference) or ()), rank
        )
        if not self.factors:
            return [reference, None]
        fixed, varying = np.ones([1] * (rank - 1) + [2]), []
        for op_type, factor in self.factors:
            if (array := constant(factor)) is None:
                varying.append((op_type, factor))
            else:
                with np.errstate(all="ignore"):
                    fixed = fixed * array if op_type == "Mul" else fixed / array
        fixed = fixed.astype(dtype.numpy())
        if not varying:
            return [reference, fixed.reshape(*fixed.shape[:3], -1, 2)]
        scale: Any = fixed
        for op_type, factor in varying:
            scale = build.op(op_type, scale, cast(build, factor, dtype))
        return [reference, _joined(build, scale, rank, rank)]


def read(sizes: Sizes, grid: Step, checked: Collection[Size]) -> Locations:
    """Takes in as much as the op can do. The op compares the offsets' first two sizes with `checked` ones."""
    value, layout = grid
    found = Locations(grid)
    if (doubled := _before(sizes, value, ("Sub", 1), ("Add", -1))) and (
        unit := _before(sizes, doubled, ("Mul", 2))
    ):
        found = Locations((unit, layout), "unit")
    if layout not in (laid_out(layout, FORM), laid_out(layout, _BY_LEVEL)):
        return found

    def split(node: ir.Node | None, is_term: bool) -> tuple[ir.Value, ir.Value] | None:
        """Returns the operand that has an entry for each point, and the other."""
        x, y = (uncast(each) for each in node.inputs if each) if node else (None, None)
        pairs: list[Any] = [] if node is None else [(x, y)] if node.op_type == "Div" else [(y, x), (x, y)]
        for full, small in pairs:
            shapes = sizes.shape(full), sizes.shape(small)
            if _is_full(shapes[0], layout, checked) and _is_small(shapes[1], layout, is_term):
                return full, small
        return None

    value = uncast(found.offsets[0])
    if pair := split(producer(value, "Add"), is_term=True):
        value, found.reference = pair
    while (node := producer(value, "Mul", "Div")) and (pair := split(node, is_term=False)):
        value = pair[0]
        found.factors.append((node.op_type, pair[1]))
    found.offsets = value, layout
    return found


def cast(build: Builder, value: ir.Value, dtype: ir.DataType) -> ir.Value:
    return value if value.dtype == dtype else build.op("Cast", value, to=dtype.value)


def _before(sizes: Sizes, value: ir.Value, *steps: tuple[str, float]) -> ir.Value | None:
    """The operand of one of these ops, whose other operand is this number."""
    for op_type, number in steps:
        if node := producer(uncast(value), op_type):
            for x, y in [node.inputs] if op_type == "Sub" else [node.inputs, node.inputs[::-1]]:
                array, shape = constant(y), sizes.shape(x)
                if (
                    array is not None
                    and array.size == 1
                    and array.item() == number
                    and len(shape or ()) >= array.ndim
                ):
                    return x
    return None


def _is_full(shape: Shape | None, layout: Layout, checked: Collection[Size]) -> bool:
    if shape is None or shape[2:] != layout.shape[2:]:
        return False
    return all(
        size == own or (size != 1 and size in checked)
        for size, own in zip(shape[:2], layout.shape, strict=False)
    )


def _is_small(shape: Shape | None, layout: Layout, is_term: bool) -> bool:
    """The op broadcasts as ONNX does, but takes nothing that varies by point and not by level."""
    if shape is None or len(shape) > len(layout.shape):
        return False
    padded = (1,) * (len(layout.shape) - len(shape)) + shape
    if not all(isinstance(size, int) for size in padded[2:]) or (is_term and padded[-1] != 2):
        return False
    return len(padded) == 5 or padded[4] == 1 or padded[3] == layout.shape[3]


def _joined(build: Builder, value: ir.Value, own_rank: int, rank: int) -> ir.Value:
    """Gives an operand that broadcasts at this rank the op's five axes."""
    if own_rank < rank:
        value = build.op("Unsqueeze", value, range(rank - own_rank))
    return value if rank == 5 else build.op("Reshape", value, [0, 0, 0, -1, 2])
