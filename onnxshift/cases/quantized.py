"""Cases of the ops on 8-bit data. A row's shape is channels last."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from onnxshift.cases.case import ACTIVATIONS, Case, generator, ints, pick, sprinkle, typed
from onnxshift.spec import SPECS

_TYPES = ("uint8", "int8")
_DEVIATION = 74  # of uniform bytes


def _start(rng: np.random.Generator, dtype: str, shape: Any, *tensors: str) -> tuple[np.ndarray, dict]:
    """X over its whole range, and a quantization for each tensor that gives it values near 1."""
    lowest = np.iinfo(dtype).min
    attributes: dict[str, Any] = {}
    for tensor in tensors:
        attributes[f"{tensor}_scale"] = rng.uniform(1, 2) / _DEVIATION
        attributes[f"{tensor}_zero_point"] = lowest + pick(rng, 0, 255, *ints(rng, 4, 90, 160))
    return rng.integers(lowest, lowest + 256, shape).astype(dtype), attributes


def _conv(
    op_type: str,
    name: str,
    dtype: str,
    shape: tuple[int, ...],
    filters: int,
    *,
    kernel: tuple[int, ...] = (3, 3),
    bias: bool = True,
    mask: bool = True,
    sigma: float = 2,
    wild: tuple[float, ...] = (),
    extreme: bool = False,
    constant: bool = True,
    **attributes: Any,
) -> Case:
    """`wild` values are scattered over the float inputs. `extreme` makes every product the largest one."""
    name = f"{op_type}-{name}-{dtype}"
    rng, deformable = generator(name), op_type == "QuantizedDeformConv"
    x, quantization = _start(rng, dtype, shape, *(("x", "sample", "y") if deformable else ("x",)))
    attributes = quantization | {"pads": [size // 2 for size in kernel] * 2} | attributes
    spec: Any = SPECS[op_type].create(attributes)
    w = rng.integers(-128, 128, (filters, shape[-1] // spec.group, *kernel)).astype(np.int8)
    w_scale = rng.uniform(0.5, 1.5, filters) / (_DEVIATION * math.sqrt(w[0].size))
    if extreme:
        x[...], w[::2], w[1::2], w_scale = np.iinfo(dtype).max, -128, 127, w_scale / math.sqrt(w[0].size) / 9
        attributes |= {
            name: np.iinfo(dtype).min for name in quantization if name[0] != "y" and "zero" in name
        }
    b = rng.normal(size=filters) if bias else None
    if not deformable:
        return Case(name, op_type, (x, w, *typed("float32", w_scale, b)), attributes, constant)
    pixels = spec.output_shape(shape, w.shape, None, None, None, None)[:3]
    taps = spec.offset_group * math.prod(kernel)
    offset = rng.normal(0, sigma, (*pixels, taps * (2 + spec.mask_in_offset)))
    gains = rng.uniform(-0.5, 1.5, (*pixels, taps))
    for array in (offset, gains):
        sprinkle(rng, array, wild)
    floats = typed("float32", w_scale, offset, b, gains if mask and not spec.mask_in_offset else None)
    return Case(name, op_type, (x, w, *floats), attributes, constant)


def _blur(
    op_type: str,
    name: str,
    dtype: str,
    shape: tuple[int, ...],
    kernel: tuple[int, ...] = (3, 3),
    *,
    own: str = "",
    bias: bool = False,
    zero_point: bool = False,
    wild: tuple[float, ...] = (),
    constant: bool = True,
    **attributes: Any,
) -> Case:
    """`own` has the initials of what each channel has its own of: filter, scale and zero point."""
    name = f"{op_type}-{name}-{dtype}"
    rng = generator(name)
    x, quantization = _start(rng, dtype, shape, "x", "y")
    filters, scales, points = (shape[-1] if initial in own else 1 for initial in "fsz")
    w = rng.integers(-128, 128, (filters, 1, *kernel)).astype(np.int8)
    w_scale = rng.uniform(0.3, 1, scales) / (_DEVIATION * math.sqrt(w[0].size))
    sprinkle(rng, w_scale, wild)
    floats = typed("float32", w_scale, rng.normal(size=shape[-1]) if bias else None)
    w_zero_point = rng.integers(-128, 128, points).astype(np.int8) if zero_point else None
    attributes = quantization | {"kernel_shape": list(kernel)} | attributes
    return Case(name, op_type, (x, w, *floats, w_zero_point), attributes, constant)


def _row(*arguments: Any, **settings: Any) -> tuple[tuple, dict[str, Any]]:
    return arguments, settings


_WILD = (math.nan, math.inf, -math.inf, 1e30, -1e30, 3e9, -(2.0**24), 200.0, -200.0)
_UNEVEN = {"kernel": (3, 2), "strides": [2, 1], "dilations": [1, 3], "pads": [2, 0, 1, 3]}
_CONV_ROWS = {
    **{name: _row((2, 7, 6, 5), 7, **activation) for name, activation in ACTIVATIONS.items()},
    "uneven": _row((2, 11, 9, 6), 5, bias=False, **_UNEVEN),
    "wide": _row((1, 9, 13, 64), 115, constant=False),
    "groups-of-6": _row((3, 2, 3, 30), 35, group=5, kernel=(1, 1)),
    "depthwise": _row((1, 6, 7, 19), 19, group=19),
    "deepest": _row((1, 2, 2, 2**14), 2, kernel=(2, 2), pads=[0] * 4, extreme=True),
    "empty-batch": _row((0, 5, 6, 4), 3),
}
_DEFORM_ROWS = {
    **_CONV_ROWS,
    "deepest": _row((1, 2, 2, 2**14), 2, kernel=(2, 2), pads=[0] * 4, extreme=True, sigma=0, mask=False),
    **{f"{n}-an-offset-group": _row((1, 6, 7, 2 * n), 9, offset_group=2) for n in (1, 8, 13, 32, 70)},
    "logits": _row((2, 5, 6, 16), 17, mask_in_offset=1, offset_group=2, sigma=5, wild=_WILD * 4),
    "wild-offsets": _row((1, 6, 7, 16), 5, wild=_WILD * 8),
    "xy-scaled": _row((1, 9, 8, 6), 4, offset_group=2, offset_order="xy", offset_scale=-0.7, **_UNEVEN),
    "groups-cross": _row((1, 5, 4, 60), 34, group=2, offset_group=3, mask=False),
    "depthwise": _row((1, 6, 7, 32), 32, group=32, offset_group=2, offset_order="xy", kernel=(2, 3)),
    "thin-groups": _row((1, 6, 7, 40), 40, group=40, offset_group=4),
    "tiny-images": _row((53, 2, 3, 18), 20, sigma=0.7),
}
_BLUR_ROWS = {
    **{name: _row((2, 7, 6, 19), bias=True, **activation) for name, activation in ACTIVATIONS.items()},
    "own-filters": _row((1, 9, 8, 70), (4, 4), own="fsz", zero_point=True, border="zero", constant=False),
    "uneven": _row((1, 6, 9, 3), (2, 5), strides=[1, 3], pads=[-1, 11, 3, 0], border="wrap", zero_point=True),
    "few-channels": _row((1, 3, 61, 2), own="fs", bias=True),
    "same": _row((1, 8, 5, 32), auto_pad="SAME_LOWER", border="edge", own="s", wild=_WILD[:3]),
    "empty-batch": _row((0, 5, 6, 4)),
}
_MAX_ROWS = {
    **{name: _BLUR_ROWS[name] for name in ("relu", "clip", "own-filters", "uneven", "same")},
    "padded-max": _row((2, 9, 8, 64), max_kernel_shape=[3, 2], max_pads=[1, 0, 2, 1]),
}


def table() -> Iterator[Case]:
    """The two types take turns."""
    for op_type, build, rows in (
        ("QuantizedDeformConv", _conv, _DEFORM_ROWS),
        ("QuantizedConvToFloat", _conv, _CONV_ROWS),
        ("QuantizedBlurPool", _blur, _BLUR_ROWS),
        ("QuantizedMaxBlurPool", _blur, _MAX_ROWS),
    ):
        for index, (name, (arguments, settings)) in enumerate(rows.items()):
            yield build(op_type, name, _TYPES[index % 2], *arguments, **settings)


def draw(op_type: str, seed: int) -> Case:
    rng = np.random.default_rng(seed)
    channels = pick(rng, 1, 2, 3, 4, 6, 8, 12, 16, 19, 24, 32, 40, 64, 72)
    start = (
        op_type,
        f"seed{seed}",
        pick(rng, *_TYPES),
        (pick(rng, 1, 1, 2, 3), *ints(rng, 2, 1, 11), channels),
    )
    settings: dict[str, Any] = {
        "kernel": tuple(ints(rng, 2, 1, 4)),
        "strides": ints(rng, 2, 1, pick(rng, 1, 3)),
        "bias": rng.random() < 0.6,
        "constant": rng.random() < 0.6,
        **pick(rng, *ACTIVATIONS.values()),
    }
    if op_type == "QuantizedMaxBlurPool":
        settings |= {"max_kernel_shape": ints(rng, 2, 1, 3), "max_pads": ints(rng, 4, 0, pick(rng, 0, 1))}
    if "Blur" in op_type:
        return _blur(
            *start,
            own=pick(rng, "", "s", "fs", "fsz", "z"),
            zero_point=rng.random() < 0.5,
            pads=ints(rng, 4, -1, 4),
            border=pick(rng, "reflect", "edge", "zero", "wrap"),
            auto_pad=pick(rng, "NOTSET", "NOTSET", "SAME_UPPER", "SAME_LOWER"),
            **settings,
        )
    divisors = [n for n in range(1, channels + 1) if channels % n == 0]
    group = pick(rng, 1, 1, channels, pick(rng, *divisors))
    if op_type == "QuantizedDeformConv":
        settings |= {
            "offset_group": pick(rng, 1, pick(rng, *divisors)),
            "offset_scale": pick(rng, 1.0, 1.0, 2.0, 0.6),
            "offset_order": pick(rng, "yx", "yx", "xy"),
            "mask_in_offset": pick(rng, 0, 0, 1),
            "mask": rng.random() < 0.6,
            "sigma": pick(rng, 0.3, 2, 2, 8),
            "wild": pick(rng, (), (), _WILD),
        }
    filters = group * pick(rng, 1, 1, 2, 3, *((8, 17, 33, 70) if group <= 4 else ()))
    dilations = ints(rng, 2, 1, pick(rng, 1, 3))
    return _conv(*start, filters, group=group, dilations=dilations, pads=ints(rng, 4, 0, 3), **settings)
