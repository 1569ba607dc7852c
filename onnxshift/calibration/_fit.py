"""The least-squares fit of one layer. Arrays are `[groups, rows, columns]`, and a row is one position."""

import numpy as np

# The penalty on changing a weight: a floor, and a part that grows as the positions for each unknown get few.
# The floor keeps a layer from undoing the blur in full, which would bring the jitter back.
_PENALTY, _PENALTY_WHEN_FEW = 0.4, 4.0
# A penalized fit is flatter than its target. This much of the gap in spread is closed, as a power.
_SPREAD_POWER = 0.25
_MAX_GAIN = 2.5
_TINY = 1e-20


def fit(
    weights: np.ndarray, x: np.ndarray, y: np.ndarray, rest: np.ndarray, positions: int, has_bias: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Returns weights near the given ones, and a shift, for which `x @ weights + rest + shift` is near `y`.

    The rows were drawn from that many `positions`. With a bias, each channel's mean is restored exactly.
    """
    x_mean, y_mean, rest_mean = (_mean(each) * has_bias for each in (x, y, rest))
    x, y, rest = np.ascontiguousarray(x - x_mean), y - y_mean, rest - rest_mean
    penalty = _PENALTY + _PENALTY_WHEN_FEW * x.shape[2] / positions
    # A weight that was pruned or masked stays zero.
    weights = weights + _ridge(x, y - rest - x @ weights, penalty) * (weights != 0)
    weights = weights * _gain(x @ weights, y, rest) ** _SPREAD_POWER
    return weights, y_mean - rest_mean - x_mean @ weights


def _ridge(x: np.ndarray, residual: np.ndarray, penalty: float) -> np.ndarray:
    rows, unknowns = x.shape[1:]
    # Scaled halfway to unit variance: a channel that the samples hardly excite must not get a huge weight.
    variance = _mean(x * x)
    scale = np.sqrt((variance + variance.mean(2, keepdims=True)) / 2 + _TINY)
    z = x / scale
    across = z.swapaxes(1, 2)
    gram = across @ z if unknowns <= rows else z @ across  # The smaller of two equivalent systems.
    diagonal = np.arange(gram.shape[1])
    gram[:, diagonal, diagonal] += penalty * rows
    if unknowns <= rows:
        return np.linalg.solve(gram, across @ residual) / scale.swapaxes(1, 2)
    return across @ np.linalg.solve(gram, residual) / scale.swapaxes(1, 2)


def _gain(own: np.ndarray, y: np.ndarray, rest: np.ndarray) -> np.ndarray:
    """For each channel, the `gain` at which `gain * own + rest` has the spread of `y`."""
    power, cross = _mean(own * own), _mean(own * rest)
    damping = 0.01 * power.mean() + _TINY  # A silent channel keeps a gain of 1.
    cross, wanted = (
        cross / (power + damping),
        (_mean(y * y) - _mean(rest * rest) + damping) / (power + damping),
    )
    return np.clip(np.sqrt(np.maximum(cross * cross + wanted, 0)) - cross, 1 / _MAX_GAIN, _MAX_GAIN)


def _mean(array: np.ndarray) -> np.ndarray:
    return array.mean(1, keepdims=True)
