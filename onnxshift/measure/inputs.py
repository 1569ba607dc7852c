"""Random input that a model will accept, whatever its types and dynamic dimensions."""

import contextlib
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxshift.errors import Declined, OnnxShiftError
from onnxshift.graph.read import attribute, is_op, static_dim
from onnxshift.graph.window import read_window
from onnxshift.samples import Feeds
from onnxshift.samples.fit import dim_names
from onnxshift.samples.image_input import fed_inputs

_BOXES = 16
_MAX_ELEMENTS = 1 << 32
_FORMULA = re.compile(r"[-+*/(]")


@dataclass(frozen=True)
class Sizes:
    """What the user chose: whole shapes by input name, and dynamic dimensions by their own names.

    A model's only input may go by the empty name.
    """

    shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    dims: Mapping[str, int] = field(default_factory=dict)

    def checked(self, model: ir.Model) -> "Sizes":
        """Returns the same sizes with every input named, if they fit the model."""
        inputs = {str(value.name): value for value in fed_inputs(model)}
        only = next(iter(inputs)) if len(inputs) == 1 else ""
        shapes = {name or only: shape for name, shape in self.shapes.items()}
        for name, shape in shapes.items():
            if name not in inputs:
                cause = f"the model has no input {name!r}" if name else "a shape needs its input's name"
                raise OnnxShiftError(f"{cause}: it has {list(inputs)}")
            declared = inputs[name].shape
            fixed = [static_dim(inputs[name], axis) for axis in range(len(shape))]
            if declared is not None and (
                len(declared) != len(shape)
                or any(a not in (None, b) for a, b in zip(fixed, shape, strict=True))
            ):
                raise OnnxShiftError(
                    f"the input {name!r} has shape {declared}, so it cannot be {list(shape)}"
                )
        known = sorted({name for value in inputs.values() for name in dim_names(value) if name})
        for name in self.dims.keys() - known:
            raise OnnxShiftError(f"the model has no dynamic dimension {name!r}: it has {known or 'none'}")
        return Sizes(shapes, self.dims)

    def pinned(self, model: ir.Model) -> ir.Model:
        """Writes these checked sizes into the model's inputs, so that sample data is cut to them."""
        for value in fed_inputs(model):
            if chosen := self.shapes.get(str(value.name)):
                value.shape = ir.Shape(chosen)
            elif value.shape is not None:
                value.shape = ir.Shape([self.dims.get(str(dim), dim) for dim in value.shape])
        return model


def random_inputs(model: ir.Model, sizes: Sizes, batch: int, side: int, skew: int = 0) -> Feeds:
    """A dynamic axis that `sizes` leaves open is `batch` if it is first, else `side + skew * axis`."""
    inputs, dims, rng = fed_inputs(model), dict(sizes.dims), np.random.default_rng(0)
    for value in inputs:
        chosen = zip(dim_names(value), sizes.shapes.get(str(value.name), ()), strict=False)
        dims |= {name: size for name, size in chosen if name}
    shapes: dict[ir.Value, tuple[int, ...]] = {}
    for value in inputs:
        names = dim_names(value) if value.shape is not None else [None] * _likely_rank(value)
        shape = []
        for axis, name in enumerate(names):
            guess = (
                _field_size(value, axis, shapes) or _channels(value, axis, len(names)) or side + skew * axis
            )
            if axis == 0:
                guess = _BOXES if _roi_input(value) in (1, 2) else batch
            if (fixed := static_dim(value, axis)) is not None:
                shape.append(fixed)
            elif name:
                shape.append(dims.setdefault(name, _solve(name, dims) or guess))
            else:
                shape.append(guess)
        shapes[value] = tuple(sizes.shapes.get(str(value.name), shape))
        if math.prod(shapes[value]) > _MAX_ELEMENTS:
            raise OnnxShiftError(
                f"the input {value.name!r} would have over 2^32 elements: {list(shapes[value])}"
            )
    return {str(value.name): _random(value, value.type, shape, rng) for value, shape in shapes.items()}


