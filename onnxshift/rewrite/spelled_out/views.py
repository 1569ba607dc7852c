"""Carries a layout across the nodes that only rearrange a tensor, upstream or downstream."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxshift.graph.build import Builder
from onnxshift.graph.formula import Size
from onnxshift.graph.read import attribute, is_op
from onnxshift.graph.sizes import Shape, Sizes, reshaped
from onnxshift.rewrite.spelled_out.axes import Axis, Layout, Mismatch, expect
from onnxshift.rewrite.spelled_out.search import MAX_NODES, sole_reader

RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity")
VIEWS = (*RESHAPES, "Transpose", "Cast")
Step = tuple[ir.Value, Layout]


def after(sizes: Sizes, node: ir.Node, layout: Layout) -> Layout:
    """The layout of a view's output."""
    expect(_is_view(node))
    if node.op_type == "Transpose":
        return layout.transposed(_permutation(node, layout))
    if node.op_type == "Reshape":  # From the layout, which may know more than the file's shapes do.
        expect((target := sizes.listed(node, 1)) is not None)
        return layout.reshaped(reshaped(layout.shape, target, attribute(node, "allowzero")))
    return layout if is_op(node, "Identity", "Cast") else layout.reshaped(sizes.shape(node.outputs[0]))


def upstream(sizes: Sizes, value: ir.Value, layout: Layout) -> Iterator[Step]:
    """Yields `value`, and then each value that it is a view of."""
    with contextlib.suppress(Mismatch):
        for _ in range(MAX_NODES):
            yield value, layout
            node = value.producer()
            if node is None or not _is_view(node) or (source := node.inputs[0]) is None:
                return
            if node.op_type == "Transpose":
                layout = layout.transposed(np.argsort(_permutation(node, layout)).tolist())
            else:
                layout = layout.reshaped(sizes.shape(source))
            value = source


def downstream(sizes: Sizes, value: ir.Value, layout: Layout) -> Iterator[Step]:
    """Yields `value`, and then each view that is the only reader of the one before."""
    with contextlib.suppress(Mismatch):
        while True:
            yield value, layout
            if (node := sole_reader(value)) is None:
                return
            value, layout = node.outputs[0], after(sizes, node, layout)


def first_in_order(sizes: Sizes, value: ir.Value, layout: Layout, order: Axis) -> ir.Value:
    """The nearest value upstream that holds the same entries in this order."""
    for source, held in upstream(sizes, value, layout):
        if held.order == order:
            return source
    raise Mismatch


def reshape_target(shape: Shape | None, wanted: Sequence[Size]) -> list[int] | None:
    """The constant with which Reshape makes `wanted` of `shape`, if there is one."""
    kept: list[Any] = [*(shape or ()), *[None] * len(wanted)]
    target = [
        size if isinstance(size, int) else 0 if size == kept[at] else -1 for at, size in enumerate(wanted)
    ]
    return target if target.count(-1) <= 1 else None


def source_of(sizes: Sizes, value: ir.Value, wanted: Shape) -> tuple[ir.Value, list[int] | None]:
    """Looks upstream for the entries of `value` in the shape `wanted`. Returns a value, and any Reshape."""
    values = [value]
    while (node := values[-1].producer()) and _keeps_order(sizes, node) and len(values) < MAX_NODES:
        assert node.inputs[0] is not None
        values.append(node.inputs[0])
    for value in values:
        shape = sizes.shape(value) or ()
        if len(shape) == len(wanted) and all(map(_may_stand_for, shape, wanted, range(len(shape)))):
            return value, None
    for value in reversed(values):
        if target := reshape_target(sizes.shape(value), wanted):
            return value, target
    raise Mismatch


def reshape(before: ir.Node, value: ir.Value, target: list[int] | None) -> ir.Value:
    return value if target is None else Builder(before).op("Reshape", value, target)


def _may_stand_for(size: Size, wanted: Size, at: int) -> bool:
    """The op checks a size that the file leaves open. One row does not tell the stride, so it is pinned."""
    is_open = not isinstance(size, int)
    return size == wanted or (is_open and (at == 0 or (isinstance(wanted, int) and wanted > 1)))


def _is_view(node: ir.Node) -> bool:
    x = node.inputs[0] if node.inputs else None
    return x is not None and is_op(node, *VIEWS) and attribute(node, "to", x.dtype) == x.dtype


def _keeps_order(sizes: Sizes, node: ir.Node) -> bool:
    """A Transpose does where it moves only axes of size 1, as with a single group."""
    if not _is_view(node) or node.op_type != "Transpose":
        return _is_view(node)
    shape, permutation = sizes.shape(node.inputs[0]) or (), attribute(node, "perm", [-1])
    if sorted(permutation) != list(range(len(shape))):
        return False
    moved = [at for at in permutation if shape[at] != 1]
    return moved == sorted(moved)


def _permutation(node: ir.Node, layout: Layout) -> list[int]:
    permutation = attribute(node, "perm", list(range(len(layout.shape)))[::-1])
    expect(sorted(permutation) == list(range(len(layout.shape))))
    return permutation
