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
    finite = np.isfinite(expected)
    if not np.array_equal(got[~finite], expected[~finite], equal_nan=True):
        return math.inf
    got, expected = got[finite].astype(np.float64), expected[finite].astype(np.float64)
    if not np.isfinite(got).all():
        return math.inf
    difference, size = float(np.linalg.norm(got - expected)), float(np.linalg.norm(expected))
    return difference / size if size else difference
