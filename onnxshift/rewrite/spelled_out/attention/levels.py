"""Finds the one tensor that was cut into attention's levels, and the levels' heights and widths."""

import contextlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxshift.graph import constants
from onnxshift.graph.build import Builder, Operand
from onnxshift.graph.read import attribute, input_at, is_op, producer, static_dim, static_shape
from onnxshift.graph.sizes import Sizes
from onnxshift.graph.window import ENDLESS
from onnxshift.rewrite.spelled_out.attention.total import joined
from onnxshift.rewrite.spelled_out.attention.tracing import Tracer
from onnxshift.rewrite.spelled_out.axes import Axis, Index, Layout, Mismatch, axis, expect
from onnxshift.rewrite.spelled_out.views import RESHAPES, Step


@dataclass(frozen=True)
class _Cut:
    """A part of `source` along axis `at`. Equal bounds are the same place; they need not be numbers."""

    source: ir.Value
    at: int
    start: object
    end: object
    is_last: bool
    layout: Layout


def whole(
    tracer: Tracer, levels: Sequence[Step], name: str, indices: Axis | None
) -> tuple[Step, bool] | None:
    """Returns the tensor whose first parts are the levels, in order, and whether they fill it.

    They are cut along the index `name`. `indices` stand for it in the whole; None takes the source's size.
    """
    with contextlib.suppress(Mismatch):
        cuts = [_cut(tracer.sizes, *tracer.upstream(level)[-1]) for level in levels]
        first = cuts[0]
        expect(first.start == 0 and len({(cut.source, cut.at) for cut in cuts}) == 1)
        expect(all(one.end == other.start for one, other in itertools.pairwise(cuts)))
        shape: Any = tracer.sizes.shape(first.source)
        indices = axis(Index(name, shape[first.at])) if indices is None else indices
        return (first.source, joined([cut.layout for cut in cuts], first.at, name, indices)), cuts[-1].is_last
    return None


def known_sides(sizes: Sizes, images: Sequence[ir.Value]) -> np.ndarray | None:
    """Each level's height and width, if no run changes them."""
    sides = [(sizes.shape(image) or (None,) * 4)[2:] for image in images]
    return np.array(sides, np.int64) if all(isinstance(n, int) for each in sides for n in each) else None


def measured_sides(build: Builder, images: Sequence[ir.Value]) -> ir.Value:
    """Reads the sizes off each image's Reshape where it can, so that the image itself is no longer needed."""
    return build.op(
        "Reshape", build.op("Concat", *(x for image in images for x in _sides(build, image)), axis=0), [-1, 2]
    )


def starts(build: Builder, sides: Operand) -> ir.Value:
    """Where each level begins, when they follow one another."""
    heights, widths = (build.op("Gather", sides, np.array(at, np.int64), axis=1) for at in (0, 1))
    return build.op("CumSum", build.op("Mul", heights, widths), np.array(0, np.int64), exclusive=1)


def _sides(build: Builder, image: ir.Value) -> list[Operand]:
    reshape = producer(image, "Reshape")
    if reshape is not None and (target := input_at(reshape, 1)) is not None:
        entries = constants.partial(target, {})
        if entries is not None and not any(isinstance(n, int) and n < 1 for n in entries.tolist()[2:]):
            parts: Any = (listing := producer(target, "Concat")) and listing.inputs[-2:]
            is_listed = parts and [static_shape(part) for part in parts] == [(1,), (1,)]
            return list(parts) if is_listed else [build.op("Slice", target, [2], [4])]
    return [build.op("Shape", image, start=2)]


def _cut(sizes: Sizes, part: ir.Value, layout: Layout) -> _Cut:
    node = producer(part, "Split", "SequenceAt", "Slice", "Gather")
    expect(node is not None)
    assert node is not None
    cutter = producer(node.inputs[0], "SplitToSequence") if is_op(node, "SequenceAt") else node
    expect(cutter is not None and (shape := sizes.shape(source := cutter.inputs[0])))
    assert cutter is not None and shape and source is not None
    axes = sizes.listed(node, 3, "", [0]) if is_op(node, "Slice") else [attribute(cutter, "axis", 0)]
    expect(axes and len(axes) == 1 and -len(shape) <= axes[0] < len(shape))
    at = axes[0] % len(shape)
    if len(layout.shape) < len(shape):
        layout = layout.reshaped((*layout.shape[:at], 1, *layout.shape[at:]))
    expect(len(layout.shape) == len(shape))

    if is_op(node, "Slice"):
        expect(sizes.listed(node, 4, "", [1]) == [1])
        start, end = (_bound(sizes, input_at(node, index)) for index in (1, 2))
        limit = size if isinstance(size := shape[at], int) else ENDLESS
        return _Cut(source, at, start, end, end == size or (isinstance(end, int) and end >= limit), layout)
    index: Any
    count: Any
    if is_op(node, "Split"):
        index, count = part.index(), len(node.outputs)
    else:
        picked: Any = sizes.listed(node, 1) or ()
        expect(len(picked) == 1 and isinstance(picked[0], int))
        index, count = picked[0], shape[at] if cutter is node else static_dim(input_at(cutter, 1), 0)
    place = None if is_op(node, "Gather") else cutter  # Two Splits may cut at different places.
    return _Cut(source, at, index and (place, index), (place, index + 1), index + 1 == count, layout)


def _bound(sizes: Sizes, value: ir.Value | None) -> object:
    """The number, or else the value that holds it."""
    if (entries := sizes.entries(value)) is not None:
        return entries.ravel().tolist()[0]
    while node := producer(value, *RESHAPES):
        value = node.inputs[0]
    return value
