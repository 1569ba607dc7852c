"""Proves that the nodes before a Conv compute the columns of a deformable convolution.

Each value gets a meaning, such as "the lower row, clipped", and a layout. A node is accepted only if a rule
derives its meaning from those of its operands. So the proof holds for every input, reads no tensor larger
than a shape, and takes the same time for a layer of any size.
"""

import functools
from typing import Any, NamedTuple

import onnx_ir as ir

from onnxshift.errors import Declined
from onnxshift.graph.formula import Formula, Size, quotient
from onnxshift.graph.read import attribute, input_at, producer
from onnxshift.graph.sizes import Shape, Sizes
from onnxshift.rewrite.spelled_out import views
from onnxshift.rewrite.spelled_out.axes import Index, Layout, Mismatch, axis, broadcast, expect
from onnxshift.rewrite.spelled_out.gather_anchors import Anchors
from onnxshift.rewrite.spelled_out.search import MAX_NODES

_Y, _X = 0, 1
_CORNERS = frozenset((row, column) for row in (0, 1) for column in (0, 1))
_SAMPLES = ("terms", _CORNERS)
_EXACT = {ir.DataType.FLOAT16: 0, ir.DataType.FLOAT: 1, ir.DataType.DOUBLE: 2}  # Each holds those before.
_COMMUTATIVE = ("Add", "Max", "Min", "Mul", "Sum")


class Fact(NamedTuple):
    """`meaning` is a number or a formula, for a constant, or a tuple that starts with a name.

    A "pair" holds one meaning for y and one for x. A "part" is one step along an index of another meaning.
    """

    meaning: Any
    layout: Layout


