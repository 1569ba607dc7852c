"""Cases of Conv3x3. A row's shape is channels first in both layouts."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from onnxshift.cases.case import ACTIVATIONS, DTYPES, Case, generator, ints, pick, sprinkle, typed, variants
from onnxshift.spec import Conv3x3


def _conv(
    name: str,
    dtype: str,
    shape: tuple[int, ...],
    filters: int,
    *,
    bias: bool = True,
    addend: bool = True,
    pixels: tuple[float, ...] = (),
    constant: bool = True,
    **attributes: Any,
) -> Case:
    name = f"Conv3x3-{name}"
    rng, spec = generator(name), Conv3x3.create(attributes)
    x, w = rng.normal(size=shape), rng.normal(size=(filters, shape[1], 3, 3)) / math.sqrt(9 * shape[1])
    sprinkle(rng, x, pixels)
    x = np.moveaxis(x, 1, -1) if spec.channels_last else x
    output: Any = spec.output_shape(x.shape, w.shape, None, None)
    optional = (rng.normal(size=filters) if bias else None, rng.normal(size=output) if addend else None)
    return Case(name, "Conv3x3", typed(dtype, x, w, *optional), attributes, constant)


_ROWS: dict[str, dict[str, Any]] = {
    "residual": {"shape": (1, 32, 13, 14), "filters": 48, "activation": "relu"},
    "offsets": {"shape": (2, 48, 9, 12), "filters": 27, "addend": False, "transpose_output": 1},
    "uneven": {"shape": (2, 19, 7, 6), "filters": 5, "pads": [0, 2, 3, 1], "transpose_output": 1}
    | {"bias": False, "constant": False, **ACTIVATIONS["clip"]},
    "wide": {"shape": (1, 144, 10, 9), "filters": 80},
    "wide-and-tiny": {"shape": (1, 144, 2, 3), "filters": 16},
    "empty-batch": {"shape": (0, 3, 6, 5), "filters": 2},
    "not-finite": {"shape": (1, 16, 12, 13), "filters": 16, "pixels": (math.inf, math.nan)},
}


def table() -> Iterator[Case]:
    return variants(_conv, _ROWS)


def draw(op_type: str, seed: int) -> Case:
    rng = np.random.default_rng(seed)
    return _conv(
        f"seed{seed}",
        pick(rng, "float32", *DTYPES),
        (pick(rng, 1, 1, 2, 3), pick(rng, 1, 3, 16, 19, 40), *ints(rng, 2, 1, pick(rng, 4, 16))),
        pick(rng, 1, 5, 16, 35),
        bias=rng.random() < 0.5,
        addend=rng.random() < 0.5,
        constant=rng.random() < 0.5,
        pads=pick(rng, [1] * 4, ints(rng, 4, 0, 2)),
        channels_last=pick(rng, 0, 1),
        transpose_output=pick(rng, 0, 0, 1),
        **pick(rng, *ACTIVATIONS.values()),
    )
