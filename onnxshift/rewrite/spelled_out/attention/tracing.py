"""Follows attention's tensors through views, and writes the views that bring one into the op's layout.

Indices are matched by name here. Exporters derive the batch and the number of queries anew for each tensor,
so their formulas often differ. Each tensor is read with sizes of its own, and the op checks that they agree.
"""

import contextlib
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir

from onnxshift.graph.build import Builder
from onnxshift.graph.formula import Formula, Size, product, quotient
from onnxshift.graph.read import FLOATS, producer
from onnxshift.graph.sizes import Shape, Sizes
from onnxshift.rewrite.spelled_out import views
from onnxshift.rewrite.spelled_out.axes import Axis, Index, Layout, Mismatch, axis, expect
from onnxshift.rewrite.spelled_out.search import sole_reader
from onnxshift.rewrite.spelled_out.views import Step

Form = Sequence[str]  # For each axis, the names of its indices, with spaces between them.


class Tracer:
    """Passes casts between float types too. It stops at `results`, which earlier layers will replace."""

    def __init__(self, sizes: Sizes) -> None:
        self.sizes = sizes
        self.results: set[ir.Value] = set()

    def upstream(self, start: Step) -> list[Step]:
        steps: list[Step] = []
        following: Step | None = start
        while following is not None:
            for step in views.upstream(self.sizes, *following):
                steps.append(step)
                if step[0] in self.results:
                    return steps
            value, layout = steps[-1]
            following = (source, layout) if (source := uncast(value)) is not value else None
            if (node := producer(value, *views.RESHAPES)) and (x := node.inputs[0]):
                following = (x, read) if (read := _recounted(layout, self.sizes.shape(x))) else None
        return steps

    def downstream(self, start: Step) -> list[Step]:
        steps = list(views.downstream(self.sizes, *start))
        value, layout = steps[-1]
        cast = sole_reader(value)
        is_cast = cast is not None and uncast(cast.outputs[0]) is not cast.outputs[0]
        return steps + (self.downstream((cast.outputs[0], layout)) if cast and is_cast else [])

    def with_own_sizes(self, start: Step) -> Step:
        """Goes up through reshapes, to the last tensor that fits with a batch of its own."""
        values, layout = [start[0]], start[1]
        while (node := producer(uncast(values[-1]), *views.RESHAPES)) and values[-1] not in self.results:
            assert node.inputs[0] is not None
            values.append(node.inputs[0])
        for value in reversed(values[1:]):
            if shape := self.sizes.shape(value):
                own = shape[0], quotient(shape[0], size_of(layout, "head"))
                for batch in (size_of(layout, "batch"), *(size for size in own if isinstance(size, Formula))):
                    read = _recounted(Layout(shape, _resized(layout.order, "batch", batch)), shape)
                    if read and _keeps_batch(read, layout):
                        return value, read
        return start

    def source(self, start: Step, form: Form) -> Step:
        """The value upstream from which `arranged` has the least to do."""
        steps = [step for step in reversed(self.upstream(start)) if is_plain(step[1])]
        return min(steps or [start], key=lambda step: effort(step[1], laid_out(step[1], form)))


def uncast(value: ir.Value) -> ir.Value:
    """The value before any casts between float types."""
    while (cast := producer(value, "Cast")) and (x := cast.inputs[0]) and {x.dtype, value.dtype} <= {*FLOATS}:
        value = x
    return value


def laid_out(layout: Layout, form: Form) -> Layout:
    """The same indices in this form."""
    named = {index.name: index for index in layout.order}
    result = Layout.of([tuple(named[name] for name in names.split() if name in named) for names in form])
    expect(len(result.order) == len(layout.order))
    return result


def substituted(layout: Layout, indices: Mapping[str, Axis]) -> Layout:
    """Puts other indices in the place of those with these names."""
    return Layout.of(
        [axis(*(new for old in each for new in indices.get(old.name, (old,)))) for each in layout.axes]
    )


def size_of(layout: Layout, name: str) -> Size:
    return next((index.size for index in layout.order if index.name == name), 1)


def names(indices: Axis) -> list[str]:
    return [index.name for index in indices]


def is_plain(layout: Layout) -> bool:
    """Tells that each dynamic index can be read off the size of one axis."""
    with contextlib.suppress(Mismatch):
        return all(sum(isinstance(index.size, Formula) for index in each) < 2 for each in layout.axes)
    return False


def effort(held: Layout, wanted: Layout) -> int:
    """0 for nothing to do, 1 or 2 for a Reshape by constant or computed sizes, and 10 for a Transpose."""
    if held.order != wanted.order:
        return 10
    return 0 if held == wanted else 1 if views.reshape_target(held.shape, wanted.shape) else 2


def arranged(build: Builder, value: ir.Value, held: Layout, wanted: Layout) -> ir.Value:
    """All dynamic indices but one must each be a multiple or a part of an axis of `held`."""
    if held.order != wanted.order:
        apart = Layout.of([(index,) for index in held.order])
        order = [held.order.index(index) for index in wanted.order]
        value = build.op("Transpose", _reshaped(build, value, held.shape, apart.shape), perm=order)
        held = apart.transposed(order)
    return _reshaped(build, value, held.shape, wanted.shape)


def _reshaped(build: Builder, value: ir.Value, shape: Shape, wanted: Shape) -> ir.Value:
    if shape == wanted:
        return value
    if target := views.reshape_target(shape, wanted):
        return build.op("Reshape", value, target)

    def measured(size: Size) -> Any:
        if isinstance(size, int):
            return [size]
        for at, held in enumerate(shape):
            for op_type, ratio in (("Div", quotient(held, size)), ("Mul", quotient(size, held))):
                if isinstance(ratio, int):
                    return build.op(op_type, build.op("Shape", value, start=at, end=at + 1), [ratio])
        return [-1]

    return build.op("Reshape", value, build.op("Concat", *map(measured, wanted), axis=0))


def _recounted(layout: Layout, shape: Shape | None) -> Layout | None:
    """A Reshape keeps the count of entries, which tells the number of pixels or queries in `shape`."""
    name = "pixel" if "pixel" in names(layout.order) else "query"
    others = product(index.size for index in layout.order if index.name != name)
    if not shape or (length := quotient(product(shape), others)) is None:
        return None
    found = Layout(shape, _resized(layout.order, name, length))
    return (
        found if product(index.size for index in found.order) == product(shape) and is_plain(found) else None
    )


def _keeps_batch(read: Layout, layout: Layout) -> bool:
    """Tells that the reshapes between the two leave the batch as it is, and move no frames into it.

    One size that stays proves it. Otherwise heads or channels must lie between, which that would scramble.
    """
    name = "pixel" if "pixel" in names(layout.order) else "query"
    pairs = [(size_of(read, each), size_of(layout, each)) for each in ("batch", name)]
    if any(a == b for a, b in pairs):
        return True
    before = itertools.takewhile(lambda each: name not in names(each), read.axes)
    is_parted = any(index.name != "batch" for each in before for index in each)
    return is_parted and not any(quotient(a, b) or quotient(b, a) for a, b in pairs)


def _resized(order: Axis, name: str, size: Size) -> Axis:
    return axis(*(Index(name, size) if index.name == name else index for index in order))
