"""Follows named axes through reshapes, transposes and broadcasts, without touching any data."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from onnxshift.graph.formula import Formula, Size, product


class Mismatch(Exception):
    """A node does not do what the layer does at that point."""


@dataclass(frozen=True)
class Index:
    """One loop of the layer, such as the batch or the kernel's rows."""

    name: str
    size: Size


Axis = tuple[Index, ...]


def axis(*indices: Index) -> Axis:
    """A tensor axis that runs over these indices, the last fastest. One of size 1 has no place in memory."""
    return tuple(index for index in indices if index.size != 1)


@dataclass(frozen=True)
class Layout:
    """A tensor's shape, and the indices that its memory runs over."""

    shape: tuple[Size, ...]
    order: Axis

    @classmethod
    def of(cls, axes: Sequence[Axis]) -> "Layout":
        order = tuple(index for indices in axes for index in indices)
        expect(len(set(order)) == len(order))
        return cls(tuple(_length(indices) for indices in axes), order)

    @property
    def axes(self) -> list[Axis]:
        """The indices of each axis. An axis that cuts an index in two has no meaning here."""
        axes, rest = [], list(self.order)
        for size in self.shape:
            indices: list[Index] = []
            while rest and _length(indices) != size:
                indices.append(rest.pop(0))
            expect(_length(indices) == size)
            axes.append(tuple(indices))
        return axes

    def reshaped(self, shape: Sequence[Size | None] | None) -> "Layout":
        sizes: list[Any] = [size for size in shape or () if isinstance(size, Formula) or (size or 0) > 0]
        expect(shape is not None and len(sizes) == len(shape) and product(sizes) == product(self.shape))
        return Layout(tuple(sizes), self.order)

    def position(self, at: int) -> int:
        """An axis that may be counted from the end."""
        expect(-len(self.shape) <= at < len(self.shape))
        return at % len(self.shape)

    def with_axis(self, at: int, indices: Axis) -> "Layout":
        axes = self.axes
        axes[at] = indices
        return Layout.of(axes)

    def transposed(self, permutation: Sequence[int]) -> "Layout":
        axes = self.axes
        expect(sorted(permutation) == list(range(len(axes))))
        return Layout.of([axes[at] for at in permutation])


def broadcast(*layouts: Layout) -> Layout:
    """The layout of an elementwise result. Axes that meet must run over the same indices, or over none."""
    rank = max(len(layout.shape) for layout in layouts)
    aligned = [[()] * (rank - len(layout.shape)) + layout.axes for layout in layouts]
    meeting = [set(axes) - {()} for axes in zip(*aligned, strict=True)]
    expect(all(len(axes) <= 1 for axes in meeting))
    return Layout.of([axes.pop() if axes else () for axes in meeting])


def expect(condition: object) -> None:
    if not condition:
        raise Mismatch


def _length(indices: Sequence[Index]) -> Size:
    return product(index.size for index in indices)
