"""Reflect and wrap Pads as Slice and Concat, for the runtimes that refuse those modes."""

from typing import Any

import numpy as np
import onnx_ir as ir

from onnxshift.errors import OnnxShiftError
from onnxshift.graph.build import Builder, Operand
from onnxshift.graph.constants import constant, partial
from onnxshift.graph.edit import replace_value
from onnxshift.graph.read import attribute, input_at, is_op, label, static_dim, static_shape

SLICED_MODES = ("reflect", "wrap")
# Some mobile runtimes have no negative step, so a reflection up to this wide takes its rows one by one.
_MAX_SINGLE_ROWS = 8
_END = 2**63 - 1  # With a smaller one, OpenVINO takes a Slice from the end of a dynamic axis as empty.


def border_pads(model: ir.Model) -> list[ir.Node]:
    return [n for n in model.graph.all_nodes() if is_op(n, "Pad") and attribute(n, "mode") in SLICED_MODES]


def slice_pad(node: ir.Node) -> None:
    """Replaces one Pad. As there, a negative width crops first, and the border reads what is left."""
    build, mode = Builder(node), attribute(node, "mode")
    x: Any = node.inputs[0]
    axes, widths = _read(node)
    for index, axis in enumerate(axes):
        places = index, len(axes) + index
        before, after = (widths[place] for place in places)
        if not (isinstance(before, int) and isinstance(after, int)):
            sides = [build.op("Gather", node.inputs[1], [place]) for place in places]
            x = _extend_by_computed(build, x, axis, mode, sides)
            continue
        size, start, cut = static_dim(node.inputs[0], axis), max(-before, 0), max(-after, 0)
        if start or cut:
            x, size = build.op("Slice", x, [start], [-cut or _END], [axis]), size and size - start - cut
        x = extend(build, x, axis, size, mode, max(before, 0), max(after, 0))
    replace_value(node.outputs[0], build.op("Identity", x) if x is node.inputs[0] else x)


def extend(
    build: Builder, x: ir.Value, axis: int, size: int | None, mode: str, before: int, after: int
) -> ir.Value:
    """Adds a border to one axis. A dynamic axis must be longer than a reflection of it is wide."""
    if not before and not after:
        return x
    if mode == "wrap" or size == 1:
        heads = [_cycle(build, x, axis, size, -before, _END)] if before else []
        tails = [_cycle(build, x, axis, size, 0, after)] if after else []
        return build.op("Concat", *heads, x, *tails, axis=axis)
    first, last = (min(width, size - 1) if size and size > 0 else width for width in (before, after))
    if max(first, last) > _MAX_SINGLE_ROWS:
        heads = [build.op("Slice", x, [first], [0], [axis], [-1])] if first else []
        tails = [build.op("Slice", x, [-2], [-2 - last], [axis], [-1])] if last else []
    else:
        heads = [build.op("Slice", x, [row], [row + 1], [axis]) for row in range(first, 0, -1)]
        tails = [build.op("Slice", x, [row - 1], [row], [axis]) for row in range(-1, -1 - last, -1)]
    x = build.op("Concat", *heads, x, *tails, axis=axis)
    return extend(build, x, axis, size, mode, before - first, after - last)  # A wider one reflects again.


def wrap_by_gather(build: Builder, x: ir.Value, axis: int, before: Operand, after: Operand) -> ir.Value:
    """Wraps a dynamic axis by any widths, which are scalars."""
    op = build.op
    length = op("Gather", op("Shape", x), np.array(axis))
    index = op("Range", op("Sub", np.array(0), before), op("Add", length, after), np.array(1))
    return op("Gather", x, op("Mod", index, length), axis=axis)


def _cycle(build: Builder, x: ir.Value, axis: int, size: int | None, start: int, end: int) -> ir.Value:
    """The first or last rows of `x` repeated without end. Doubling does not change a full strip."""
    strip, length = build.op("Slice", x, [start], [end], [axis]), max(size or 1, 1)
    while length < (-start or end):
        strip = build.op("Slice", build.op("Concat", strip, strip, axis=axis), [start], [end], [axis])
        length *= 2
    return strip


def _extend_by_computed(build: Builder, x: ir.Value, axis: int, mode: str, sides: list[ir.Value]) -> ir.Value:
    op = build.op
    before, after = (op("Where", op("Less", side, [0]), [0], side) for side in sides)
    end = op("Add", op("Gather", op("Shape", x), [axis]), op("Sub", sides[1], after))
    x = op("Slice", x, op("Sub", before, sides[0]), end, [axis])
    if mode == "wrap":  # No fixed number of Slices serves every width.
        return wrap_by_gather(build, x, axis, *(op("Gather", side, np.array(0)) for side in (before, after)))

    def backwards(start: Operand, end: Operand) -> ir.Value:
        return op("Slice", op("Slice", x, start, end, [axis]), [-1], [-_END], [axis], [-1])

    # Each strip includes the edge until it is reversed: runtimes disagree on reversing nothing.
    head = op("Slice", backwards([0], op("Add", before, [1])), [0], [-1], [axis])
    tail = op("Slice", backwards(op("Sub", [-1], after), [_END]), [1], [_END], [axis])
    return op("Concat", head, x, tail, axis=axis)


def _read(node: ir.Node) -> tuple[list[int], list[Any]]:
    """The Pad's axes and widths. A width that is not an integer is computed at run time."""
    pads, listed, shape = input_at(node, 1), input_at(node, 3), static_shape(node.inputs[0])
    known = None if pads is None else partial(pads, {})
    if listed is not None:
        axes = None if (array := constant(listed)) is None else array.ravel().tolist()
    else:
        rank = len(shape) if shape is not None else (static_dim(pads, 0) or 0) // 2
        axes = list(range(rank)) if rank or shape is not None else None
    if pads is None or axes is None or (known is not None and known.size != 2 * len(axes)):
        raise OnnxShiftError(f"cannot write Pad {label(node)!r} as slices: its axes are not known")
    return axes, [None] * 2 * len(axes) if known is None else known.ravel().tolist()
