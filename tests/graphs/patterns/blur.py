"""Blurs, in every spelling."""

import functools
import math

import numpy as np

from tests.graphs.builder import Builder
from tests.graphs.patterns.layers import epilogue, to_first, to_last, window_padding


def blur(g: Builder, x: str) -> str:
    return epilogue(g, bare_blur(g, max_pool(g, x) if g.chance(0.3) else x))


def bare_blur(g: Builder, x: str, is_plain: bool = False) -> str:
    """A plain one has no scale and no bias."""
    kernel = draw_kernel(g)
    if g.chance(0.3):
        return filtered(g, x, kernel, is_plain, **window_padding(g, kernel))
    x = circular(g, x, kernel) if g.chance(0.2) else padded(g, x, kernel)
    if g.chance(0.08):
        x = padded(g, x, kernel)
    if g.chance(0.08):
        x = g.op("Identity", x)
    padding = window_padding(g, kernel) if g.chance(0.1) else {"auto_pad": g.pick(None, None, "VALID", "")}
    return filtered(g, x, kernel, is_plain, **padding)


def channels_last_blur(g: Builder, x: str) -> str:
    """As tf2onnx writes it."""
    kernel, x = draw_kernel(g), to_last(g, x)
    if g.chance(0.7):
        x = g.op(g.pick("Abs", "Tanh"), x)  # Keeps the Transposes from cancelling.
    is_padded = g.chance(0.5)
    x = to_first(g, padded(g, x, kernel, first_axis=1) if is_padded else x)
    if g.chance(0.3):
        x = max_pool(g, x)
    y = filtered(g, x, kernel, **({} if is_padded else window_padding(g, kernel)))
    y = epilogue(g, to_last(g, epilogue(g, y) if g.chance(0.3) else y), axis=g.rank + 1)
    if len(g.scopes) == 1 and g.chance(0.4):
        g.outputs.append(y)
    return to_first(g, y)


def blur_padded_by_size(g: Builder, x: str) -> str:
    """The pads follow from a tensor's shape, so they are constant only where that is."""
    x = g.op("Relu", g.op("Abs", x)) if g.chance(0.5) else x
    if g.opset >= 15 and g.chance(0.5):
        sizes = g.op("Shape", x, start=2)
    else:
        sizes = g.op("Slice", g.op("Shape", x), [2], [g.rank + 2], [0])
    pads = g.op("Concat", [0, 0], g.op("Mod", sizes, [2]), [0, 0] + [1] * g.rank, axis=0)
    return filtered(g, g.op("Pad", x, pads, mode=g.pick(None, "reflect", "edge")), draw_kernel(g))


def draw_kernel(g: Builder) -> list[int]:
    return g.per_axis(3, 3, 3, 4, 2, 5, 1) if g.rank < 3 else g.per_axis(3, 2, 1)


def max_pool(g: Builder, x: str) -> str:
    window = g.per_axis(2, 2, 3)
    if g.chance(0.12):
        return g.op("MaxPool", x, kernel_shape=window, **{g.pick("strides", "dilations"): g.per_axis(2, 1)})
    padding = window_padding(g, window) if g.chance(0.6) else {}
    return g.op("MaxPool", x, kernel_shape=window, strides=g.pick(None, [1] * g.rank), **padding)


def padded(g: Builder, x: str, kernel: list[int], first_axis: int = 2) -> str:
    sides = np.array([[(size - 1) // 2 for size in kernel], [size // 2 for size in kernel]])
    if g.chance(0.25):
        sides = g.arrays.integers(-1, 4, sides.shape)
    mode = g.pick("reflect", "reflect", "edge", "constant", None, "wrap" if g.opset >= 19 else "reflect")
    fill = g.pick(None, None, 0.0, 0.0, 0.5) if mode in ("constant", None) else None
    axes = np.arange(first_axis, first_axis + g.rank)
    # The runtime's optimizer breaks a Pad with axes between Transposes, so that form is drawn less often.
    if g.opset >= 18 and g.chance(0.3 if first_axis == 2 else 0.08):
        order = g.arrays.permutation(g.rank)
        return g.op("Pad", x, sides[:, order].ravel(), fill, axes[order] - g.pick(0, g.rank + 2), mode=mode)
    pads = np.zeros((2, g.rank + 2), np.int64)
    pads[:, axes] = sides
    if first_axis == 2 and fill is not None and g.chance(0.1):
        pads[1, 1] = 1
    return g.op("Pad", x, pads.ravel(), fill, mode=mode)


def circular(g: Builder, x: str, kernel: list[int]) -> str:
    """Legacy torch's wrap border."""
    for axis, size in enumerate(kernel, 2):
        before, after = (size - 1) // 2, size // 2
        end = g.pick(2**63 - 1, 2**63 - 1, 2**31 - 1, g.shapes(x)[0][axis])
        parts = [g.op("Slice", x, [-before], [end], [axis])] if before else []
        parts.append(x)
        if after:
            start = int(g.chance(0.08))
            parts.append(g.op("Slice", x, [start], [start + after], [axis], g.pick(None, [1])))
        x = g.op("Concat", *(parts[::-1] if g.chance(0.05) else parts), axis=axis - g.pick(0, g.rank + 2))
    return x


def blur_weights(
    g: Builder, x: str, kernel: list[int], is_plain: bool
) -> tuple[np.ndarray, np.ndarray | None]:
    """The filters and the bias."""
    channels = g.channels(x)
    taps = [np.array([math.comb(size - 1, i) for i in range(size)]) / 2 ** (size - 1) for size in kernel]
    if g.chance(0.25):
        taps = [g.pick(np.ones(size) / size, g.normal([size]).astype(np.float64)) for size in kernel]
    weights = np.tile(functools.reduce(np.multiply.outer, taps), [channels, 1] + [1] * g.rank)
    if not is_plain and g.chance(0.25):
        weights *= g.normal([channels] + [1] * (g.rank + 1))
    if g.chance(0.08):
        weights.flat[g.random.randrange(weights.size)] *= g.pick(0, 1.02, 1 + 2000 * np.finfo(g.dtype).eps)
    bias = g.normal([channels]) * g.pick(0, 1, 1) if not is_plain and g.chance(0.25) else None
    return weights, bias


def filtered(g: Builder, x: str, kernel: list[int], is_plain: bool = False, **padding) -> str:
    weights, bias = blur_weights(g, x, kernel, is_plain)
    is_dilated = g.chance(0.04) and not (padding.get("auto_pad") or "").startswith("SAME")
    return g.op(
        "Conv",
        x,
        weights,
        bias,
        group=g.channels(x),
        kernel_shape=g.pick(None, kernel),
        strides=g.per_axis(*[2] * 6, 1, 1, 1, 1, 3, 4) if g.chance(0.95) else None,
        dilations=g.per_axis(2) if is_dilated else g.pick(None, [1] * g.rank),
        **padding,
    )
