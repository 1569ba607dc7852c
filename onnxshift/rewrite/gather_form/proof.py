"""Proves that the nodes before a Conv compute the columns of a deformable convolution.

Each value gets a meaning, such as "the lower row, clipped", and a layout. A node is accepted only if a rule
derives its meaning from those of its operands. So the proof holds for every input, reads no tensor larger
than a shape, and takes the same time for a layer of any size.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from onnxshift.errors import Declined
from onnxshift.graph.constants import constant
from onnxshift.graph.read import attribute, input_at, static_dim
from onnxshift.rewrite.gather_form.anchors import MAX_NODES, Anchors, reshaped_to
from onnxshift.rewrite.gather_form.axes import Index, Layout, Mismatch, axis, broadcast, expect

_Y, _X = 0, 1
_CORNERS = [("term", row, column) for row in (0, 1) for column in (0, 1)]
_EXACT = {ir.DataType.FLOAT16: 0, ir.DataType.FLOAT: 1, ir.DataType.DOUBLE: 2}  # Each holds those before.


class Fact(NamedTuple):
    """`meaning` is a number, for a constant, or a tuple that starts with a name."""

    meaning: Any
    layout: Layout


class Proof:
    """Raises Declined, or leaves the padded image's size in `padded` and the layer's values in `facts`."""

    def __init__(self, layer: Anchors, dtype: ir.DataType) -> None:
        self.layer, self.dtype = layer, dtype
        self.facts: dict[ir.Value, Fact] = {}
        self.padded: dict[int, int] = {}
        self._visits = 0
        self._batch, self._group = Index("batch", layer.batch), Index("group", layer.offset_group)
        self._channel = Index("channel", layer.channels // layer.offset_group)
        self._taps = Index("tap row", layer.kernel[_Y]), Index("tap column", layer.kernel[_X])
        self._outputs = Index("row", layer.output[_Y]), Index("column", layer.output[_X])
        self._pair = Index("y or x", 2)

        patches = Layout.of(
            [axis(self._batch), axis(self._group, self._channel), *map(axis, self._outputs, self._taps)]
        )
        samples = ("samples",) if layer.mask is None else ("masked samples",)
        if self._fact(layer.conv.inputs[0]) != (samples, patches):
            raise Declined("its Conv does not read one patch of samples for each output pixel")

    def _fact(self, value: ir.Value | None) -> Fact:
        if value in self.facts:
            return self.facts[value]
        array = constant(value)
        if array is not None and array.size == 1:
            return Fact(array.item(), Layout(array.shape, ()))
        node = value.producer() if value is not None else None
        self._visits += 1
        if value is None or node is None or self._visits > MAX_NODES:
            raise Mismatch
        try:
            expect(node.domain == "" and node.inputs)
            self.facts[value] = self._derive(node)
        except Mismatch:
            name = node.name or value.name
            raise Declined(f"{node.op_type} {name!r} is not what the Gather form has there") from None
        return self.facts[value]

    def _derive(self, node: ir.Node) -> Fact:
        if node is self.layer.pad:
            return self._image()
        if node is self.layer.position:
            return self._positions()
        if node is self.layer.modulation:
            return self._modulate(node)
        if node.op_type in ("GatherND", "GatherElements"):
            return self._gather(node)
        if node.op_type in ("Add", "Sub", "Mul", "Sum", "Floor", "Clip"):
            facts = [self._fact(operand) for operand in node.inputs]
            meanings = [fact.meaning for fact in facts]
            if node.op_type in ("Add", "Mul", "Sum"):
                meanings.sort(key=str)  # Tuples by name, then numbers.
            return Fact(self._calculate(node.op_type, meanings), broadcast(*(fact.layout for fact in facts)))

        meaning, layout = self._fact(node.inputs[0])
        match node.op_type:
            case "Identity":
                return Fact(meaning, layout)
            case "Reshape" if not (attribute(node, "allowzero") and 0 in _ints(node, 1)):
                return Fact(meaning, layout.reshaped(_ints(node, 1)))
            case "Transpose":
                return Fact(meaning, layout.transposed(attribute(node, "perm", [])))
            case "Expand":
                return Fact(meaning, self._repeat_for_channels(layout, _ints(node, 1)))
            case "Cast":
                return Fact(self._cast(meaning, attribute(node, "to")), layout)
            case "Slice":
                return self._slice(node, meaning, layout)
            case "Concat" if len(node.inputs) == 2:
                return self._concat(node, meaning, layout)
        raise Mismatch

    def _calculate(self, op_type: str, operands: list[Any]) -> Any:
        """`a` is an axis. `side`, `row` and `column` are 0 for the pixel before a position, 1 after."""
        match op_type, operands:
            case "Floor", [("position",)]:
                return ("floor",)
            case "Sub", [("position",), ("floor",)]:
                return ("fraction",)
            case "Add", [("line", a, 0), 1]:
                return ("line", a, 1)
            case "Clip", [("line", a, side), 0, int(last)] if self._is_padded_size(a, last + 1):
                return ("clipped", a, side)
            case "Mul", [("clipped", 0, row), int(width)] if self._is_padded_size(_X, width):
                return ("row start", row)
            case "Add", [("clipped", 1, column), ("row start", row)]:
                return ("flat index", row, column)
            case "Sub", [1, ("share", a, 1)]:
                return ("share", a, 0)
            case "Mul", [("share", 0, row), ("share", 1, column)]:
                return ("weight", row, column)
            case "Mul", [("pixel", *corner), ("weight", *same)] if corner == same:
                return ("term", *corner)
            case "Sum", terms if terms == _CORNERS:
                return ("samples",)
        raise Mismatch

    def _is_padded_size(self, a: int, size: int) -> bool:
        """The image's shape may be unknown, so the first node that states a size sets it."""
        known = static_dim(self.layer.pad.inputs[0], 2 + a)
        border = sum(self.layer.pads[a::2])
        return size > border and self.padded.setdefault(a, size if known is None else known + border) == size

    def _cast(self, meaning: Any, to: int) -> Any:
        if meaning == ("floor",) and to == ir.DataType.INT64:
            return ("lines",)
        # float16 conversion keeps some nodes in float32. Rounding to less than the layer's type is a change.
        integers = ("lines", "line", "clipped", "row start", "flat index", "index pair")
        expect(isinstance(meaning, tuple) and meaning[0] not in integers)
        expect(_EXACT.get(to, -1) >= _EXACT[self.dtype])  # type: ignore[call-overload]
        return meaning

    def _repeat_for_channels(self, layout: Layout, shape: list[int]) -> Layout:
        expect(len(shape) == len(layout.shape))
        axes = layout.axes
        for at, size in enumerate(shape):
            if size not in (1, layout.shape[at]):
                expect(size == self._channel.size and not axes[at])
                axes[at] = (self._channel,)
        return Layout.of(axes)

    def _slice(self, node: ir.Node, meaning: Any, layout: Layout) -> Fact:
        steps = [1] if input_at(node, 4) is None else _ints(node, 4)
        axes = layout.axes
        match _ints(node, 1), _ints(node, 2), _ints(node, 3), steps:
            case [0 | 1 as a], [end], [at], [1] if min(end, 2) == a + 1:
                at = _axis_number(at, layout)
                expect(axes[at] == (self._pair,) and meaning in [("lines",), ("fraction",)])
                axes[at] = ()
                return Fact(("line", a, 0) if meaning == ("lines",) else ("share", a, 1), Layout.of(axes))
        raise Mismatch

    def _concat(self, node: ir.Node, meaning: Any, layout: Layout) -> Fact:
        at, axes = _axis_number(attribute(node, "axis", 0), layout), layout.axes
        match meaning, self._fact(node.inputs[1]):
            case ("clipped", 0, row), (("clipped", 1, column), other) if other == layout and not axes[at]:
                axes[at] = (self._pair,)
                return Fact(("index pair", row, column), Layout.of(axes))
        raise Mismatch

    def _gather(self, node: ir.Node) -> Fact:
        index = self._fact(input_at(node, 1))  # First: it states the image's size.
        image = self._fact(node.inputs[0])
        expect(image.meaning == ("image",))
        data, indices, (rows, columns) = image.layout.axes, index.layout.axes, self._pixels()
        match node.op_type, index.meaning:
            case "GatherND", ("index pair", row, column):
                at = attribute(node, "batch_dims", 0)
                expect(
                    data[: at + 2] == [*indices[:at], (rows,), (columns,)] and indices[-1] == (self._pair,)
                )
                return Fact(("pixel", row, column), Layout.of(indices[:-1] + data[at + 2 :]))
            case "GatherElements", ("flat index", row, column):
                at = _axis_number(attribute(node, "axis", 0), index.layout)
                expect(data == [*indices[:at], (rows, columns), *indices[at + 1 :]])
                return Fact(("pixel", row, column), index.layout)
        raise Mismatch

    def _pixels(self) -> tuple[Index, Index]:
        expect(len(self.padded) == 2)
        return Index("image row", self.padded[_Y]), Index("image column", self.padded[_X])

    def _image(self) -> Fact:
        x = self.layer.pad.inputs[0]
        expect(
            static_dim(x, 0) in (None, self.layer.batch) and static_dim(x, 1) in (None, self.layer.channels)
        )
        expect(self.layer.channels % self.layer.offset_group == 0)
        axes = [axis(self._batch), axis(self._group, self._channel), *map(axis, self._pixels())]
        return Fact(("image",), Layout.of(axes))

    def _positions(self) -> Fact:
        leading = [axis(self._batch), axis(self._group), axis(*self._taps), axis(self._pair)]
        layout = Layout.of([*leading, *map(axis, self._outputs)])
        expect(self._shape(self.layer.offset, "the offsets") == layout.shape)
        return Fact(("position",), layout)

    def _modulate(self, node: ir.Node) -> Fact:
        (samples,) = (self._fact(value) for value in node.inputs if value is not self.layer.mask)
        shape = self._shape(self.layer.mask, "the mask")
        order = axis(self._batch, self._group, *self._taps, *self._outputs)
        expect(samples.meaning == ("samples",) and math.prod(shape) == math.prod(i.size for i in order))
        return Fact(("masked samples",), broadcast(samples.layout, Layout(shape, order)))

    def _shape(self, value: ir.Value | None, what: str) -> tuple[int, ...]:
        shape = reshaped_to(value, what)
        return tuple(self.layer.batch if at == 0 and size < 1 else size for at, size in enumerate(shape))


def _ints(node: ir.Node, index: int) -> list[int]:
    array = constant(input_at(node, index))
    if array is None or array.ndim != 1 or not np.issubdtype(array.dtype, np.integer):
        raise Mismatch
    return array.tolist()


def _axis_number(at: int, layout: Layout) -> int:
    expect(-len(layout.shape) <= at < len(layout.shape))
    return at % len(layout.shape)
