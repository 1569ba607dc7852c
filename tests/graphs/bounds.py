"""Arithmetic in float64 that carries, for each element, how far rounding can move it.

The bounds are worst cases: a sum of n terms, in any order, is within n roundings of the sum of their sizes.
"""

import dataclasses
from collections.abc import Callable

import numpy as np

# One rounding of an accumulator, which is float32 in float16 too. The margin covers errors of errors.
ROUNDING = 1.01 * 2.0**-24
# The runtime's sigmoid, tanh and exponential are rational or polynomial approximations.
APPROXIMATION = 8 * ROUNDING
# A weight may be factored, scaled by the nodes that follow, and multiplied out again.
WEIGHT_ROUNDINGS = 8


@dataclasses.dataclass(frozen=True)
class Bounded:
    """A right result of type `dtype` is within `error` of `value`.

    An infinite error allows anything, and a NaN value asks for any result that is not finite.
    `terms` is the length of the sum that gave the value, which a fused Add would join.
    """

    value: np.ndarray
    error: np.ndarray
    dtype: np.dtype
    terms: int = 0

    @property
    def shape(self) -> tuple[int, ...]:
        return self.value.shape

    @property
    def size(self) -> np.ndarray:
        """The most that each element's magnitude can be."""
        return np.abs(self.value) + self.error

    def moved(self, move: Callable[[np.ndarray], np.ndarray]) -> "Bounded":
        """Applies an op that only copies elements."""
        return Bounded(np.asarray(move(self.value)), np.asarray(move(self.error)), self.dtype, self.terms)

    def finite(self) -> "Bounded":
        """Allows anything for a NaN or an infinity, ahead of an op that may turn one into a number."""
        lost = np.isnan(self.value)
        return Bounded(np.where(lost, 0, self.value), np.where(lost, np.inf, self.error), self.dtype)

    def admits(self, result: np.ndarray) -> np.ndarray:
        """Tells, for each element, whether `result` is right."""
        near = (np.abs(result.astype(np.float64) - self.value) <= self.error) | np.isinf(self.error)
        return np.where(np.isnan(self.value), ~np.isfinite(result), near)


def exact(array: np.ndarray) -> Bounded:
    array = np.asarray(array)
    value = (
        np.where(np.isfinite(array), array.astype(np.float64), np.nan) if array.dtype.kind == "f" else array
    )
    return Bounded(value, np.zeros(array.shape), array.dtype)


def rounded(value, error, size, dtype: np.dtype, stores: int = 1, terms: int = 0) -> Bounded:
    """Adds to `error` that of `stores` roundings to `dtype` and of `terms` in an accumulator, at `size`."""
    if dtype.kind != "f":  # Only a quantized tensor has an error.
        return Bounded(np.asarray(value).astype(dtype), np.zeros(np.shape(value)) + error, dtype)
    limits = np.finfo(dtype)
    relative = stores * float(limits.eps) * 0.505 + terms * ROUNDING
    underflow = (stores + terms) * max(float(limits.smallest_subnormal), 2.0**-126)
    error = error + relative * size + underflow * (size > 0)
    overflows = ~(size + error < float(limits.max))
    value = np.where(overflows & ~np.isnan(value), 0, value)
    return Bounded(value, np.where(overflows, np.inf, error), dtype, terms)


def add(a: Bounded, b: Bounded) -> Bounded:
    # A folded bias is rounded once more.
    return rounded(a.value + b.value, a.error + b.error, a.size + b.size, a.dtype, 2, max(a.terms, b.terms))


def negate(a: Bounded) -> Bounded:
    return dataclasses.replace(a, value=-a.value)


def subtract(a: Bounded, b: Bounded) -> Bounded:
    return add(a, negate(b))


def multiply(a: Bounded, b: Bounded) -> Bounded:
    error = a.size * b.error + np.abs(b.value) * a.error
    product = rounded(a.value * b.value, error, a.size * b.size, a.dtype)
    return dataclasses.replace(product, terms=max(a.terms, b.terms))


def divide(a: Bounded, b: Bounded) -> Bounded:
    b = b.finite()
    least = np.abs(b.value) - b.error
    inverse = np.where(least > 0, 1 / b.value, 0)
    error = np.where(least > 0, b.error * np.abs(inverse) / least, np.inf)
    return multiply(a, rounded(inverse, error, np.abs(inverse) + error, b.dtype))


def monotone(function: Callable, *operands: Bounded, stores: int = 1, absolute: float = 0) -> Bounded:
    """Applies a function that never falls, or never rises. An approximation of it is within `absolute`."""
    parts = [operand.finite() for operand in operands]
    value, low, high = (function(*(x.value + side * x.error for x in parts)) for side in (0, -1, 1))
    lost = function(*(np.where(np.isinf(x.error), np.nan, 1) for x in parts))
    error = np.maximum(np.abs(high - value), np.abs(low - value)) + absolute + 0 * lost
    value = np.nan_to_num(value)
    return rounded(value, error, np.abs(value) + error, parts[0].dtype, stores)


def mean(x: Bounded, axes: tuple[int, ...]) -> Bounded:
    value, error, size = (part.mean(axes, keepdims=True) for part in (x.value, x.error, x.size))
    return rounded(value, error, size, x.dtype, 2, x.value.size // value.size)


def cast(x: Bounded, dtype: np.dtype) -> Bounded:
    if dtype == x.dtype:
        return x
    value = x.value.astype(np.float64)
    if not x.error.any() and np.array_equal(value, value.astype(dtype)):
        return exact(value.astype(dtype))
    return rounded(value, x.error, np.abs(value) + x.error, dtype)


def sigmoid(x: Bounded) -> Bounded:
    return monotone(lambda part: 1 / (1 + np.exp(-part)), x, absolute=APPROXIMATION)


def softmax(x: Bounded, *, axis: int, flattens: bool = False) -> Bounded:
    x, axes = x.finite(), tuple(range(axis % len(x.shape), len(x.shape))) if flattens else axis
    shifted = subtract(x, exact(x.value.max(axes, keepdims=True)))
    value = np.exp(shifted.value) / np.exp(shifted.value).sum(axes, keepdims=True)
    spread = np.expm1(2 * shifted.error.max(axes, keepdims=True))
    error = (value + APPROXIMATION) * spread + APPROXIMATION
    return rounded(value, error, value + error, x.dtype, 4, value.size // np.sum(value, axes).size)
