"""How far one result is from another."""

import math
from typing import Any

import numpy as np


def relative_error(got: Any, expected: Any) -> float:
    """The relative L2 error of an array, or the worst one in a list or dict of them.

    It is infinite when shapes, types, or the places of NaNs and infinities differ. For integers, booleans
    and strings it is the share of elements that differ.
    """
    if isinstance(expected, dict):
        same_keys = list(got) == list(expected)
        return relative_error(list(got.values()), list(expected.values())) if same_keys else math.inf
    if isinstance(expected, list | tuple):
        return max(map(relative_error, got, expected), default=0.0) if len(got) == len(expected) else math.inf
    got, expected = np.asarray(got), np.asarray(expected)
    if got.shape != expected.shape or (got.dtype.kind == "f") != (expected.dtype.kind == "f"):
        return math.inf
    if expected.dtype.kind != "f":
        return float(np.count_nonzero(got != expected)) / max(expected.size, 1)
    if not (finite := np.isfinite(expected)).all():
        if not np.array_equal(got[~finite], expected[~finite], equal_nan=True):
            return math.inf
        got, expected = got[finite], expected[finite]
    if not np.isfinite(got).all():
        return math.inf
    difference, size = _length(np.subtract(got, expected, dtype=np.float64)), _length(expected)
    return difference / size if size else difference


def _length(array: np.ndarray) -> float:
    """`np.linalg.norm` would start BLAS threads, which then spin against the runtime's."""
    return math.sqrt(np.square(array, dtype=np.float64).sum())
