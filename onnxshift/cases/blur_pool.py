"""Cases of BlurPool, MaxBlurPool and ConvBlurPool. A row's shape is channels first in both layouts."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from onnxshift.cases.case import ACTIVATIONS, DTYPES, Case, generator, ints, pick, sprinkle, typed, variants

BORDERS = ("reflect", "edge", "zero", "wrap")
NOT_FINITE = (math.inf, math.nan, -math.inf)


def _blur(
    op_type: str,
    name: str,
    dtype: str,
    shape: tuple[int, ...],
    *,
    scale: bool = False,
    bias: bool = False,
    filters: int = 0,
    pixels: tuple[float, ...] = (),
    mean: float = 0,
    any_taps: bool = False,
    constant: bool = True,
    **attributes: Any,
) -> Case:
    name = f"{op_type}-{name}"
    rng = generator(name)
    kernel = attributes.setdefault("kernel_shape", [3] * (len(shape) - 2))
    if any_taps:
        attributes["taps"] = [
            float(tap) for size in kernel for tap in rng.normal(size=size) / math.sqrt(size)
        ]
    x = rng.normal(mean, size=shape)
    sprinkle(rng, x, pixels)
    second = rng.normal(size=shape[1]) if scale else None
    if op_type == "ConvBlurPool":
        second = rng.normal(size=(filters, shape[1], 3, 3)) / math.sqrt(9 * shape[1])
    third = rng.normal(size=filters or shape[1]) if bias else None
    x = np.moveaxis(x, 1, -1) if attributes.get("channels_last") else x
    return Case(name, op_type, typed(dtype, x, second, third), attributes, constant)


def blur_row(*shape: int, **settings: Any) -> dict[str, Any]:
    return {"shape": shape, **settings}


_BLUR = {
    **{f"taps{k}": blur_row(1, 5, 13, 17, kernel_shape=[k, k]) for k in range(1, 8)},
    **{
        f"{border}-{name}": row | {"border": border, "any_taps": True}
        for border in BORDERS
        for name, row in {
            "uneven": blur_row(2, 3, 9, 12, kernel_shape=[4, 3], strides=[1, 3], pads=[3, 0, 1, 2]),
            "negative-pads": blur_row(1, 2, 8, 7, pads=[-2, 6, 7, -3], strides=[1, 1]),
            "pads-past-image": blur_row(1, 9, 2, 3, kernel_shape=[7, 5], pads=[6, 8, 9, 5]),
            "one-pixel": blur_row(2, 3, 1, 1),
            "narrow-planes": blur_row(3, 21, 6, 3, scale=True, bias=True),
            "one-column": blur_row(2, 3, 41, 1, kernel_shape=[4, 3], strides=[3, 2]),
            "wide-rows": blur_row(1, 2, 5, 131),
            "1d": blur_row(2, 3, 75, kernel_shape=[4]),
            "3d": blur_row(1, 3, 5, 6, 7, kernel_shape=[2, 3, 4], strides=[1, 2, 3]),
        }.items()
    },
    **{
        f"{rule.lower()}-{size}": blur_row(1, 4, size, 9, kernel_shape=[5, 4], auto_pad=rule, border=border)
        for rule in ("SAME_UPPER", "SAME_LOWER")
        for size, border in ((10, "zero"), (11, "reflect"))
    },
    **{
        f"affine-{name}": blur_row(2, 19, 7, 6, scale=True, bias=True, **act)
        for name, act in ACTIVATIONS.items()
    },
    "same-ignores-pads": blur_row(
        1, 2, 8, 9, kernel_shape=[2, 3], strides=[4, 3], auto_pad="SAME_UPPER", pads=[3] * 4
    ),
    "scale-only": blur_row(1, 7, 6, 5, scale=True),
    "bias-only": blur_row(1, 7, 6, 5, bias=True),
    "varying-weights": blur_row(2, 5, 6, 7, scale=True, bias=True, constant=False),
    "inverted-clip": blur_row(1, 2, 5, 4, activation="clip", alpha=1.0, beta=-1.0),
    "one-channel": blur_row(3, 1, 18, 67, kernel_shape=[5, 5]),
    "tiny-planes": blur_row(2, 40, 4, 4, kernel_shape=[4, 4]),
    "planes-of-14": blur_row(1, 33, 14, 14),
    "vectors-of-channels": blur_row(2, 16, 7, 9, scale=True, bias=True, border="zero", any_taps=True),
    "paired-planes": blur_row(3, 3, 9, 7, scale=True, bias=True, border="zero", any_taps=True),
    "one-row": blur_row(2, 7, 1, 71, scale=True, border="zero", any_taps=True),
    "not-finite-many-bands": blur_row(1, 2, 57, 131, kernel_shape=[4, 4], any_taps=True, pixels=NOT_FINITE),
    "not-finite-odd-long-taps": blur_row(
        1, 2, 12, 150, kernel_shape=[11, 11], any_taps=True, pixels=NOT_FINITE
    ),
    "one-column": blur_row(1, 3, 21, 1),
    "stride-1": blur_row(1, 8, 6, 70, strides=[1, 1]),
    "stride-past-taps": blur_row(1, 3, 23, 70, kernel_shape=[2, 3], strides=[5, 4]),
    "most-taps": blur_row(1, 2, 3, 70, kernel_shape=[2, 64], any_taps=True),
    "only-padding": blur_row(1, 2, 4, 4, pads=[-5, 4, 6, -5], border="zero", bias=True),
    "1d-long": blur_row(1, 17, 301, kernel_shape=[5], strides=[3], scale=True),
    "3d-same": blur_row(2, 9, 4, 5, 6, auto_pad="SAME_UPPER", border="zero", bias=True, activation="relu"),
    "empty-batch": blur_row(0, 3, 6, 5, bias=True),
    "not-finite": blur_row(1, 3, 11, 37, pixels=NOT_FINITE * 2, activation="relu"),
    "not-finite-zero": blur_row(2, 9, 7, 6, pixels=NOT_FINITE * 2, border="zero", **ACTIVATIONS["clip"]),
    "not-finite-zero-tap": blur_row(1, 2, 20, pixels=NOT_FINITE, taps=[0.0, 1.0, 0.5]),
    "not-finite-skipped": blur_row(1, 2, 9, 40, pixels=NOT_FINITE * 6, kernel_shape=[2, 2], strides=[3, 3]),
}

_MAX_BLUR = {
    **{f"taps{k}": blur_row(1, 5, 14, 17, kernel_shape=[k, k]) for k in (1, 3, 4, 5, 7)},
    **{
        f"{border}-uneven": blur_row(
            2, 3, 9, 12, max_kernel_shape=[3, 4], max_pads=[2, 0, 1, 3], any_taps=True
        )
        | {"border": border, "pads": [3, -1, -2, 4], "strides": [1, 2]}
        for border in BORDERS
    },
    # Pixels below zero show whether padding wins the max.
    "timm": blur_row(1, 19, 12, 70, max_kernel_shape=[3, 3], max_pads=[1] * 4, mean=-3),
    "tensorflow": blur_row(2, 8, 10, 9, max_pads=[0, 0, 1, 1], auto_pad="SAME_UPPER", border="zero", mean=-3),
    "affine": blur_row(2, 17, 7, 6, scale=True, bias=True, constant=False, **ACTIVATIONS["leaky_relu"]),
    "clip": blur_row(1, 9, 7, 6, **ACTIVATIONS["clip"]),
    "window-1": blur_row(1, 3, 6, 7, max_kernel_shape=[1, 1]),
    "window-past-image": blur_row(1, 3, 2, 3, max_kernel_shape=[5, 4], max_pads=[4, 3, 4, 2], mean=-3),
    "one-pixel-left": blur_row(2, 5, 2, 2, auto_pad="SAME_LOWER"),
    "wide-rows": blur_row(1, 2, 6, 133, kernel_shape=[4, 4]),
    "tiny-planes": blur_row(1, 40, 4, 5),
    "vectors-of-channels": blur_row(
        1, 16, 9, 12, kernel_shape=[4, 4], max_kernel_shape=[3, 3], max_pads=[1] * 4
    ),
    "not-finite-vectors": blur_row(1, 16, 6, 7, pixels=NOT_FINITE),
    "not-finite-thin-stride-1": blur_row(
        1, 9, 30, 6, strides=[1, 1], border="zero", pixels=NOT_FINITE, mean=-3
    ),
    "not-finite-window-2": blur_row(1, 3, 13, 70, pixels=NOT_FINITE * 4),
    "1d": blur_row(2, 3, 77, max_kernel_shape=[3], max_pads=[0, 2]),
    "3d": blur_row(1, 3, 5, 6, 7, max_kernel_shape=[2, 1, 3], max_pads=[1, 0, 0, 0, 0, 2], any_taps=True),
    "empty-batch": blur_row(0, 3, 6, 5),
    "not-finite": blur_row(1, 3, 13, 37, pixels=NOT_FINITE * 3, max_kernel_shape=[3, 3], max_pads=[1] * 4),
}

_CONV_BLUR = {
    **{name: blur_row(2, 5, 9, 11, filters=7, bias=True, **act) for name, act in ACTIVATIONS.items()},
    **{
        f"{border}-uneven": blur_row(
            1, 3, 10, 7, filters=4, conv_pads=[0, 2, 3, 1], any_taps=True, border=border
        )
        | {"kernel_shape": [4, 2], "strides": [1, 3], "pads": [2, -1, 0, 3]}
        for border in BORDERS
    },
    "resnet": blur_row(1, 32, 14, 14, filters=48, bias=True, activation="relu"),
    "deep": blur_row(1, 300, 5, 6, filters=17, kernel_shape=[4, 4]),
    "wide-rows": blur_row(1, 3, 6, 131, filters=9, kernel_shape=[5, 5]),
    "one-column": blur_row(2, 40, 37, 1, filters=20, bias=True),
    "tiny-images": blur_row(11, 36, 2, 2, filters=70, activation="relu"),
    "tiny-image": blur_row(1, 70, 3, 4, filters=18, bias=True, conv_pads=[1, 2, 0, 1]),
    "tall": blur_row(1, 8, 67, 5, filters=16, activation="relu"),
    "same": blur_row(1, 4, 8, 9, filters=3, conv_pads=[0] * 4, auto_pad="SAME_UPPER", border="zero"),
    "one-pixel": blur_row(2, 1, 1, 1, filters=1, bias=True),
    "varying-weights": blur_row(2, 6, 7, 6, filters=5, bias=True, constant=False),
    "empty-batch": blur_row(0, 3, 6, 5, filters=2),
    "not-finite": blur_row(1, 2, 19, 23, filters=3, pixels=(math.inf, math.nan)),
}
_CONV_BLUR_LAYOUTS = {
    "whole-vectors": blur_row(2, 32, 9, 10, filters=48, bias=True, activation="relu"),
    "transposed": blur_row(2, 19, 8, 7, filters=21, transpose_output=1),
}


def table() -> Iterator[Case]:
    yield from variants(functools.partial(_blur, "BlurPool"), _BLUR)
    yield from variants(functools.partial(_blur, "MaxBlurPool"), _MAX_BLUR)
    yield from variants(functools.partial(_blur, "ConvBlurPool"), _CONV_BLUR, layouts=(0,))
    yield from variants(functools.partial(_blur, "ConvBlurPool"), _CONV_BLUR_LAYOUTS)


def draw(op_type: str, seed: int) -> Case:
    rng = np.random.default_rng(seed)
    rank = 2 if op_type == "ConvBlurPool" else pick(rng, 1, 2, 2, 2, 3)
    sizes = ints(rng, rank - 1, 1, 14 if rank == 2 else 6) + ints(rng, 1, 1, pick(rng, 4, 20, 80))
    row: dict[str, Any] = {
        "kernel_shape": ints(rng, rank, 1, 7) if rng.random() < 0.5 else ints(rng, 1, 2, 5) * rank,
        "strides": ints(rng, rank, 1, 4) if rng.random() < 0.5 else [2] * rank,
        "border": pick(rng, *BORDERS),
        **{name: rng.random() < 0.5 for name in ("scale", "bias", "any_taps", "constant")},
        **pick(rng, *ACTIVATIONS.values()),
        **pick(
            rng, {}, {"pads": ints(rng, 2 * rank, -2, 6)}, {"auto_pad": pick(rng, "SAME_UPPER", "SAME_LOWER")}
        ),
    }
    if op_type == "ConvBlurPool":
        row |= {"filters": pick(rng, 1, 5, 16, 35), "conv_pads": pick(rng, [1] * 4, ints(rng, 4, 0, 2))}
        row["transpose_output"] = pick(rng, 0, 0, 1)
    row["channels_last"] = pick(rng, 0, 1)
    if op_type == "MaxBlurPool":
        window = ints(rng, rank, 1, 4)
        row |= {"max_kernel_shape": window, "max_pads": [int(rng.integers(size)) for size in window * 2]}
    shape = (pick(rng, 1, 1, 2, 3), pick(rng, 1, 2, 3, 5, 8, 16, 19, 40), *sizes)
    return _blur(op_type, f"seed{seed}", pick(rng, "float32", *DTYPES), shape, **row)
