"""Recognizes the weights of a depthwise convolution as one separable filter, scaled for each channel."""

import functools
import math
from dataclasses import dataclass

import numpy as np

# A tiny tap hardly counts in a norm, but an output may read nothing else. A computed tail is this far off.
_TAP_ROUNDINGS = 64


@dataclass(frozen=True)
class Filter:
    """`weights[c] = scale[c] * outer(*taps)`. The taps are float32, as attributes are; no scale means 1."""

    taps: list[np.ndarray]
    scale: np.ndarray | None

    @property
    def kernel(self) -> list[int]:
        return [len(taps) for taps in self.taps]

    def then(self, other: "Filter") -> "Filter":
        """The filter of a separable pair: on each axis, one of the two has a single tap."""
        scales = [scale for scale in (self.scale, other.scale) if scale is not None]
        taps = [mine * theirs for mine, theirs in zip(self.taps, other.taps, strict=True)]
        return Filter(taps, functools.reduce(np.multiply, scales) if scales else None)


def factor(weights: np.ndarray, tolerance: float | None = None) -> Filter | None:
    """Factors `[C, kernel...]` weights, or returns None if any channel is further off than rounding.

    `tolerance` is a relative L2 error, and so bounds the error of the convolution's result.
    """
    if not np.isfinite(weights).all() or not weights.any():
        return None
    precision = np.finfo(weights.dtype)
    tap_tolerance = _TAP_ROUNDINGS * float(precision.eps) if tolerance is None else None
    if tolerance is None:
        tolerance = float(precision.eps) * (1 if weights.dtype == np.float16 else 4)
    rows = weights.reshape(len(weights), -1).astype(np.float64)
    underflow = float(precision.smallest_subnormal) * math.sqrt(rows.shape[1])
    with np.errstate(all="ignore"):
        allowed = tolerance * np.linalg.norm(rows, axis=1) + underflow
        binomial = [_binomial(size) for size in weights.shape[1:]]
        fitted, gain = _fit(rows, weights.shape[1:])
        # The plainest description that holds wins: exact taps before fitted ones, and no scale before one.
        candidates = (
            (binomial, False),
            ([fitted[0] * gain, *fitted[1:]], False),
            (binomial, True),
            (fitted, True),
        )
        for taps, scaled in candidates:
            taps = [axis.astype(np.float32) for axis in taps]
            flat = functools.reduce(np.multiply.outer, taps, np.ones(1)).ravel()
            scale = (rows @ flat / (flat @ flat) if scaled else np.ones(len(rows))).astype(weights.dtype)
            fit = np.outer(scale, flat)
            each_fits = tap_tolerance is None or np.allclose(fit, rows, tap_tolerance, underflow)
            if each_fits and (np.linalg.norm(rows - fit, axis=1) <= allowed).all():
                return Filter(taps, scale if scaled else None)
    return None


def _binomial(size: int) -> np.ndarray:
    return np.array([math.comb(size - 1, i) / 2 ** (size - 1) for i in range(size)])


def _fit(rows: np.ndarray, kernel: tuple[int, ...]) -> tuple[list[np.ndarray], float]:
    """Returns the lines through the largest weight, scaled to 1 there, and that weight."""
    channel, peak = np.unravel_index(np.abs(rows).argmax(), rows.shape)
    largest = rows[channel].reshape(kernel)
    at = np.unravel_index(peak, kernel)
    lines = [largest[(*at[:axis], slice(None), *at[axis + 1 :])] for axis in range(len(kernel))]
    return [line / largest[at] for line in lines], float(largest[at])
