"""The standard ops from which exporters build constants, in numpy.

onnx's evaluator takes a millisecond a node, and a legacy export has thousands of these. DequantizeLinear is
left out, because a quantized weight must stay one.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxshift.graph.read import FLOATS, attribute

_MAX_ELEMENTS = 1 << 26
_CAST_TYPES = (*FLOATS, ir.DataType.INT64, ir.DataType.INT32, ir.DataType.BOOL)
# These only move their first operand's entries, so some of those may be unknown sizes.
_MOVES = ("Concat", "Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze")


def evaluate(node: ir.Node, operands: Sequence[np.ndarray | None]) -> list[np.ndarray]:
    """Returns the outputs, or none where they are not known. A malformed or huge node raises."""
    if node.op_type == "Cast" and attribute(node, "to") == ir.DataType.INT64 and is_partial(operands[0]):
        return [np.asarray(operands[0])]
    moved = len(operands) if node.op_type == "Concat" else int(node.op_type in _MOVES)
    if any(map(is_partial, operands[moved:])):
        return []
    with np.errstate(all="ignore"):
        results = OPS[node.op_type](node, *operands)
    return [settled(np.asarray(result)) for result in (results if isinstance(results, list) else [results])]


def is_partial(array: np.ndarray | None) -> bool:
    return array is not None and array.dtype == object


def settled(array: np.ndarray) -> np.ndarray:
    """Sizes that are all known are plain integers."""
    is_whole = is_partial(array) and all(isinstance(size, int) for size in array.flat)
    return array.astype(np.int64) if is_whole else array


def range_length(start: Any, limit: Any, step: Any) -> int | None:
    """None where it depends on the precision of the division, which differs between runtimes."""
    with np.errstate(all="ignore"):
        span = limit - start
        ratios = [(np.float64(limit) - start) / step, np.float64(span) / step, span / step]
        counts = {max(np.ceil(ratio).item(), 0) for ratio in ratios}
    return int(count) if len(counts) == 1 and math.isfinite(count := counts.pop()) else None


def _checked(shape: Any) -> tuple[int, ...]:
    """Results are sized before any memory is taken for them."""
    sizes = tuple(map(int, shape))
    if math.prod(sizes) > _MAX_ELEMENTS:
        raise ValueError("the constant is too large")
    return sizes


def _elementwise(function: Callable[..., Any]) -> Callable[..., Any]:
    def apply(_: ir.Node, *operands: np.ndarray) -> Any:
        _checked(np.broadcast_shapes(*(operand.shape for operand in operands)))
        return function(*operands)

    return apply


def _list(node: ir.Node, name: str, operand: np.ndarray | None) -> Any:
    """A list that later opsets take as an input."""
    return attribute(node, name) if operand is None else operand.ravel().tolist()


def _cast(x: np.ndarray, to: Any) -> np.ndarray:
    if to not in _CAST_TYPES or x.dtype.kind not in "fiub":
        raise TypeError("numpy does not round these types as ONNX does")
    return x.astype(ir.DataType(to).numpy())


def _divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return a / b if a.dtype.kind not in "iu" else (a - np.fmod(a, b)) // b


def _clip(node: ir.Node, x: np.ndarray, low: Any = None, high: Any = None) -> np.ndarray:
    for bound, name, limit in ((low, "min", np.maximum), (high, "max", np.minimum)):
        bound = attribute(node, name) if bound is None else bound.item()
        x = x if bound is None else limit(x, np.array(bound, x.dtype))
    return x


def _concat(node: ir.Node, *parts: np.ndarray) -> np.ndarray:
    _checked([sum(part.size for part in parts)])
    return np.concatenate(parts, attribute(node, "axis"))


def _fill(node: ir.Node, shape: np.ndarray) -> np.ndarray:
    value = attribute(node, "value")
    return np.broadcast_to(np.float32(0) if value is None else value.numpy().reshape(()), _checked(shape))


def _flatten(node: ir.Node, x: np.ndarray) -> np.ndarray:
    axis = attribute(node, "axis", 1)
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def _gather(node: ir.Node, x: np.ndarray, indices: np.ndarray) -> np.ndarray:
    axis = attribute(node, "axis", 0)
    _checked([x.size // x.shape[axis], indices.size])
    return np.asarray(x.take(indices, axis), x.dtype)


def _range(_: ir.Node, start: np.ndarray, limit: np.ndarray, step: np.ndarray) -> np.ndarray:
    if (length := range_length(start, limit, step)) is None:
        raise ValueError("its length depends on the rounding")
    (count,) = _checked([length])
    steps = np.full(count, step.item(), start.dtype)
    steps[:1] = start.item()
    return steps.cumsum(dtype=start.dtype)  # The runtime adds up its steps too, with their rounding.


def _reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    def reduce(node: ir.Node, x: np.ndarray, axes: np.ndarray | None = None) -> Any:
        chosen = tuple(_list(node, "axes", axes) or ())
        if not chosen and attribute(node, "noop_with_empty_axes"):
            return x
        return function(x, chosen or None, x.dtype, keepdims=bool(attribute(node, "keepdims", 1)))

    return reduce


def _reshape(node: ir.Node, x: np.ndarray, shape: np.ndarray) -> np.ndarray:
    keeps = not attribute(node, "allowzero")
    return x.reshape([x.shape[axis] if keeps and size == 0 else size for axis, size in enumerate(shape)])


def _scatter(node: ir.Node, x: np.ndarray, indices: np.ndarray, updates: np.ndarray) -> np.ndarray:
    if x.ndim != 1 or attribute(node, "reduction", "none") != "none":
        raise ValueError("only a list is scattered")
    result = x.copy()
    result[indices] = updates
    return result


def _slice(node: ir.Node, x: np.ndarray, *operands: np.ndarray | None) -> np.ndarray:
    names, index = ("starts", "ends", "axes", "steps"), [slice(None)] * x.ndim
    starts, ends, axes, steps = map(functools.partial(_list, node), names, (*operands, *[None] * 4))
    axes, steps = axes or range(len(starts)), steps or [1] * len(starts)
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
        if step < 0 and end >= 2**31 - 1:
            raise ValueError("the runtime reads this end as the other one")
        index[axis] = slice(max(start, -x.shape[axis]), end, step)
    return x[tuple(index)]


def _split(node: ir.Node, x: np.ndarray, sizes: np.ndarray | None = None) -> list[np.ndarray]:
    axis, count = attribute(node, "axis", 0), len(node.outputs)
    lengths = _list(node, "split", sizes) or [-(-x.shape[axis] // count)] * count
    return np.split(x, np.cumsum(lengths[:-1], dtype=int), axis)


def _tile(_: ir.Node, x: np.ndarray, repeats: np.ndarray) -> np.ndarray:
    _checked([*x.shape, *repeats])
    return np.tile(x, repeats)


_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "Abs": np.abs, "Add": np.add, "Ceil": np.ceil, "Div": _divide, "Equal": np.equal, "Floor": np.floor,
    "Exp": np.exp, "Greater": np.greater, "Less": np.less, "Mul": np.multiply, "Neg": np.negative,
    "Not": np.logical_not, "Reciprocal": np.reciprocal, "Sqrt": np.sqrt, "Sub": np.subtract,
    "Where": np.where,
    "Max": lambda *operands: functools.reduce(np.maximum, operands),
    "Min": lambda *operands: functools.reduce(np.minimum, operands),
    "Pow": lambda x, y: np.power(x, y).astype(x.dtype),
}  # fmt: skip

# Each takes the node and then its operands.
OPS: dict[str, Callable[..., Any]] = {
    **{op_type: _elementwise(function) for op_type, function in _ELEMENTWISE.items()},
    "Cast": lambda node, x: _cast(x, attribute(node, "to")),
    "CastLike": lambda node, x: _cast(x, node.inputs[1].dtype),
    "Clip": _clip,
    "Concat": _concat,
    "ConstantOfShape": _fill,
    "Expand": lambda _, x, shape: np.broadcast_to(x, _checked(np.broadcast_shapes(x.shape, tuple(shape)))),
    "Flatten": _flatten,
    "Gather": _gather,
    "Identity": lambda _, x: x,
    "Mod": lambda node, a, b: _elementwise(np.fmod if attribute(node, "fmod") else np.mod)(node, a, b),
    "Range": _range,
    "ReduceProd": _reduction(np.prod),
    "ReduceSum": _reduction(np.sum),
    "Reshape": _reshape,
    "ScatterElements": _scatter,
    "Slice": _slice,
    "Split": _split,
    "Squeeze": lambda node, x, axes=None: x.squeeze(tuple(_list(node, "axes", axes) or ()) or None),
    "Tile": _tile,
    "Transpose": lambda node, x: x.transpose(attribute(node, "perm")),
    "Unsqueeze": lambda node, x, axes=None: np.expand_dims(x, tuple(_list(node, "axes", axes))),
}
