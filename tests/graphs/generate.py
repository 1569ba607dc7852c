"""Draws a case from a seed."""

import numpy as np

from tests.graphs.builder import Builder, Shape
from tests.graphs.case import Case
from tests.graphs.patterns import PATTERNS
from tests.graphs.patterns.layers import to_first
from tests.graphs.routes import NEWEST_OPSET


def generate(seed: int) -> Case:
    g = Builder(seed, PATTERNS, NEWEST_OPSET)
    shapes = _input_shapes(g)
    if g.chance(0.1):
        x = to_first(g, g.input(g.pixels, [(n, *sizes, channels) for n, channels, *sizes in shapes]))
    else:
        x = g.input(g.pixels, shapes)
    images = g.scopes[0].images
    images.append(x)
    if g.chance(0.15):
        images.append(x := g.op(g.pick("Add", "Mul"), x, g.input(g.pixels, shapes)))
    g.outputs.append(g.grow(x, g.pick(1, 1, 1, 2, 2, 2, 3, 3, 5)))
    g.outputs += [g.pick(*images) for _ in range(g.pick(0, 0, 0, 1, 1, 3))]
    return g.case()


def _input_shapes(g: Builder) -> list[Shape]:
    # Only a network with enough channels and pixels is tuned.
    is_wide = g.rank == 2 and g.chance(0.35)
    channels = g.pick(16, 16, 16, 17, 24, 32) if is_wide else g.pick(1, 2, 3, 4, 4, 6, 8)
    least, most = (12, 17) if is_wide else (3, 6) if g.rank == 3 else (4, 11)
    sizes = [g.random.randint(least, most) for _ in range(g.rank)]
    if g.chance(0.12):
        sizes = [g.pick(1, 1, 2, 3 * n if g.rank < 3 else n) for n in sizes]
    first = np.array([g.pick(1, 1, 2), channels, *sizes])
    growth = np.array([g.pick(0, 1), 0, *(g.pick(-3, -1, 0, 1, 1, 2, 3) for _ in sizes)])
    if g.chance(0.2):
        growth = np.eye(len(first), dtype=int)[0]
    return [tuple(shape.tolist()) for shape in (first, np.maximum(first + growth, 1))]
