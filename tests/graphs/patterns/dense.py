"""Dense 3x3 convolutions, which become ConvBlurPool or which a session takes over."""

import numpy as np

from tests.graphs.builder import Builder
from tests.graphs.patterns.blur import bare_blur
from tests.graphs.patterns.layers import activation, conv, epilogue, require, window_padding

_KERNEL, _PADS = [3, 3], [1] * 4


def conv_blur(g: Builder, x: str) -> str:
    near_miss = g.pick(*[{}] * 12, {"strides": [2, 1]}, {"dilations": [2, 2], "pads": [2] * 4})
    attributes = near_miss or window_padding(g, _KERNEL)
    y = conv(g, _widened(g, x), g.pick(16, 16, 16, 19, 32, 8), _KERNEL, **attributes)
    return bare_blur(g, epilogue(g, y), is_plain=g.chance(0.85))


def residual_block(g: Builder, x: str) -> str:
    x = _widened(g, x)
    y = epilogue(g, conv(g, x, g.channels(x), _KERNEL, **window_padding(g, _KERNEL)))
    if g.chance(0.3):
        y = conv(g, y, g.channels(x), _KERNEL, pads=_PADS)
    if g.shapes(y) == g.shapes(x):
        y = g.op("Add", *g.pick((x, y), (y, x)))
    return _then_blur(g, activation(g, y) if g.chance(0.6) else y)


def causal_conv(g: Builder, x: str) -> str:
    """PixelCNN's mask: no output may depend on a later pixel."""
    x = _widened(g, x)
    weights = g.normal([16, g.channels(x), *_KERNEL], 0.1)
    mask = (np.arange(9) < g.pick(4, 5)).reshape(_KERNEL).astype(g.dtype)
    weights = g.op("Mul", weights, mask) if g.chance(0.3) else weights * mask
    return _then_blur(g, g.op("Conv", x, weights, pads=_PADS))


def masked_conv(g: Builder, x: str) -> str:
    """What follows the Conv tells an exact zero from a small number."""
    x = _widened(g, x)
    x = g.op("Mul", x, _mask(g, x))
    if g.chance(0.3):
        weights = np.abs(g.normal([16, g.channels(x), *_KERNEL], 0.1))
        return _then_blur(g, g.op("Sqrt", g.op("Conv", g.op("Abs", x), weights, pads=_PADS)))
    y = g.op("Conv", x, g.weights(16, g.channels(x), _KERNEL), pads=_PADS)
    y = bare_blur(g, g.op("Relu", y), is_plain=True) if g.chance(0.5) else y
    power = g.op("ReduceMean", g.op("Mul", y, y), axes=[1])
    epsilon = 1e-3 if g.dtype == np.float16 else 1e-12
    return _then_blur(g, g.op("Div", y, g.op("Sqrt", g.op("Add", power, epsilon))))


def partial_conv(g: Builder, x: str) -> str:
    """Inpainting's layer, which divides by the count of known pixels unless that is zero."""
    x = _widened(g, x)
    mask = g.op("Tile", _mask(g, x), [1, g.channels(x), 1, 1])
    y = conv(g, g.op("Mul", x, mask), 16, _KERNEL, pads=_PADS)
    count = g.op("Conv", mask, np.ones((16, g.channels(x), *_KERNEL)), pads=_PADS)
    is_known = g.op("Greater", count, 0.0)
    if g.chance(0.5):
        return _then_blur(g, g.op("Where", is_known, g.op("Div", y, count), 0.0))
    return _then_blur(g, g.op("Where", g.op("Equal", count, 0.0), 1.0, g.op("Div", y, count)))


def _widened(g: Builder, x: str) -> str:
    require(g.rank == 2)
    if g.channels(x) >= 16:
        return x
    require(g.chance(0.4))
    return conv(g, x, 16, [1, 1])


def _then_blur(g: Builder, x: str) -> str:
    """A session tunes a network only if it holds a layer of ours."""
    if g.chance(0.3):
        return x
    if len(g.scopes) == 1 and g.chance(0.6):
        g.outputs.append(x)
    return bare_blur(g, x)


def _mask(g: Builder, x: str) -> str:
    def draw(shape: tuple[int, ...]) -> np.ndarray:
        mask = np.ones(shape, g.dtype)
        mask[(..., *(slice(g.random.randrange(n // 2 + 1), None) for n in shape[2:]))] = 0
        return mask

    return g.input(draw, [(batch, 1, *sizes) for batch, _, *sizes in g.shapes(x)])
