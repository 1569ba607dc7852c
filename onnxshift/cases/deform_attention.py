"""Cases of DeformAttention."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from onnxshift.cases.case import DTYPES, Case, generator, ints, pick, sprinkle, typed, variants

_PYRAMID = ((7, 10), (4, 5), (2, 3), (1, 2))


def _attention(
    name: str,
    dtype: str,
    *,
    batch: int = 2,
    queries: int = 5,
    heads: int = 3,
    width: int = 8,
    levels: Sequence[Sequence[int]] = _PYRAMID,
    each: int = 4,
    gap: int | None = None,
    reference: str | None = None,
    scale: str | None = None,
    whole: bool = False,
    spread: float = 1,
    pixels: tuple[float, ...] = (),
    wild: tuple[float, ...] = (),
    shares: tuple[float, ...] = (),
    **attributes: Any,
) -> Case:
    """`reference` and `scale` name the axes that they have, among n, q, h, and l or k.

    With a `gap`, the levels lie that far apart and in reverse order. `whole` puts samples on pixels' centres
    and edges, if the levels' sides are powers of two.
    """
    name = f"DeformAttention-{name}"
    rng = generator(name)
    shapes = np.array(levels, np.int64)
    areas = shapes.prod(axis=1) + (gap or 0)
    starts = None if gap is None else areas.sum() - areas.cumsum()
    points = sum(attributes.get("points", [each] * len(levels)))
    value = rng.normal(size=(batch, areas.sum(), heads, width))
    locations = rng.uniform(-0.25, 1.25, (batch, queries, heads, points, 2))
    if whole:
        locations = np.round(locations * 16) / 16
    if attributes.get("coordinates") == "grid":
        locations = 2 * locations - 1
    weights = rng.normal(0, spread, locations.shape[:4])

    def operand(axes: str | None, low: float, high: float) -> np.ndarray | None:
        if axes is None:
            return None
        sizes = [size if axis in axes else 1 for axis, size in zip("nqh", locations.shape, strict=False)]
        return rng.uniform(
            low, high, (*sizes, points if "k" in axes else len(levels) if "l" in axes else 1, 2)
        )

    sprinkle(rng, value, pixels)
    sprinkle(rng, locations, wild)
    sprinkle(rng, weights, shares)
    first, *rest = typed(
        dtype, value, locations, weights, operand(reference, -0.2, 0.6), operand(scale, 0.1, 1)
    )
    return Case(name, "DeformAttention", (first, shapes, *rest[:2], starts, *rest[2:]), attributes)


_NOT_FINITE = (math.inf, math.nan, -math.inf)
_WILD = (*_NOT_FINITE, 1e30, -1e30, 3e9, -3e9, 65504.0)
_POWERS = ((4, 8), (2, 4), (1, 1))

_ROWS: dict[str, dict[str, Any]] = {
    "plain": {"width": 32},
    "encoder": {"batch": 1, "queries": 98, "width": 32, "reference": "nql", "scale": "l", "softmax": 1},
    "boxes": {"levels": _PYRAMID[:3], "points": [3, 6, 3], "width": 28, "reference": "nq", "scale": "nqk"},
    "one-level": {"levels": [(6, 9)], "each": 2, "heads": 16, "width": 16, "softmax": 1},
    "grid": {"coordinates": "grid", "width": 12, "reference": "qhk"},
    "aligned": {"align_corners": 1, "width": 14, "scale": "nh"},
    "aligned-grid": {"align_corners": 1, "coordinates": "grid", "width": 1, "reference": "", "scale": ""},
    "gaps": {"gap": 3, "width": 5},
    "many-points": {"points": [19, 1, 40, 9], "width": 64, "softmax": 1, "reference": "l", "scale": "qk"},
    "many-levels": {"levels": [(2, 3), (3, 1)] * 32, "each": 1, "queries": 2, "width": 3},
    "wide": {"width": 203, "heads": 2, "queries": 3, "each": 1},
    "many-queries": {"queries": 700, "heads": 1, "each": 1, "width": 48},
    "steep-softmax": {"softmax": 1, "spread": 60, "shares": (-math.inf, 1e4, -1e4), "each": 3},
    "on-bounds": {"levels": _POWERS, "whole": True},
    "wild-locations": {"wild": _WILD * 9, "width": 17},
    "not-finite": {"pixels": _NOT_FINITE * 20, "shares": _NOT_FINITE, "each": 1},
    "not-finite-whole": {"pixels": _NOT_FINITE * 30, "levels": _POWERS, "whole": True, "each": 1},
    "no-queries": {"queries": 0, "reference": "nql", "softmax": 1},
    "no-images": {"batch": 0, "scale": "nq"},
}


def table() -> Iterator[Case]:
    yield from variants(_attention, _ROWS, layouts=(0,))


def draw(op_type: str, seed: int) -> Case:
    rng = np.random.default_rng(seed)
    levels = [ints(rng, 2, 1, pick(rng, 3, 12, 20)) for _ in range(pick(rng, 1, 2, 3, 4, 5))]
    axes = (None, None, "", "l", "k", "nq", "nql", "qhk", "nqhl")
    row: dict[str, Any] = {
        "batch": pick(rng, 1, 1, 2, 3),
        "queries": pick(rng, 1, 3, 10, 33, sum(height * width for height, width in levels)),
        "heads": pick(rng, 1, 2, 3, 8),
        "width": pick(rng, 8, 16, 32, *ints(rng, 3, 1, 70)),
        "gap": pick(rng, None, None, 0, 2),
        "reference": pick(rng, *axes),
        "scale": pick(rng, *axes),
        "coordinates": pick(rng, "unit", "grid"),
        "align_corners": pick(rng, 0, 0, 1),
        "softmax": pick(rng, 0, 1),
    }
    row |= pick(rng, {"each": pick(rng, 1, 2, 4, 8)}, {"points": ints(rng, len(levels), 1, 7)})
    return _attention(f"seed{seed}", pick(rng, "float32", *DTYPES), levels=levels, **row)
