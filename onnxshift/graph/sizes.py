"""Gives each size that `shapes` leaves unknown a formula, so that a rewrite can tell when two are equal."""

import contextlib
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxshift.errors import Declined
from onnxshift.graph import arithmetic, constants, inference, runtime_ops
from onnxshift.graph.formula import Formula, Size, product, quotient
from onnxshift.graph.read import FLOATS, attribute, input_at, is_op, static_shape, subgraphs
from onnxshift.graph.window import ENDLESS, Window, read_window

Shape = tuple[Size, ...]
Sketch = Sequence[Size | None] | None  # None for a size, or a rank, that no rule gives.
_MAX_ENTRIES = 64
_MALFORMED = (Declined, ValueError, TypeError, LookupError, ArithmeticError, AttributeError)


class Sizes:
    """Works on demand, and remembers. It stays right while no value changes its meaning."""

    def __init__(self, model: ir.Model) -> None:
        self._version = model.opset_imports.get("", 0)
        self._inputs = set(model.graph.inputs)  # The names in any other value's shape may be stale.
        self._shapes: dict[ir.Value, Shape | None] = {}
        self._entries: dict[ir.Value, np.ndarray] = {}
        self._constants: constants.Known = {}
        self._numbers = itertools.count()

    def shape(self, value: ir.Value | None) -> Shape | None:
        """None for an unknown rank. A size that follows from nothing is a formula of its own."""
        if value is None or (static := _static(value)) is not None:
            return None if value is None else static
        self._settle(value)
        return self._shapes[value]

    def entries(self, value: ir.Value | None) -> np.ndarray | None:
        """What a short tensor holds in every run: numbers, or objects where there are formulas among them."""
        if value is None or _is_long(value):
            return None
        self._settle(value)
        return self._entries.get(value)

    def listed(self, node: ir.Node, index: int, name: str = "", default: Any = None) -> Any:
        """A list that is an input, or in early opsets the attribute `name`. None where it is not known."""
        if (value := input_at(node, index)) is None:
            return attribute(node, name, default)
        entries = self.entries(value)
        return None if entries is None else entries.ravel().tolist()

    def cuts(self, node: ir.Node, shape: Shape) -> dict[int, tuple[int, Size, int] | None] | None:
        """Reads a Slice: for each axis, the first index, the end and the step, or None where they vary."""
        starts, ends = self.listed(node, 1, "starts"), self.listed(node, 2, "ends")
        count = len(starts or ends or ())
        axes, steps = self.listed(node, 3, "axes", range(count)), self.listed(node, 4, "", [1] * count)
        if not axes or not all(isinstance(at, int) and -len(shape) <= at < len(shape) for at in axes):
            return None
        if any(len(each or ()) != len(axes) for each in (starts, ends, steps)):
            return dict.fromkeys(at % len(shape) for at in axes)
        ranges = zip(axes, starts, ends, steps, strict=True)
        return {at % len(shape): _cut(shape[at], *bounds) for at, *bounds in ranges}

    def sketch(self, node: ir.Node) -> Sequence[Sketch]:
        """The shapes of a node's outputs, once those of its inputs are settled."""
        shapes = [self.shape(value) for value in node.inputs]
        if runtime_ops.is_runtime_op(node):
            return list(map(runtime_ops.output_shapes(node, shapes).get, range(len(node.outputs))))
        if node.domain != "" and not is_op(node, "FusedConv", domain=runtime_ops.FUSED_DOMAIN):
            return []
        if rule := _RULES.get(node.op_type):
            return [rule(self, node, *shapes)]
        # onnx carries named sizes through every other op.
        formulas = list({size: 0 for shape in shapes for size in shape or () if isinstance(size, Formula)})
        names: dict[Any, Any] = {size: f"size{at}" for at, size in enumerate(formulas)}
        named = [None if shape is None else ir.Shape([names.get(s, s) for s in shape]) for shape in shapes]
        data = [None if arithmetic.is_partial(a := self.entries(value)) else a for value in node.inputs]
        sizes = {name: size for size, name in names.items()}
        return [
            None if shape is None else [s if isinstance(s, int) else sizes.get(s.value) for s in shape]
            for _, shape in inference.ask_onnx(node, self._version, named, data)
        ]

    def _settle(self, value: ir.Value) -> None:
        pending = [value]  # A stack of our own: a chain can be as deep as the network.
        while pending:
            top, node = pending[-1], pending[-1].producer()
            if top in self._shapes or self._is_plain(top):
                pending.pop()
            elif node is None or any(subgraphs(node)):
                self._record(top, None)
            elif unsettled := [x for x in node.inputs if x is not None and x not in self._shapes]:
                pending += unsettled
            else:
                self._derive(node)

    def _is_plain(self, value: ir.Value) -> bool:
        """Settles a value that needs no formula."""
        if (shape := _static(value)) is None:
            return False
        array = None if _is_long(value) else constants.partial(value, self._constants)
        if array is not None and not arithmetic.is_partial(array):
            self._entries[value] = array
        elif not _is_long(value) and is_op(value.producer(), "Shape", *arithmetic.OPS):
            return False
        self._shapes[value] = shape
        return True

    def _derive(self, node: ir.Node) -> None:
        sketches: Sequence[Sketch] = ()
        with contextlib.suppress(*_MALFORMED):  # The runtime has the last word on such a node.
            results = self._evaluate(node)
            for output, array in zip(node.outputs, results, strict=False):
                if array.size <= _MAX_ENTRIES and output.dtype is not None:
                    has_formulas = any(isinstance(entry, Formula) for entry in array.flat)
                    self._entries[output] = array if has_formulas else array.astype(output.dtype.numpy())
            sketches = [array.shape for array in results]
        with contextlib.suppress(*_MALFORMED):
            sketches = sketches or self.sketch(node)
        for index, output in enumerate(node.outputs):
            if output not in self._shapes:
                self._record(output, sketches[index] if index < len(sketches) else None)

    def _record(self, value: ir.Value, sketch: Sketch) -> None:
        static = static_shape(value)
        if sketch is None or (static is not None and len(static) != len(sketch)):
            sketch = static
        if sketch is None:
            self._shapes[value] = None
            return
        sizes: list[Size] = []
        for axis, size in enumerate(sketch):
            if static is not None and static[axis] is not None:
                size = static[axis]
            name = (
                getattr(value.shape[axis], "value", None) if value.shape and value in self._inputs else None
            )
            sizes.append(Formula.named(name or f"\0{next(self._numbers)}") if size is None else size)
        self._shapes[value] = tuple(sizes)

    def _evaluate(self, node: ir.Node) -> list[np.ndarray]:
        if is_op(node, "Shape") and (shape := self.shape(node.inputs[0])) is not None:
            return [np.array(shape[attribute(node, "start") : attribute(node, "end")], object)]
        given = node.inputs[:1] if node.op_type == "CastLike" else node.inputs
        operands: list[Any] = [self.entries(value) for value in given]
        is_lost = any(array is None and x is not None for array, x in zip(operands, given, strict=True))
        if is_lost or not is_op(node, *arithmetic.OPS):
            return []
        if not any(map(arithmetic.is_partial, operands)):
            return arithmetic.evaluate(node, operands)
        dtype = node.outputs[0].dtype
        if node.op_type in ("Cast", "CastLike"):
            return operands if dtype in (*FLOATS, ir.DataType.INT64, ir.DataType.INT32) else []
        if node.op_type in _ON_FORMULAS and not (node.op_type == "Div" and dtype in FLOATS):
            function = np.frompyfunc(_ON_FORMULAS[node.op_type], len(operands), 1)
            return [np.asarray(function(*(array.astype(object) for array in operands)), object)]
        return arithmetic.evaluate(node, operands)


