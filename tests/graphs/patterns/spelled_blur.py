"""Blurs among reshapes and Slices: `upfirdn2d`, separable pairs and kornia's `filter2d`."""

from typing import Any

import numpy as np

from tests.graphs.builder import Builder
from tests.graphs.patterns.blur import draw_kernel, filtered, padded
from tests.graphs.patterns.layers import epilogue, require, to_first, to_last, window_padding

_END = 2**63 - 1


def blur_then_slices(g: Builder, x: str) -> str:
    """One Conv, or one for each axis. Any step may be left out, or repeated where it does not belong."""
    kernel = draw_kernel(g)
    if g.chance(0.4):
        x = _insert_zeros(g, x)
    is_pair = g.rank > 1 and g.chance(0.5)
    kernels = [[size if a == at else 1 for a, size in enumerate(kernel)] for at in range(g.rank)]
    pads_each = g.chance(0.4)
    x = x if is_pair and pads_each else padded(g, x, kernel)
    for part in g.random.sample(kernels, g.rank) if is_pair else [kernel] * g.pick(1, 1, 1, 1, 2):
        x = padded(g, x, part) if is_pair and pads_each else x
        x = slices(g, x, 2, steps=g.pick(1, 1, 1, 2)) if g.chance(0.25) else x
        x = reshape(g, x, -1, g.channels(x), *sizes_of(g, x, 2)) if g.chance(0.4) else x
        x = filtered(g, x, part, g.chance(0.7), **(window_padding(g, part) if g.chance(0.15) else {}))
    return epilogue(g, slices(g, x, 2, steps=g.pick(2, 2, 1, 3)) if g.chance(0.8) else x)


def channels_in_batch(g: Builder, x: str) -> str:
    kernel, channels = draw_kernel(g), g.channels(x)
    depth = g.pick(1, channels)
    x = to_last(g, x) if depth > 1 else reshape(g, x, -1, *sizes_of(g, x, 2), 1)
    x = padded(g, x, kernel, first_axis=1)
    x = slices(g, x, 1, steps=1) if g.chance(0.3) else x
    sizes = sizes_of(g, x, 1)
    x = x if g.chance(0.05) else to_first(g, x)  # Without it, the planes mix the channels.
    x = reshape(g, x, -1, g.pick(1, 1, 1, 1, channels), *(sizes[::-1] if g.chance(0.05) else sizes))
    y = filtered(g, x, kernel, g.chance(0.8))
    y = reshape(g, y, -1, depth, *sizes_of(g, y, 2))
    y = to_first(g, slices(g, to_last(g, y), 1, steps=2)) if g.chance(0.6) else slices(g, y, 2, steps=1)
    y = reshape(g, y, -1, channels, *sizes_of(g, y, 2))
    require(all(len(shape) == g.rank + 2 for shape in g.shapes(y)))
    return epilogue(g, y)


def sizes_of(g: Builder, x: str, first: int) -> list[Any]:
    """The spatial sizes, each as a list of one."""
    if g.is_static(x) and not g.is_stale and g.chance(0.7):
        return list(g.shapes(x)[0][first : first + g.rank])
    shape = g.op("Shape", x)
    return [g.op("Gather", shape, [axis]) for axis in range(first, first + g.rank)]


def reshape(g: Builder, x: str, *sizes: Any) -> str:
    if not any(isinstance(size, str) for size in sizes):
        return g.op("Reshape", x, list(sizes))
    return g.op("Reshape", x, g.op("Concat", *(n if isinstance(n, str) else [n] for n in sizes), axis=0))


def _insert_zeros(g: Builder, x: str) -> str:
    """Mostly none, as where `upfirdn2d` does not upsample."""
    sizes, up = sizes_of(g, x, 2), g.pick(1, 1, 1, 2)
    y = reshape(g, x, 0, 0, *(n for size in sizes for n in (size, 1)))
    y = g.op("Pad", y, [0] * (2 * g.rank + 4) + [0, up - 1] * g.rank)
    return reshape(g, y, 0, 0, *(g.op("Mul", n, [up]) if isinstance(n, str) else n * up for n in sizes))


def slices(g: Builder, x: str, first: int, steps: int) -> str:
    cuts = []
    for axis in range(first, first + g.rank):
        end = g.pick(_END, _END, _END, -1, g.shapes(x)[0][axis], g.shapes(x)[0][axis] - 1)
        cut = [g.pick(0, 0, 0, 1, 2, -3), end, axis - g.pick(0, g.rank + 2), g.pick(steps, steps, steps, 1)]
        cuts.append([-1, -_END, axis, -1] if g.chance(0.03) else cut)
    if g.chance(0.4):
        return g.op("Slice", x, *np.array(cuts).T)
    for start, end, axis, step in cuts:
        by_shape = end == -1 and g.chance(0.5)
        end = g.op("Sub", g.op("Gather", g.op("Shape", x), [axis]), [1]) if by_shape else [end]
        x = g.op("Slice", x, [start], end, [axis], [step])
    return x
