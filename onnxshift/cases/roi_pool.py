"""Cases of DeformRoIPool and DeformPSRoIPool. A row's shape has the output's channels."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from onnxshift.cases.case import DTYPES, Case, generator, ints, pick, sprinkle, typed, variants


def _roi(
    op_type: str,
    name: str,
    dtype: str,
    shape: tuple[int, ...],
    boxes: int,
    *,
    sigma: float | None = 2,
    whole: bool = False,
    classes: int = 1,
    parts: Sequence[int] = (),
    extra: Sequence[Sequence[float]] = (),
    pixels: tuple[float, ...] = (),
    offsets: tuple[float, ...] = (),
    **attributes: Any,
) -> Case:
    """`extra` boxes follow the random ones; `whole` rounds boxes and offsets, so that samples hit bounds."""
    name = f"{op_type}-{name}"
    rng = generator(name)
    batch, channels, height, width = shape
    pooled = attributes.setdefault("pooled_shape", [3, 4])
    if op_type == "DeformPSRoIPool":
        channels *= math.prod(attributes.get("group_shape", pooled))
    x = rng.normal(size=(batch, channels, height, width))
    corners = np.sort(rng.uniform(-0.2, 1.2, (boxes, 2, 2)), axis=1) * [width, height]
    corners = corners.reshape(boxes, 4) / attributes.get("spatial_scale", 1)
    rois = np.column_stack([rng.integers(max(batch, 1), size=boxes), np.round(corners) if whole else corners])
    rois = np.concatenate([rois, np.reshape(extra, (-1, 5))])
    moves = rng.normal(0, sigma or 0, (len(rois), 2 * classes, *(parts or pooled)))
    sprinkle(rng, x, pixels)
    sprinkle(rng, moves, offsets)
    offset = None if sigma is None else np.round(moves) if whole else moves
    return Case(name, op_type, typed(dtype, x, rois, offset), attributes)


def _row(shape: tuple[int, ...], boxes: int, **settings: Any) -> dict[str, Any]:
    return {"shape": shape, "boxes": boxes, **settings}


_NOT_FINITE = (math.inf, math.nan, -math.inf)
_WILD = (*_NOT_FINITE, 1e30, -1e30, 3e9, -3e9, 65504.0)
_DEGENERATE = [
    (0, 3, 2, 3, 2),
    (0, 1, 4, 6, 4),
    (0, 7, 6, 1, 2),
    (0, 7, 1, 2, 5),
    (0, 40, 40, 50, 60),
    (0, -9, -9, -4, -3),
]
_BAD_IMAGES = [(image, 1, 1, 6, 5) for image in (*_WILD, -1, -0.5, 1.75, 2, 2.0**32, 2.0**63)]
_WILD_BOXES = [(0, *np.where(np.arange(4) == at, value, [1, 1, 6, 5])) for at in range(4) for value in _WILD]
_HUGE = [
    (0, -300, -2, 900, 7),
    (0, 1, -4e6, 5, 4e6),
    (0, -4e6, -4e6, 4e6, 4e6),
    (0, 0, 0, 5e6, 4),
    (0, -6e4, 2, 3, 6),
]

_BOXES: dict[str, dict[str, Any]] = {
    "plain": {"spatial_scale": 0.3},
    "no-offset": {"sigma": None, "sampling_ratio": 2},
    "on-bounds": {"whole": True, "sampling_ratio": 3, "offset_scale": 0.25, "spatial_scale": 0.5},
    "far-offsets": {"sigma": 8, "offset_scale": -0.3},
    "degenerate": {"extra": _DEGENERATE},
    "degenerate-fixed": {"extra": _DEGENERATE, "sampling_ratio": 4},
    "bad-images": {"extra": _BAD_IMAGES},
    "wild-boxes": {"extra": _WILD_BOXES, "sampling_ratio": 2},
    "huge-boxes": {"extra": _HUGE, "offset_scale": 0.01},
    "wild-offsets": {"offsets": _WILD * 4, "extra": _DEGENERATE},
    "not-finite": {"pixels": _NOT_FINITE * 9, "sampling_ratio": 2},
    "not-finite-whole": {"pixels": _NOT_FINITE * 30, "whole": True, "sigma": None},
}

# One map with a few boxes is pooled in place, and with many from a channels-last copy.
_SHARED = {
    **{
        f"{name}-{density}": _row((2, channels, height, 21), boxes, **settings)
        for density, channels, height, boxes in (("few", 3, 13, 4), ("many", 19, 9, 24))
        for name, settings in _BOXES.items()
    },
    "no-boxes": _row((1, 9, 5, 6), 0),
    "no-images": _row((0, 9, 5, 6), 3),
    "one-pixel": _row((2, 9, 1, 1), 5, sampling_ratio=2),
    "one-column": _row((1, 2, 30, 1), 5),
    "one-bin": _row((1, 9, 70, 150), 3, pooled_shape=[1, 1], sigma=0.5),
    "most-samples": _row((1, 2, 6, 90), 2, pooled_shape=[1, 2], sampling_ratio=64, extra=_DEGENERATE),
    "many-boxes": _row((1, 1, 7, 18), 1100, pooled_shape=[1, 2]),
}

_ROI = {
    **_SHARED,
    "whole-bins": _row((1, 9, 15, 29), 40, pooled_shape=[7, 7], whole=True, spatial_scale=1 / 3),
    "many-bins": _row((1, 8, 9, 8), 2, pooled_shape=[9, 15]),
    "deep": _row((1, 299, 4, 5), 3),
}

_POSITION_SENSITIVE = {
    **_SHARED,
    "r-fcn": _row((1, 3, 10, 17), 9, pooled_shape=[7, 7], sampling_ratio=4, classes=3, spatial_scale=1 / 16),
    "classes": _row((2, 21, 6, 18), 5, pooled_shape=[2, 2], classes=7, sampling_ratio=2),
    "parts": _row((1, 4, 9, 8), 5, pooled_shape=[5, 7], group_shape=[2, 3], parts=[3, 9], classes=2),
    "one-group": _row(
        (2, 19, 7, 8), 9, group_shape=[1, 1], parts=[2, 2], sampling_ratio=4, extra=_DEGENERATE
    ),
    "more-groups-than-bins": _row((1, 2, 5, 6), 4, pooled_shape=[2, 1], group_shape=[3, 2]),
    "halves": _row((1, 2, 9, 8), 0, extra=[(0, 0.5, 2.5, 4.5, 5.5), (0, -0.5, -1.5, 0.49999997, 3.5)]),
}


def table() -> Iterator[Case]:
    yield from variants(functools.partial(_roi, "DeformRoIPool"), _ROI, layouts=(0,))
    yield from variants(functools.partial(_roi, "DeformPSRoIPool"), _POSITION_SENSITIVE, layouts=(0,))


def draw(op_type: str, seed: int) -> Case:
    rng = np.random.default_rng(seed)
    sensitive = op_type == "DeformPSRoIPool"
    channels = pick(rng, 1, 2, 3, 6, 8, 12, 19, 40)
    row: dict[str, Any] = {
        "pooled_shape": ints(rng, 2, 1, 5),
        "sampling_ratio": pick(rng, int(sensitive), int(sensitive), 1, 2, 3, 4, 7),
        "spatial_scale": pick(rng, 1.0, 0.25, 0.3, 2.0),
        "offset_scale": pick(rng, 0.1, 0.25, -1.0),
        "sigma": pick(rng, None, 0.3, 2, 2),
        "whole": rng.random() < 0.4,
        "extra": pick(rng, (), (), _DEGENERATE, _HUGE),
    }
    if sensitive:
        row["classes"] = pick(rng, *(n for n in range(1, channels + 1) if channels % n == 0))
        row |= pick(rng, {}, {"group_shape": ints(rng, 2, 1, 3), "parts": ints(rng, 2, 1, 5)})
    shape = (pick(rng, 1, 1, 2, 3), channels, *ints(rng, 1, 1, 14), *ints(rng, 1, 1, pick(rng, 4, 20, 60)))
    return _roi(op_type, f"seed{seed}", pick(rng, "float32", *DTYPES), shape, pick(rng, 1, 3, 12), **row)
