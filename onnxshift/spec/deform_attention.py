"""DeformAttention."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from onnxshift.spec.op import MAX_SIZE, Input, Ints, Op, Shape, product

MAX_LEVELS = 64
MAX_SIDE = 2**20


class Level(NamedTuple):
    height: int
    width: int
    start: int  # its first pixel in `value`


@dataclasses.dataclass(frozen=True)
class DeformAttention(Op):
    INPUTS = (
        Input("value"),
        Input("level_shapes", "int64"),
        Input("locations"),
        Input("weights"),
        Input("level_starts", "int64", required=False),
        Input("reference", required=False),
        Input("scale", required=False),
    )

    points: Ints = ()
    coordinates: str = "unit"
    align_corners: int = 0
    softmax: int = 0

    def defaults(self, rank: int | None) -> dict[str, Any]:
        return {"points": self.points or (0,)}

    def check(self) -> None:
        if self.points != (0,):
            self.check_ints("points", min(len(self.points), MAX_LEVELS), 1, MAX_SIZE)
        self.check_choice("coordinates", "unit", "grid")
        self.check_choice("align_corners", 0, 1)
        self.check_choice("softmax", 0, 1)

    def output_shape(self, *shapes: Any) -> Shape:
        value, level_shapes, locations, weights, level_starts, reference, scale = shapes
        if len(value) != 4 or not all(size is None or 1 <= size <= MAX_SIZE for size in value[1:]):
            raise self.error(
                "value", "[N, pixels, heads, width], the last three from 1 to 2^29", tuple(value)
            )
        batch, _, heads, width = value
        levels, points = (None, None) if self.points == (0,) else (len(self.points), sum(self.points))
        levels, _ = self._known("level_shapes", level_shapes, (levels, 2))
        (levels,) = self._known("level_starts", level_starts, (levels,))
        if levels is not None and not 1 <= levels <= MAX_LEVELS:
            raise self.error("the number of levels", f"from 1 to {MAX_LEVELS}", levels)
        sizes = self._known("locations", locations, (batch, None, heads, points, 2))[:4]
        batch, queries, heads, points = sizes = self._known("weights", weights, sizes)
        if points is not None and not 1 <= points <= MAX_SIZE:
            raise self.error("the number of points", "from 1 to 2^29", points)
        if self.points == (0,) and points and levels and points % levels:
            raise self.error("the number of points", f"a multiple of the {levels} levels", points)
        for name, shape in (("reference", reference), ("scale", scale)):
            self.check_shape(name, shape, (None, None, None, None, 2))
            choices = [{1, size} for size in sizes[:3]] + [{1, levels, points}]
            if any(None not in {s, *c} and s not in c for s, c in zip(shape or (), choices, strict=False)):
                expected = "of shape [1 or N, 1 or queries, 1 or heads, 1 or levels or points, 2]"
                raise self.error(name, expected, tuple(shape))
        return batch, queries, product(heads, width)

    def _known(self, name: str, shape: Shape | None, expected: Shape) -> Shape:
        """Checks a shape, and returns what it and the expected one tell together."""
        self.check_shape(name, shape, expected)
        return tuple(a if b is None else b for a, b in zip(expected, shape or expected, strict=True))

    def levels(self, shapes: np.ndarray, starts: np.ndarray | None, pixels: int | None) -> list[Level]:
        """Checks the values of `level_shapes` and `level_starts` against the pixels of `value`."""
        if shapes.min() < 1 or shapes.max() > MAX_SIDE:
            raise self.error("level_shapes", "from 1 to 2^20", shapes.tolist())
        areas = shapes.prod(axis=1)
        if starts is None:
            if pixels not in (None, areas.sum()):
                raise self.error("level_shapes", f"of {pixels} pixels in all, as value has", shapes.tolist())
            starts = areas.cumsum() - areas
        elif starts.min() < 0 or (starts > (pixels or MAX_SIZE) - areas).any():
            expected = (
                f"such that levels of {shapes.tolist()} lie inside the {pixels or MAX_SIZE} pixels of value"
            )
            raise self.error("level_starts", expected, starts.tolist())
        return [Level(*row) for row in np.column_stack([shapes, starts]).tolist()]

    def counts(self, levels: int, points: int) -> Ints:
        """The number of points on each level."""
        return (points // levels,) * levels if self.points == (0,) else self.points