def reshaped(shape: Shape | None, target: Sequence[Size], allows_zero: bool = False) -> list[Size | None]:
    """As Reshape: 0 keeps a size, and -1 takes what is left."""
    kept = [*(shape or ()), *[None] * len(target)]
    sizes = [kept[at] if size == 0 and not allows_zero else size for at, size in enumerate(target)]
    rest = [size for size in sizes if size != -1]
    is_solved = shape is not None and None not in rest
    missing = quotient(product(shape), product(rest)) if is_solved else None  # type: ignore[arg-type]
    return [missing if size == -1 else size for size in sizes]


def slid(size: Size, span: int, stride: int, padding: int) -> Size:
    """The number of places that a window takes."""
    return (size + padding - span) // stride + 1


def slid_over(sides: Sequence[Size], window: Window) -> list[Size]:
    """The output's size on each spatial axis, without `ceil_mode`."""
    rules = map(window.size_rule, range(window.rank))
    return [(side + shift) // stride for side, (shift, stride) in zip(sides, rules, strict=True)]


def _static(value: ir.Value) -> Any:
    shape = static_shape(value)
    return None if shape is None or None in shape else shape


def _is_long(value: ir.Value) -> bool:
    return (shape := _static(value)) is not None and np.prod(shape, dtype=float) > _MAX_ENTRIES


def _cut(size: Size, start: Size, end: Size, step: Size) -> tuple[int, Size, int] | None:
    if not isinstance(start, int) or not isinstance(step, int) or step < 1:
        return None
    if isinstance(size, int):
        return slice(start, end, step).indices(size) if isinstance(end, int) else None
    if isinstance(end, int):
        end = size if end >= ENDLESS else size + end if end < 0 else end
    dropped = size - end
    return (start, size - max(dropped, 0), step) if start >= 0 and isinstance(dropped, int) else None


def _divide(size: Size, divisor: Size) -> Size:
    if (exact := quotient(size, divisor)) is not None:
        return exact
    # Div rounds towards zero. A size that grows is negative only for an image that no window fits.
    if (
        not isinstance(divisor, int)
        or divisor < 1
        or not (size >= 0 if isinstance(size, int) else size.grows)
    ):
        raise ValueError("the quotient has no formula")
    return size // divisor


def _equal(one: Size, other: Size) -> bool:
    gap = one - other
    if isinstance(gap, Formula) and not any(isinstance(g, Formula) and g.is_positive for g in (gap, 0 - gap)):
        raise ValueError("that depends on the run")
    return gap == 0


_ON_FORMULAS: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Div": _divide,
    "Equal": _equal,
    "Mul": operator.mul,
    "Sub": operator.sub,
    "Where": lambda condition, one, other: one if condition else other,
}