def describe(feeds: Feeds) -> str:
    return ", ".join(f"{name} {list(np.shape(array))}" for name, array in feeds.items()) or "no input"


def _solve(name: str, dims: Mapping[str, int]) -> int | None:
    """torch names a dependent dimension by its formula, such as `(height - 1)//2 + 1`."""
    if not _FORMULA.search(name) or "**" in name:
        return None
    try:
        size = ir.SymbolicDim(name).evaluate(dims)
    except ValueError:
        return None
    return size if isinstance(size, int) and size > 0 else None


def _convolutions(value: ir.Value) -> list[ir.Node]:
    return [use.node for use in value.uses() if use.idx == 0 and is_op(use.node, "Conv", "DeformConv")]


def _likely_rank(value: ir.Value) -> int:
    weights = (conv.inputs[1] for conv in _convolutions(value))
    return next((len(weight.shape) for weight in weights if weight and weight.shape), 4)


def _channels(value: ir.Value, axis: int, rank: int) -> int | None:
    if axis != 1:
        return None
    for conv in _convolutions(value):
        if per_group := static_dim(conv.inputs[1], 1):
            return per_group * attribute(conv, "group", 1)
    return 3 if rank > 3 and static_dim(value, -1) is None else None


def _field_size(value: ir.Value, axis: int, shapes: Mapping[Any, tuple[int, ...]]) -> int | None:
    """A DeformConv's offset and mask are as large as its output."""
    for node, index in value.uses():
        if node.op_type != "DeformConv" or index not in (2, 4) or node.inputs[0] not in shapes:
            continue
        x = shapes[node.inputs[0]]
        at = axis - 2 + attribute(node, "channels_last", 0)
        with contextlib.suppress(Declined):
            if 0 <= at < (window := read_window(node)).rank:
                return window.output_size(at, x[axis]) or 1
    return None


def _roi_input(value: ir.Value, hops: int = 3) -> int | None:
    """Which input of a RoI op the value is. Exporters first cut boxes into corners and batch indices."""
    for node, index in value.uses():
        if "roi" in node.op_type.lower():
            return index
        if hops and index == 0 and is_op(node, "Gather", "Slice", "Split", "Cast"):
            found = {_roi_input(part, hops - 1) for part in node.outputs}
            if 1 in found:
                return 1
    return None


def _random(value: ir.Value, kind: Any, shape: tuple[int, ...], rng: np.random.Generator) -> Any:
    if isinstance(kind, ir.SequenceType):
        return [_random(value, kind.elem_type, shape, rng)]
    if isinstance(kind, ir.OptionalType):
        return _random(value, kind.elem_type, shape, rng)
    if not isinstance(kind, ir.TensorType):
        raise OnnxShiftError(f"there is no random input for {value.name!r}, of type {kind}")
    dtype = kind.dtype.numpy()
    if kind.dtype == ir.DataType.STRING:
        return np.full(shape, "text", object)
    if _roi_input(value) == 1 and shape[-1:] in ((4,), (5,)):
        corners = rng.uniform(0, 12, (*shape[:-1], 2))
        boxes = [np.zeros((*shape[:-1], shape[-1] - 4)), corners, corners + rng.uniform(2, 24, corners.shape)]
        return np.concatenate(boxes, -1).astype(dtype)
    if math.prod(shape) == 1 and _roi_input(value) is None:  # A count, a scale, a threshold or a switch.
        return np.full(shape, 0.5 if kind.dtype.is_floating_point() else 1, dtype)
    if kind.dtype.is_floating_point():
        return rng.standard_normal(shape, np.float32).astype(dtype, copy=False)
    if dtype.kind in "iu" and dtype.itemsize == 1:  # Pixels.
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    # Wider integers are mostly indices and attention masks, for which 0 and 1 are valid.
    return rng.integers(0, 2 if _roi_input(value) is None else 1, shape).astype(dtype)
