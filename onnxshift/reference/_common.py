"""What the numpy kernels share."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from onnxshift.spec.op import ActivatedOp, Op

# Elements in a working block: it stays in cache, and memory does not grow with the kernel's area.
BLOCK = 2**17


def evaluate(
    spec: type[Op],
    compute: Callable[..., None],
    inputs: Sequence[np.ndarray | None],
    attributes: Mapping[str, Any],
) -> np.ndarray:
    """Checks a call, and has `compute(op, y, *inputs)` fill the output."""
    given: list[Any] = [
        None if array is None or np.shape(array) == (0,) else np.asarray(array) for array in inputs
    ]
    spec.check_presence([array is not None for array in given])
    given += [None] * (len(spec.INPUTS) - len(given))
    dtype = spec.output_type([None if array is None else array.dtype for array in given])
    op = spec.create(attributes, given[0].ndim - 2)
    op.check_type(given[0].dtype)
    shape: Any = op.output_shape(*(None if array is None else array.shape for array in given))
    y = np.empty(shape, dtype)
    with np.errstate(all="ignore"):
        compute(op, y, *given)
    return y


def activate(op: ActivatedOp, y: np.ndarray) -> np.ndarray:
    if op.activation == "relu":
        return np.maximum(y, 0)
    if op.activation == "leaky_relu":
        return np.where(y < 0, op.alpha * y, y)
    if op.activation == "clip":
        return np.minimum(np.maximum(y, op.alpha), op.beta)
    return y


def blocks(count: int, cost: int, least: int = 1) -> list[slice]:
    """Cuts `count` items of `cost` elements each into runs of about BLOCK elements."""
    step = max(BLOCK // cost, least)
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]
