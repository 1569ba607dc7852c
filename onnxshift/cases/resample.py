"""Cases of BlurUpsample and AliasFreeActivation. A row's shape is channels first in both layouts."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from onnxshift.cases.blur_pool import BORDERS, NOT_FINITE, blur_row
from onnxshift.cases.case import ACTIVATIONS, DTYPES, Case, generator, ints, pick, sprinkle, typed, variants


def _resample(
    op_type: str,
    name: str,
    dtype: str,
    shape: tuple[int, ...],
    *,
    vectors: tuple[bool, bool] = (False, False),
    frequencies: tuple[float, ...] = (),
    pixels: tuple[float, ...] = (),
    any_taps: bool = True,
    constant: bool = True,
    **attributes: Any,
) -> Case:
    """`vectors` tells which of the two inputs with a value for each channel are there."""
    name = f"{op_type}-{name}"
    rng = generator(name)
    for prefix in ("", "up_") if op_type == "AliasFreeActivation" else ("",):
        kernel = attributes.setdefault(f"{prefix}kernel_shape", [4] * (len(shape) - 2))
        if any_taps:
            taps = [float(tap) for size in kernel for tap in rng.normal(size=size) / math.sqrt(size)]
            attributes.setdefault(f"{prefix}taps", taps)
    x = rng.normal(size=shape)
    sprinkle(rng, x, pixels)
    second, third = (rng.normal(size=shape[1]) if is_there else None for is_there in vectors)
    second = np.array(frequencies) if frequencies else second
    x = np.moveaxis(x, 1, -1) if attributes.get("channels_last") else x
    return Case(name, op_type, typed(dtype, x, second, third), attributes, constant)


_BOTH = {"vectors": (True, True)}
_UPSAMPLE = {
    **{
        f"{border}-pads-past-image": blur_row(2, 3, 2, 5, kernel_shape=[5, 7], strides=[3, 2], border=border)
        | {"pads": [3, 1, 0, 6], "crops": [2, -3, -1, 4]}
        for border in BORDERS
    },
    "binomial": blur_row(1, 19, 5, 21, any_taps=False, border="edge", **_BOTH, **ACTIVATIONS["leaky_relu"]),
    "upfirdn": blur_row(2, 3, 7, 9, kernel_shape=[3, 3], pads=[0] * 4, crops=[1, 1, 0, 0], any_taps=False),
    "tall-and-wide": blur_row(1, 1, 19, 270, vectors=(True, False), constant=False),
    "one-pixel": blur_row(3, 5, 1, 1, kernel_shape=[6, 5], vectors=(False, True), **ACTIVATIONS["clip"]),
    "stride-past-taps": blur_row(1, 2, 3, 11, kernel_shape=[1, 3], strides=[2, 5], **_BOTH),
    "taps-past-image": blur_row(1, 2, 3, 70, kernel_shape=[64, 3], strides=[2, 1]),
    "1d": blur_row(2, 2, 1100, kernel_shape=[12], border="edge"),
    "1d-by-4": blur_row(1, 9, 37, kernel_shape=[24], strides=[4], border="wrap", **ACTIVATIONS["relu"]),
    "empty-batch": blur_row(0, 3, 6, 5),
    "not-finite": blur_row(1, 2, 9, 19, kernel_shape=[3, 5], pixels=NOT_FINITE),
}

_BIGVGAN = {"kernel_shape": [12], "up_kernel_shape": [12], "border": "edge", "up_border": "edge", **_BOTH}
_UNFILTERED = {
    "kernel_shape": [1],
    "up_kernel_shape": [1],
    "any_taps": False,
    "strides": [1],
    "up_strides": [1],
}
_ACTIVATION = {
    **{
        f"{border}-pads-past-image": blur_row(
            2, 3, 5, kernel_shape=[7], pads=[13, -2], border=border, **_BOTH
        )
        | {"up_kernel_shape": [5], "up_pads": [1, 7], "up_crops": [-2, 3], "up_border": other}
        for border, other in zip(BORDERS, BORDERS[::-1], strict=True)
    },
    "bigvgan": blur_row(1, 2, 2300, **_BIGVGAN),
    "one-sample": blur_row(2, 5, 1, **_BIGVGAN, constant=False),
    "leaky-by-3": blur_row(1, 3, 150, strides=[3], up_strides=[3], up_kernel_shape=[18], border="wrap")
    | ACTIVATIONS["leaky_relu"],
    "unequal-ratios": blur_row(1, 2, 700, strides=[3], up_strides=[4], auto_pad="SAME_LOWER")
    | {"vectors": (True, False), **ACTIVATIONS["clip"]},
    # Each product with a power of two is exact, so only the sine can be wrong.
    "large-arguments": blur_row(
        1, 6, 90, **_UNFILTERED, frequencies=tuple(2.0**n for n in (6, 13, 15, 19, 30, 99))
    ),
    "empty-batch": blur_row(0, 3, 6, **_BOTH),
    "not-finite": blur_row(1, 2, 90, kernel_shape=[5], up_kernel_shape=[3], pixels=NOT_FINITE, **_BOTH),
}


def table() -> Iterator[Case]:
    yield from variants(functools.partial(_resample, "BlurUpsample"), _UPSAMPLE)
    yield from variants(functools.partial(_resample, "AliasFreeActivation"), _ACTIVATION, layouts=(0,))


def draw(op_type: str, seed: int) -> Case:
    rng = np.random.default_rng(seed)
    is_upsample = op_type == "BlurUpsample"
    rank = pick(rng, 1, 2, 2) if is_upsample else 1
    up = {
        "kernel_shape": ints(rng, rank, 1, pick(rng, 4, 13)),
        "strides": pick(rng, [2] * rank, ints(rng, rank, 1, 4)),
        "border": pick(rng, *BORDERS),
        **pick(rng, {}, {"pads": ints(rng, 2 * rank, 0, 5), "crops": ints(rng, 2 * rank, -3, 9)}),
    }
    row: dict[str, Any] = {
        "vectors": (rng.random() < 0.6, rng.random() < 0.6),
        **{name: rng.random() < 0.5 for name in ("any_taps", "constant")},
        **pick(rng, {}, *ACTIVATIONS.values()),
    }
    if is_upsample:
        row |= up | {"channels_last": pick(rng, 0, 0, 1)}
    else:
        row |= {f"up_{name}": value for name, value in up.items()}
        row |= {"kernel_shape": ints(rng, 1, 1, 13), "border": pick(rng, *BORDERS)}
        row |= {"strides": pick(rng, up["strides"], up["strides"], ints(rng, 1, 1, 4))}
        row |= pick(rng, {}, {"pads": ints(rng, 2, -2, 9)}, {"auto_pad": "SAME_UPPER"})
    sizes = ints(rng, rank - 1, 1, 12) + ints(rng, 1, 1, pick(rng, 4, 20, 80 if rank == 2 else 1500))
    shape = (pick(rng, 1, 1, 2), pick(rng, 1, 2, 3, 8, 19), *sizes)
    return _resample(op_type, f"seed{seed}", pick(rng, "float32", *DTYPES), shape, **row)