class Proof:
    """Raises Declined, or leaves the padded image's size in `padded` and the layer's values in `facts`.

    `mask` then runs over the batch, the groups, the taps, the rows and the columns.
    """

    def __init__(self, sizes: Sizes, layer: Anchors, dtype: ir.DataType) -> None:
        self.sizes, self.layer, self.dtype = sizes, layer, dtype
        self.facts: dict[ir.Value, Fact] = {}
        self.padded: dict[int, Size] = {}
        self.mask: ir.Value | None = None
        self._visits = 0
        self._batch, self._group = Index("batch", layer.batch), Index("group", layer.offset_group)
        self._channel = Index("channel", layer.channels // layer.offset_group)
        self._taps = Index("tap row", layer.kernel[_Y]), Index("tap column", layer.kernel[_X])
        self._outputs = Index("row", layer.output[_Y]), Index("column", layer.output[_X])
        self._pair = Index("y or x", 2)

        patches = Layout.of(
            [axis(self._batch), axis(self._group, self._channel), *map(axis, self._outputs, self._taps)]
        )
        samples = _SAMPLES if layer.mask is None else ("masked samples",)
        try:
            expect(self._fact(layer.conv.inputs[0]) == (samples, patches))
        except Mismatch:
            raise Declined("its Conv does not read one patch of samples for each output pixel") from None

    def _fact(self, value: ir.Value | None) -> Fact:
        if value in self.facts:
            return self.facts[value]
        array = self.sizes.entries(value)
        if array is not None and array.size == 1:
            return Fact(array.item(), Layout(array.shape, ()))
        node = value.producer() if value is not None else None
        self._visits += 1
        if value is None or node is None or self._visits > MAX_NODES:
            raise Mismatch
        try:
            expect(node.domain == "" and node.inputs)
            self.facts[value] = self._derive(node, value)
        except Mismatch:
            name = node.name or value.name
            raise Declined(f"{node.op_type} {name!r} is not what the Gather form has there") from None
        return self.facts[value]

    def _derive(self, node: ir.Node, value: ir.Value) -> Fact:
        if node is self.layer.pad:
            return self._image()
        if node is self.layer.position:
            return self._positions()
        if node is self.layer.modulation:
            return self._modulate(node)
        if node.op_type in ("GatherND", "GatherElements"):
            return self._gather(node)
        if node.op_type in (*_COMMUTATIVE, "Sub", "Floor"):
            facts = [self._fact(operand) for operand in node.inputs]
            meaning = self._calculate(node.op_type, [fact.meaning for fact in facts])
            return Fact(meaning, broadcast(*(fact.layout for fact in facts)))

        meaning, layout = self._fact(node.inputs[0])
        match node.op_type:
            case "Clip":
                for op_type, index, name in (("Max", 1, "min"), ("Min", 2, "max")):
                    if (bound := self.sizes.listed(node, index, name, ())) != ():
                        meaning = self._calculate(
                            op_type, [meaning, *(bound if isinstance(bound, list) else [bound])]
                        )
                return Fact(meaning, layout)
            case "Expand":
                return Fact(meaning, self._repeat_for_channels(layout, self.sizes.listed(node, 1)))
            case "Cast":
                return Fact(self._cast(meaning, attribute(node, "to")), layout)
            case "Slice":
                return self._slice(node, Fact(meaning, layout))
            case "Split":
                return self._split(node, node.outputs.index(value), Fact(meaning, layout))
            case "Concat":
                return self._concat(node, [self._fact(part) for part in node.inputs])
        return Fact(meaning, views.after(self.sizes, node, layout))

    def _calculate(self, op_type: str, operands: list[Any]) -> Any:
        """`a` is an axis. `side`, `row` and `column` are 0 for the pixel before a position, 1 after.

        Where clipping moves a position, both its pixels lie on the zero border, so any shares will do.
        """
        if any(map(_is_pair, operands)):
            halves = ([each[1 + a] if _is_pair(each) else each for each in operands] for a in (_Y, _X))
            return ("pair", *(self._calculate(op_type, half) for half in halves))
        if op_type in _COMMUTATIVE:  # Tuples by name, then numbers.
            operands = sorted(operands, key=lambda each: str(each) if isinstance(each, tuple) else "~")
        match op_type, operands:
            case "Floor", [("position", a)]:
                return ("line", a, 0)
            case "Add", [("line", a, 0), 1]:
                return ("line", a, 1)
            case "Max", [("line" | "position", *_) as inner, 0]:
                return ("raised", inner)
            case "Min", [("line" | "position", a, *_) as inner, last] if self._is_last(a, last):
                return ("lowered", inner)
            case "Max", [("lowered", inner), 0]:
                return ("clipped", *inner[1:])
            case "Min", [("raised", inner), last] if self._is_last(inner[1], last):
                return ("clipped", *inner[1:])
            case "Mul", [("clipped", 0, row), width] if self._is_padded_size(_X, width):
                return ("row start", row)
            case "Add", [("clipped", 1, column), ("row start", row)]:
                return ("flat index", row, column)
            case "Sub", [("position", a), ("line", same, 0)] | [("clipped", a), ("clipped", same, 0)] if (
                a == same
            ):
                return ("share", a, 1)
            case "Sub", [("line", a, 1), ("position", same)] | [("clipped", a, 1), ("clipped", same)] if (
                a == same
            ):
                return ("share", a, 0)
            case "Sub", [("clipped", a, 0), ("clipped", same)] if a == same:
                return ("share less one", a)
            case "Add", [("share less one", a), 1]:
                return ("share", a, 0)
            case "Sub", [1, ("share", a, side)]:
                return ("share", a, 1 - side)
            case "Mul", [("share", 0, row), ("share", 1, column)]:
                return ("weight", row, column)
            case "Mul", [("pixel", *corner), ("weight", *same)] if corner == same:
                return ("terms", frozenset([tuple(corner)]))
            case "Add", [("terms", some), ("terms", others)] if not some & others:
                return ("terms", some | others)
            case "Sum", [_, _, _, _]:
                return functools.reduce(lambda some, others: self._calculate("Add", [some, others]), operands)
        raise Mismatch

    def _is_last(self, a: int, last: Any) -> bool:
        return isinstance(last, int | float | Formula) and self._is_padded_size(a, last + 1)

    def _is_padded_size(self, a: int, size: Any) -> bool:
        if isinstance(size, float) and size.is_integer():
            size = int(size)
        shape, border = self.sizes.shape(self.layer.pad.inputs[0]) or (), sum(self.layer.pads[a::2])
        known = shape[2 + a] + border if len(shape) == 4 else None
        # The exporter's form reshapes the image to a stated size, so the file need not give that elsewhere.
        if (
            not self.layer.in_halves
            and not isinstance(known, int)
            and isinstance(size, int)
            and size > border
        ):
            known = size
        return known is not None and self.padded.setdefault(a, known) == size

    def _cast(self, meaning: Any, to: int) -> Any:
        if _is_pair(meaning):
            return ("pair", *(self._cast(half, to) for half in meaning[1:]))
        expect(isinstance(meaning, tuple))
        is_index = meaning[0] in ("row start", "flat index")
        if to == ir.DataType.INT64:
            # Arithmetic on floats would have rounded a flat index.
            expect(meaning[0] == "line" or (meaning[0] == "clipped" and len(meaning) == 3))
        else:
            # float16 conversion keeps some nodes in float32. Less than the layer's type is a change.
            expect(not is_index and _EXACT.get(to, -1) >= _EXACT[self.dtype])  # type: ignore[call-overload]
        return meaning

    def _repeat_for_channels(self, layout: Layout, shape: list[Size] | None) -> Layout:
        expect(shape is not None and len(shape) == len(layout.shape))
        for at, size in enumerate(shape or ()):
            if size not in (1, layout.shape[at]):
                expect(size == self._channel.size and not layout.axes[at])
                layout = layout.with_axis(at, (self._channel,))
        return layout

    def _slice(self, node: ir.Node, fact: Fact) -> Fact:
        expect(cuts := self.sizes.cuts(node, fact.layout.shape))
        for at, cut in (cuts or {}).items():
            if cut is None or cut[2] != 1:
                raise Mismatch
            fact = self._take(fact, at, cut[0], cut[1] - cut[0])
        return fact

    def _split(self, node: ir.Node, output: int, fact: Fact) -> Fact:
        at, count = fact.layout.position(attribute(node, "axis", 0)), len(node.outputs)
        length = quotient(fact.layout.shape[at], count)
        if length is None or self.sizes.listed(node, 1, "split", [length] * count) != [length] * count:
            raise Mismatch
        return self._take(fact, at, output * length, length)

    def _take(self, fact: Fact, at: int, start: Size, length: Size) -> Fact:
        """A range of an axis must be all of it, or one step of its slowest index."""
        meaning, layout = fact
        if length == layout.shape[at]:
            return fact
        expect(indices := layout.axes[at])
        layout = layout.with_axis(at, indices[1:])
        step = quotient(start, length)
        if not isinstance(step, int) or length != layout.shape[at]:
            raise Mismatch
        is_half = indices[0] == self._pair and _is_pair(meaning)
        return Fact(meaning[1 + step] if is_half else ("part", indices[0], step, meaning), layout)

    def _concat(self, node: ir.Node, parts: list[Fact]) -> Fact:
        meanings, layout = [part.meaning for part in parts], parts[0].layout
        at = layout.position(attribute(node, "axis", 0))
        expect(all(part.layout == layout for part in parts))
        match meanings:
            case [_]:
                return parts[0]
            case [("part", index, _, whole), *_]:
                expect(meanings == [("part", index, step, whole) for step in range(len(parts))])
                expect(index.size == len(parts))
            case [y, x] if self._pair not in layout.order:
                index, whole = self._pair, ("pair", y, x)
            case _:
                raise Mismatch
        return Fact(whole, layout.with_axis(at, (index, *layout.axes[at])))

    def _gather(self, node: ir.Node) -> Fact:
        index = self._fact(input_at(node, 1))  # First: it states the image's size.
        image = self._fact(node.inputs[0])
        expect(image.meaning == ("image",))
        data, indices, (rows, columns) = image.layout.axes, index.layout.axes, self._pixels()
        match node.op_type, index.meaning:
            case "GatherND", ("pair", ("clipped", 0, row), ("clipped", 1, column)):
                at = attribute(node, "batch_dims", 0)
                expect(
                    data[: at + 2] == [*indices[:at], (rows,), (columns,)] and indices[-1] == (self._pair,)
                )
                return Fact(("pixel", row, column), Layout.of(indices[:-1] + data[at + 2 :]))
            case "GatherElements", ("flat index", row, column):
                at = index.layout.position(attribute(node, "axis", 0))
                expect(data == [*indices[:at], (rows, columns), *indices[at + 1 :]])
                return Fact(("pixel", row, column), index.layout)
        raise Mismatch

    def _pixels(self) -> tuple[Index, Index]:
        expect(len(self.padded) == 2)
        return Index("image row", self.padded[_Y]), Index("image column", self.padded[_X])

    def _image(self) -> Fact:
        layer = self.layer
        for size, stated in zip(
            self.sizes.shape(layer.pad.inputs[0]) or (), (layer.batch, layer.channels), strict=False
        ):
            expect(size == stated or (isinstance(size, Formula) and not layer.in_halves))
        expect(layer.channels % layer.offset_group == 0)
        axes = [axis(self._batch), axis(self._group, self._channel), *map(axis, self._pixels())]
        return Fact(("image",), Layout.of(axes))

    def _positions(self) -> Fact:
        apart = [axis(self._pair, *self._taps)]
        depth = apart if self.layer.in_halves else [axis(self._group), axis(*self._taps), axis(self._pair)]
        layout = Layout.of([axis(self._batch), *depth, *map(axis, self._outputs)])
        expect(self._shape(self.layer.offset) == layout.shape)
        return Fact(("pair", ("position", _Y), ("position", _X)), layout)

    def _modulate(self, node: ir.Node) -> Fact:
        factors = [self._fact(value) for value in node.inputs if value is not self.layer.mask]
        expect([factor.meaning for factor in factors] == [_SAMPLES])
        samples, mask = factors[0].layout, self.layer.mask
        copies = producer(mask, "Concat")
        if copies is not None and len(set(copies.inputs)) == 1:  # One for each channel.
            expect(samples.axes[samples.position(attribute(copies, "axis", 0))] == axis(self._channel))
            expect(len(copies.inputs) == self._channel.size)
            mask = copies.inputs[0]
        elif (copies := producer(mask, "Expand", "Tile")) and self._shape(mask) == samples.shape:
            mask = copies.inputs[0]
        layout = Layout.of([() if each == (self._channel,) else each for each in samples.axes])
        shape = self._shape(mask)
        expect(mask is not None and (1,) * (len(layout.shape) - len(shape)) + shape == layout.shape)
        assert mask is not None
        order = axis(self._batch, self._group, *self._taps, *self._outputs)
        self.mask = views.first_in_order(self.sizes, mask, Layout(shape, layout.order), order)
        return Fact(("masked samples",), samples)

    def _shape(self, value: ir.Value | None) -> Shape:
        """A batch size that the file leaves open is the layer's: the op checks that."""
        shape = self.sizes.shape(value) or ()
        return tuple(
            self.layer.batch if at == 0 and isinstance(n, Formula) else n for at, n in enumerate(shape)
        )


def _is_pair(meaning: Any) -> bool:
    return isinstance(meaning, tuple) and meaning[0] == "pair"
