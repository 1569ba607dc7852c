"""Conv, ConvTranspose and MaxPool, with bounds."""

import math

import numpy as np

from tests.graphs.bounds import ROUNDING, WEIGHT_ROUNDINGS, Bounded, monotone, rounded

# Winograd's F(2x2, 3x3) multiplies sums of taps by sums of the window's pixels. Along one axis, this is how
# often tap i meets pixel j at most. No pixel outside the window enters.
_MEETINGS = np.array([[1, 1, 2], [1, 1, 1], [2, 1, 1]])
_TRANSFORM_ROUNDINGS = 12


def conv(x: Bounded, w: Bounded, bias: Bounded | None = None, *, group=1, kernel_shape=None, **geometry):
    filters, depth, *kernel = w.shape
    if x.shape[1] != depth * group:
        raise ValueError("the channels do not fit the weights")
    values, errors = (_windows(part, kernel, 0, **geometry) for part in (x.value, x.error))
    sizes = np.abs(values) + errors
    terms = depth * math.prod(kernel) + 1

    def apply(weights: np.ndarray, windows: np.ndarray) -> np.ndarray:
        columns = windows.reshape(len(windows), group, terms - 1, -1)
        sums = weights.reshape(group, filters // group, -1) @ columns
        return sums.reshape(len(windows), filters, *windows.shape[-len(kernel) :])

    slack = w.error
    is_dense = group == 1 and set(geometry.get("strides", [1]) + geometry.get("dilations", [1])) == {1}
    if kernel == [3, 3] and is_dense and depth > 1 and w.value.any(axis=(0, 1)).all():
        winograd = (depth + _TRANSFORM_ROUNDINGS) * (_MEETINGS.T @ w.size @ _MEETINGS)
        slack = slack + ROUNDING * np.maximum(winograd - terms * w.size, 0)
    value, size = apply(w.value, values), apply(w.size, sizes)
    error = apply(w.size, errors) + apply(slack, sizes)
    return with_bias(value, error, size, bias, x.dtype, terms)


def conv_transpose(x, w, bias=None, *, strides, pads=None, output_padding=None, auto_pad="", **others):
    """A depthwise one, as a Conv of the input with zeros between its pixels."""
    kernel, rank = np.array(w.shape[2:]), len(strides)
    reach = (kernel - 1) * others.get("dilations", 1)
    crops = np.reshape(pads or [0] * 2 * rank, (2, rank))
    if auto_pad.startswith("SAME"):
        if (total := reach + 1 - strides).min() < 0:
            raise ValueError("versions of the runtime disagree")
        crops = np.array([before := (total + (auto_pad == "SAME_LOWER")) // 2, total - before])
    sides = reach - crops + [[0] * rank, output_padding or [0] * rank]

    def spread(part: np.ndarray) -> np.ndarray:
        zeros = np.zeros([*part.shape[:2], *(np.subtract(part.shape[2:], 1) * strides + 1)])
        zeros[(..., *(slice(None, None, stride) for stride in strides))] = part
        grown = np.pad(zeros, [(0, 0), (0, 0), *np.maximum(sides, 0).T])
        return pad(grown, np.pad(np.minimum(sides, 0), [(0, 0), (2, 0)]).ravel().tolist(), "constant", 0)

    return conv(
        x.moved(spread), w.moved(lambda part: np.flip(part, tuple(range(2, 2 + rank)))), bias, **others
    )


def with_bias(value, error, size, bias: Bounded | None, dtype: np.dtype, terms: int) -> Bounded:
    """Finishes a weighted sum of `terms` terms."""
    if bias is not None:
        bias = bias.moved(lambda part: part.reshape(-1, *[1] * (value.ndim - 2)))
        value, error, size = value + bias.value, error + bias.error, size + bias.size
    return rounded(value, error, size, dtype, WEIGHT_ROUNDINGS, terms)


def max_pool(x: Bounded, *, kernel_shape, **geometry) -> Bounded:
    taps = tuple(range(2, 2 + len(kernel_shape)))
    return monotone(lambda part: _windows(part, kernel_shape, -np.inf, **geometry).max(taps), x, stores=0)


def _windows(x, kernel, fill, strides=None, dilations=None, pads=None, auto_pad="") -> np.ndarray:
    """Returns `[N, C, kernel..., output...]`."""
    rank = len(kernel)
    strides, dilations, pads = strides or [1] * rank, dilations or [1] * rank, pads or [0] * 2 * rank
    spans = [step * (size - 1) + 1 for size, step in zip(kernel, dilations, strict=True)]
    if auto_pad.startswith("SAME"):
        totals = [
            span - 1 - (n - 1) % step for span, n, step in zip(spans, x.shape[2:], strides, strict=True)
        ]
        # As in ONNX Runtime's Conv, a total well under zero skips leading pixels.
        before = [int((total + (total < 0) + (auto_pad == "SAME_LOWER")) / 2) for total in totals]
        pads = before + [total - first for total, first in zip(totals, before, strict=True)]
    x = pad(x, [0, 0, *pads[:rank], 0, 0, *pads[rank:]], "constant", fill)
    spatial = tuple(range(2, 2 + rank))
    view = np.lib.stride_tricks.sliding_window_view(x, spans, spatial)
    view = view[(..., *(slice(None, None, step) for step in strides + dilations))]
    return np.ascontiguousarray(view.transpose(0, 1, *(axis + rank for axis in spatial), *spatial))


def pad(x: np.ndarray, pads, mode: str, fill: float) -> np.ndarray:
    """Crops, then pads, as the standard op does."""
    sides = list(zip(pads[: x.ndim], pads[x.ndim :], strict=True))
    x = x[tuple(slice(max(-before, 0), min(after, 0) or None) for before, after in sides)]
    sides = [(max(before, 0), max(after, 0)) for before, after in sides]
    reach = {"reflect": -1, "wrap": 0}.get(mode, np.inf)
    if not x.size or any(max(side) > n + reach for side, n in zip(sides, x.shape, strict=True)):
        raise ValueError("the runtime does not pad this far")
    if mode != "constant":
        return np.pad(x, sides, mode)
    # Several times faster than numpy.pad.
    padded = np.full([n + sum(side) for side, n in zip(sides, x.shape, strict=True)], fill, x.dtype)
    padded[tuple(slice(side[0], side[0] + n) for side, n in zip(sides, x.shape, strict=True))] = x
    return padded
