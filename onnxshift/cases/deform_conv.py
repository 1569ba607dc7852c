"""Cases of DeformConv. A row's shape is channels first in both layouts."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from onnxshift.cases.case import ACTIVATIONS, DTYPES, Case, generator, ints, pick, sprinkle, typed, variants
from onnxshift.spec import DeformConv


def _deform(
    name: str,
    dtype: str,
    shape: tuple[int, ...],
    filters: int,
    *,
    kernel: tuple[int, ...] = (),
    bias: bool = True,
    mask: bool = True,
    sigma: float = 2,
    whole: bool = False,
    pixels: tuple[float, ...] = (),
    offsets: tuple[float, ...] = (),
    masks: tuple[float, ...] = (),
    constant: bool = True,
    **attributes: Any,
) -> Case:
    """`pixels`, `offsets` and `masks` are values to scatter; `whole` rounds the offsets."""
    name = f"DeformConv-{name}"
    rng = generator(name)
    (batch, channels), rank = shape[:2], len(shape) - 2
    kernel = kernel or (3,) * rank
    attributes.setdefault("pads", [size // 2 for size in kernel] * 2)
    spec = DeformConv.create(attributes, rank)
    w = rng.normal(size=(filters, channels // spec.group, *kernel))
    counts: Any = DeformConv.create(
        attributes | {"channels_last": 0, "transpose_output": 0}, rank
    ).output_shape(shape, w.shape, None, None, None)[2:]
    taps = spec.offset_group * math.prod(kernel)
    x, moves = (
        rng.normal(size=shape),
        rng.normal(0, sigma, (batch, taps * (rank + spec.mask_in_offset), *counts)),
    )
    gains = rng.uniform(-0.5, 1.5, (batch, taps, *counts))
    for array, values in ((x, pixels), (moves, offsets), (gains, masks)):
        sprinkle(rng, array, values)
    if spec.channels_last:
        x, moves, gains = (np.moveaxis(array, 1, -1) for array in (x, moves, gains))
    inputs = (x, w / math.sqrt(w[0].size), np.round(moves) if whole else moves)
    optional = (
        rng.normal(size=filters) if bias else None,
        gains if mask and not spec.mask_in_offset else None,
    )
    return Case(name, "DeformConv", typed(dtype, *inputs, *optional), attributes, constant)


def _row(shape: tuple[int, ...], filters: int, **settings: Any) -> dict[str, Any]:
    return {"shape": shape, "filters": filters, **settings}


_WILD = (math.nan, math.inf, -math.inf, 1e30, -1e30, 3e9, -3e9, 2.0**31, 2.0**32, 65504.0) * 8
_BAD_PIXELS = (math.inf, math.nan, -math.inf)
_UNEVEN = {"kernel": (3, 2), "strides": [2, 1], "dilations": [1, 3], "pads": [2, 0, 1, 3]}

_ROWS = {
    **{name: _row((2, 5, 7, 6), 7, **activation) for name, activation in ACTIVATIONS.items()},
    **{f"{n}-an-offset-group": _row((1, 2 * n, 6, 7), 9, offset_group=2) for n in (1, 2, 3, 4, 8, 16, 40)},
    "v1": _row((1, 8, 9, 8), 16, bias=False, mask=False),
    "mask-only": _row((1, 3, 5, 6), 4, bias=False),
    "bias-only": _row((1, 3, 5, 6), 4, mask=False),
    "uneven": _row((2, 6, 11, 9), 5, **_UNEVEN),
    "no-pads": _row((1, 4, 7, 8), 3, pads=[0] * 4),
    "kernel-1": _row((2, 19, 9, 13), 35, kernel=(1, 1)),
    "not-finite-strided": _row((3, 40, 9, 14), 21, kernel=(1, 1), strides=[2, 3], pixels=_BAD_PIXELS * 3),
    "not-finite-shallow-long-rows": _row(
        (1, 3, 23, 51), 26, kernel=(1, 1), pixels=_BAD_PIXELS, activation="relu"
    ),
    "shallow-groups": _row((2, 6, 3, 19), 60, kernel=(1, 2), group=3, offset_group=2, offsets=_WILD[:20]),
    "offset-per-channel-one-row": _row((1, 37, 1, 2), 5, kernel=(1, 1), offset_group=37, sigma=0.7),
    "not-finite-three-pixels": _row(
        (1, 6, 1, 3), 9, kernel=(1, 2), offset_group=6, pads=[0, 1, 0, 0], pixels=(math.inf,)
    ),
    "not-finite-1d-kernel-1": _row(
        (2, 4, 37), 13, kernel=(1,), strides=[2], offset_scale=0.5, pixels=_BAD_PIXELS
    ),
    "kernel-7": _row((1, 7, 8, 9), 6, kernel=(7, 7)),
    "longest-kernel": _row((1, 2, 3, 9), 2, kernel=(1, 64)),
    "stride-2": _row((3, 16, 10, 11), 24, strides=[2, 2]),
    "deep": _row((1, 300, 4, 5), 18),
    "many-filters": _row((1, 9, 4, 5), 270),
    "one-filter": _row((1, 1, 6, 5), 1),
    "wide-rows": _row((1, 3, 3, 131), 5),
    "many-pixels": _row((1, 8, 19, 23), 17),
    "groups": _row((2, 32, 6, 5), 40, group=2),
    "thin-groups": _row((1, 24, 6, 7), 18, group=6),
    "resnext": _row((1, 64, 5, 6), 64, group=4, offset_group=2),
    "groups-cross-offset-groups": _row((2, 12, 5, 6), 9, group=3, offset_group=2),
    "wide-groups-cross": _row((1, 60, 5, 4), 34, group=2, offset_group=3),
    "depthwise": _row((2, 19, 7, 6), 19, group=19, activation="relu"),
    "depthwise-offset-groups": _row((1, 32, 6, 70), 32, group=32, offset_group=2),
    "depthwise-multiplier": _row((1, 6, 6, 5), 18, group=6, offset_group=3),
    "offset-per-channel": _row((2, 9, 7, 10), 9, group=9, offset_group=9, kernel=(1, 1), mask=False),
    "offset-per-channel-dense": _row((1, 10, 5, 6), 12, offset_group=10),
    "dcnv3": _row(
        (2, 32, 6, 7), 32, group=32, offset_group=2, offset_order="xy", offset_scale=2.0, bias=False
    ),
    "xy-uneven": _row((1, 6, 9, 8), 4, offset_group=2, offset_order="xy", **_UNEVEN),
    "mask-in-offset": _row((2, 32, 6, 7), 19, offset_group=2, mask_in_offset=1, transpose_output=1),
    "mask-in-offset-xy": _row((1, 4, 9, 8), 4, group=4, offset_order="xy", mask_in_offset=1, **_UNEVEN),
    "scale-even-kernel": _row((1, 4, 9, 8), 3, offset_scale=-0.7, **_UNEVEN),
    "scale-zero": _row((1, 4, 5, 6), 3, offset_scale=0.0),
    "varying-weights": _row((2, 18, 6, 5), 20, group=2, constant=False),
    "varying-depthwise": _row((1, 8, 6, 5), 8, group=8, constant=False),
    "zero-offsets": _row((1, 4, 6, 5), 3, sigma=0),
    "whole-offsets": _row((1, 4, 4, 5), 3, whole=True),
    "far-offsets": _row((1, 4, 9, 8), 3, sigma=16),
    "one-pixel": _row((2, 5, 1, 1), 3, sigma=0.7),
    "tiny-images": _row((53, 18, 2, 3), 20, offset_group=2, sigma=0.7),
    "tiny-images-planar": _row((37, 2, 1, 3), 3, sigma=0.7),
    "one-column": _row((2, 20, 211, 1), 17, sigma=0.7),
    "kernel-past-image": _row((1, 3, 2, 1), 4, kernel=(5, 5), dilations=[2, 1], pads=[4, 2, 4, 3]),
    "empty-batch": _row((0, 4, 5, 6), 3),
    "wild-offsets": _row((1, 16, 6, 7), 5, offsets=_WILD),
    "wild-offsets-depthwise": _row((1, 4, 6, 7), 4, group=4, offset_group=4, offsets=_WILD, offset_scale=3.0),
    "not-finite": _row((1, 8, 13, 14), 3, pixels=_BAD_PIXELS, offsets=_WILD, activation="relu"),
    "not-finite-whole": _row((1, 2, 9, 10), 2, kernel=(1, 2), pixels=_BAD_PIXELS * 4, whole=True),
    "not-finite-groups": _row((1, 6, 9, 8), 6, group=3, offset_group=2, pixels=_BAD_PIXELS),
    "not-finite-depthwise": _row((1, 5, 9, 8), 5, group=5, pixels=_BAD_PIXELS, **ACTIVATIONS["clip"]),
    "not-finite-mask": _row((1, 4, 6, 7), 3, masks=_BAD_PIXELS * 3, sigma=6),
    "1d": _row((2, 6, 75), 5, kernel=(4,), strides=[2], dilations=[2], pads=[3, 1], offset_group=2),
    "1d-depthwise": _row((1, 17, 33), 17, group=17, mask=False, offsets=_WILD[:10], offset_order="xy"),
    "3d": _row((1, 8, 4, 5, 6), 7, sigma=1),
    "3d-uneven": _row((2, 6, 5, 4, 6), 4, kernel=(2, 1, 3), strides=[1, 2, 1], dilations=[2, 1, 1], group=2)
    | {"pads": [1, 0, 2, 0, 1, 1], "offset_group": 3, "offset_order": "xy", "offset_scale": 0.5},
    "3d-depthwise": _row((1, 5, 4, 5, 6), 5, group=5, offsets=_WILD, pixels=_BAD_PIXELS, sigma=1),
}


def table() -> Iterator[Case]:
    return variants(_deform, _ROWS)


def draw(op_type: str, seed: int) -> Case:
    rng = np.random.default_rng(seed)
    rank = pick(rng, 1, 2, 2, 2, 3)
    channels = pick(rng, 1, 2, 3, 4, 6, 8, 12, 16, 19, 24, 32, 40, 48)
    divisors = [n for n in range(1, channels + 1) if channels % n == 0]
    group = pick(rng, 1, 1, channels, pick(rng, *divisors))
    sizes = ints(rng, rank - 1, 1, 10 if rank == 2 else 4) + ints(rng, 1, 1, pick(rng, 4, 12, 70 // rank))
    return _deform(
        f"seed{seed}",
        pick(rng, "float32", *DTYPES),
        (pick(rng, 1, 1, 2, 3), channels, *sizes),
        group * pick(rng, 1, 1, 2, 3, *((8, 17, 33) if group <= 4 else ())),
        kernel=tuple(ints(rng, rank, 1, 4 if rank < 3 else 3)),
        bias=rng.random() < 0.6,
        mask=rng.random() < 0.6,
        constant=rng.random() < 0.6,
        sigma=pick(rng, 0.3, 2, 2, 8),
        offsets=pick(rng, (), (), (), _WILD[:10]),
        strides=ints(rng, rank, 1, pick(rng, 1, 3)),
        dilations=ints(rng, rank, 1, pick(rng, 1, 3)),
        pads=ints(rng, 2 * rank, 0, 3),
        group=group,
        offset_group=pick(rng, 1, pick(rng, *divisors)),
        offset_scale=pick(rng, 1.0, 1.0, 1.0, 2.0, 0.6),
        offset_order=pick(rng, "yx", "yx", "xy"),
        channels_last=pick(rng, 0, 0, 1),
        **pick(rng, *ACTIVATIONS.values()),
        mask_in_offset=pick(rng, 0, 0, 1),
        transpose_output=pick(rng, 0, 0, 1),
    )
