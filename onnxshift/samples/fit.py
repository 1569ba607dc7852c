"""Turns arrays as people save them into feeds that a model accepts, or says what is wrong with them."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxshift.errors import OnnxShiftError
from onnxshift.graph.read import is_op, static_dim

Feeds = dict[str, Any]
_BATCH_NAME = re.compile(r"batch|^(n|b|bs)$", re.IGNORECASE)


def dim_names(value: ir.Value) -> list[str | None]:
    """Some exporters call every unknown dimension `?`, which ties no two together."""
    names = (None if isinstance(dim, int) else dim.value for dim in value.shape or ())
    return [None if name in ("?", "None", "-1") else name for name in names]


def fit(inputs: Sequence[ir.Value], given: Mapping[str, Any], name: str) -> list[Feeds]:
    """The runs that `given` holds: several where samples are stacked. `name` is what errors call it."""
    wanted = [str(value.name) for value in inputs]
    if set(given) != set(wanted):
        raise OnnxShiftError(f"{name} holds {list(given)}, but the model's inputs are {wanted}")
    batched = {value for value in inputs if _has_batch_axis(value)}
    batch_names = {dim_names(value)[0] for value in batched} - {None}
    batched |= {value for value in inputs if batch_names.intersection(dim_names(value)[:1])}
    # A list of boxes, for one, refers to the images of a batch by index, so that batch must stay whole.
    may_part = all(
        value in batched or (value.shape is not None and not any(dim_names(value))) for value in inputs
    )
    pieces = {}
    for key, value in zip(wanted, inputs, strict=True):
        where = f"in {name}, {key!r}"
        if isinstance(value.type, ir.TensorType):
            array = _typed(given[key], value.type.dtype, where)
            pieces[key] = _pieces(array, value, value in batched, may_part, where)
        else:
            pieces[key] = [given[key]]
    counts = {key: len(parts) for key, parts in pieces.items()}
    if len(set(counts.values()) - {1}) > 1:
        raise OnnxShiftError(f"in {name}, the inputs hold different numbers of samples: {counts}")
    runs = range(max(counts.values(), default=1))
    return [{key: parts[run % len(parts)] for key, parts in pieces.items()} for run in runs]


def _has_batch_axis(value: ir.Value) -> bool:
    if value.shape is None or len(value.shape) < 2:
        return False
    return (
        len(value.shape) >= 4
        or static_dim(value, 0) == 1
        or bool(_BATCH_NAME.search(dim_names(value)[0] or ""))
        or any(use.idx == 0 and is_op(use.node, "Conv") for use in value.uses())
    )


def _typed(given: Any, kind: ir.DataType, where: str) -> np.ndarray:
    """Any float type stands for any other, and whole numbers for any integer type that holds them."""
    try:
        array = np.asarray(given.numpy() if hasattr(given, "numpy") else given)  # A tensor or an OrtValue.
    except (ValueError, TypeError, RuntimeError) as error:
        raise OnnxShiftError(f"{where} is not an array: {error}") from None
    if kind == ir.DataType.STRING:
        return array.astype(object)
    dtype = kind.numpy()
    mismatch = f"{where} is of type {array.dtype}, but the model takes {dtype}"
    if not np.can_cast(array.dtype, np.longdouble) and array.dtype != dtype:
        raise OnnxShiftError(mismatch)
    if kind.is_floating_point() and array.dtype.kind in "iu" and array.ndim and hasattr(given, "shape"):
        raise OnnxShiftError(f"{mismatch}: convert it, and normalize it as the model expects")
    if not (finite := np.isfinite(array)).all():
        place = np.argwhere(~finite)[0].tolist()
        cause = "NaN" if np.isnan(array[tuple(place)]) else "an infinity"
        raise OnnxShiftError(f"{where} holds {cause} at {place}")
    with np.errstate(all="ignore"):
        cast = array.astype(dtype, copy=False)
    if cast is not array and not (np.isfinite(cast) if kind.is_floating_point() else cast == array).all():
        raise OnnxShiftError(f"{mismatch}, which cannot hold its values")
    return cast


def _pieces(array: np.ndarray, value: ir.Value, is_batched: bool, may_part: bool, where: str) -> list[Any]:
    if value.shape is None:
        return [array]
    sizes = [static_dim(value, axis) for axis in range(len(value.shape))]

    def fits(shape: tuple[int, ...]) -> bool:
        pairs = list(zip(sizes, shape, strict=False))[is_batched:]
        return len(shape) == len(sizes) and all(size in (None, found) for size, found in pairs)

    if fits(array.shape):
        stack = array[None]
    elif is_batched and fits((1, *array.shape)):
        stack = array[None, None]
    elif array.ndim and fits(array.shape[1:]):
        stack = array
    else:
        is_last = array.ndim == 4 and fits(np.moveaxis(array, -1, 1).shape)
        advice = ": its channels are last, and must come before the height" * is_last
        raise OnnxShiftError(
            f"{where} has shape {list(array.shape)}, but the model takes {value.shape}{advice}"
        )
    if not len(stack) or (is_batched and not array.size):
        raise OnnxShiftError(f"{where} is empty: its shape is {list(array.shape)}")
    parts = [stack[index, ...] for index in range(len(stack))]
    if not is_batched or (sizes[0] is None and not may_part):
        return parts
    size = sizes[0] or 1
    batches = (part[start : start + size] for part in parts for start in range(0, len(part), size))
    # A fixed batch that the data does not fill is filled with copies.
    return [each if len(each) == size else np.resize(each, (size, *each.shape[1:])) for each in batches]
