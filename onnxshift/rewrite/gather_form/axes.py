"""Follows named axes through reshapes, transposes and broadcasts, without touching any data."""

import math
from collections.abc import Sequence
from dataclasses import dataclass


class Mismatch(Exception):
    """A node does not do what the Gather form does at that point."""


@dataclass(frozen=True)
class Index:
    """One loop of the layer, such as the batch or the kernel's rows."""

    name: str
    size: int


Axis = tuple[Index, ...]


def axis(*indices: Index) -> Axis:
    """A tensor axis that runs over these indices, the last fastest. One of size 1 has no place in memory."""
    return tuple(index for index in indices if index.size != 1)


@dataclass(frozen=True)
class Layout:
    """A tensor's shape, and the indices that its memory runs over."""

    shape: tuple[int, ...]
    order: Axis

    @classmethod
    def of(cls, axes: Sequence[Axis]) -> "Layout":
        order = tuple(index for indices in axes for index in indices)
        expect(len(set(order)) == len(order))
        return cls(tuple(math.prod(index.size for index in indices) for indices in axes), order)

    @property
    def axes(self) -> list[Axis]:
        """The indices of each axis. An axis that cuts an index in two has no meaning here."""
        axes, rest = [], list(self.order)
        for size in self.shape:
            indices: list[Index] = []
            while rest and math.prod(index.size for index in indices) < size:
                indices.append(rest.pop(0))
            expect(math.prod(index.size for index in indices) == size)
            axes.append(tuple(indices))
        return axes

    def reshaped(self, target: Sequence[int]) -> "Layout":
        """As Reshape: 0 keeps a size, and -1 takes what is left."""
        sizes = [
            self.shape[at] if size == 0 and at < len(self.shape) else size for at, size in enumerate(target)
        ]
        expect(all(size > 0 or size == -1 for size in sizes) and sizes.count(-1) <= 1)
        count = math.prod(self.shape)
        shape = tuple(count // -math.prod(sizes) if size == -1 else size for size in sizes)
        expect(math.prod(shape) == count)
        return Layout(shape, self.order)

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