def _concat(_: Sizes, node: ir.Node, *parts: Shape) -> Sketch:
    axis, sizes = attribute(node, "axis"), list(parts[0])
    sizes[axis] = sum(part[axis] for part in parts)
    return sizes


def _expand(sizes: Sizes, node: ir.Node, x: Shape, _: Shape) -> Sketch:
    pairs = itertools.zip_longest(x[::-1], sizes.listed(node, 1)[::-1], fillvalue=1)
    return [other if one == 1 else one if other in (1, one) else None for one, other in pairs][::-1]


def _flatten(_: Sizes, node: ir.Node, x: Shape) -> Sketch:
    axis = attribute(node, "axis", 1)
    return [product(x[:axis]), product(x[axis:])]


def _pad(sizes: Sizes, node: ir.Node, x: Shape, *_: Shape) -> Sketch:
    pads, axes, result = sizes.listed(node, 1, "pads"), sizes.listed(node, 3, "", range(len(x))), list(x)
    for at, axis in enumerate(axes):
        result[axis] += pads[at] + pads[len(axes) + at]
    return result


def _range(sizes: Sizes, node: ir.Node, *_: Shape) -> Sketch:
    (start,), (limit,), (step,) = (sizes.listed(node, index) for index in range(3))
    return [_divide(limit - start + step - 1, int(step))] if step >= 1 and step == int(step) else None


def _resize(sizes: Sizes, node: ir.Node, x: Shape, *_: Shape) -> Sketch:
    if "axes" in node.attributes or attribute(node, "keep_aspect_ratio_policy", "stretch") != "stretch":
        return None
    if input_at(node, 3) is not None:
        return sizes.listed(node, 3)
    return [size * int(n) if n == int(n) else None for size, n in zip(x, sizes.listed(node, 2), strict=True)]


def _slice(sizes: Sizes, node: ir.Node, x: Shape, *_: Shape) -> Sketch:
    cuts, result = sizes.cuts(node, x), list[Any](x)
    for axis, cut in (cuts or {}).items():
        result[axis] = cut and slid(cut[1] - cut[0], 1, cut[2], 0)
    return None if cuts is None else result


def _transposed(_: Sizes, node: ir.Node, x: Shape, weight: Shape, *__: Shape) -> Sketch:
    if "output_shape" in node.attributes or (window := read_window(node)).same:
        return None
    extra, rank = attribute(node, "output_padding", [0] * window.rank), window.rank
    grown = [window.spans[a] + extra[a] - sum(window.pads[a::rank]) for a in range(rank)]
    sizes = [(x[2 + a] - 1) * window.strides[a] + grown[a] for a in range(rank)]
    return [x[0], weight[1] * attribute(node, "group", 1), *sizes]


def _windowed(_: Sizes, node: ir.Node, x: Shape, weight: Shape | None = None, *__: Shape) -> Sketch:
    window = read_window(node)
    if window.ceil_mode or (window.same and max(window.dilations) > 1):
        return [x[0], *[None] * (1 + window.rank)]
    return [x[0], weight[0] if weight else x[1], *slid_over(x[2:], window)]


# Each takes the sizes, the node and its inputs' shapes. It may raise where one of those is not known.
_RULES: dict[str, Callable[..., Sketch]] = {
    **dict.fromkeys(("AveragePool", "Conv", "DeformConv", "FusedConv", "LpPool", "MaxPool"), _windowed),
    "Concat": _concat,
    "ConstantOfShape": lambda sizes, node, _: sizes.listed(node, 0),
    "ConvTranspose": _transposed,
    "Expand": _expand,
    "Flatten": _flatten,
    "Pad": _pad,
    "Range": _range,
    "Reshape": lambda sizes, node, x, _: reshaped(x, sizes.listed(node, 1), attribute(node, "allowzero")),
    "Resize": _resize,
    "Slice": _slice,
    "Tile": lambda sizes, node, x, _: [a * b for a, b in zip(x, sizes.listed(node, 1), strict=True)],
}
