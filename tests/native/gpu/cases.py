"""Cases beside the common table, for the shapes at which the CUDA kernels change their method."""

import functools
import math

from onnxshift.cases import Case, table
from onnxshift.cases.blur_pool import _blur
from onnxshift.cases.case import variants
from onnxshift.cases.deform_conv import _deform

_BAD = (math.inf, math.nan, -math.inf) * 4

_DEFORM = {
    "tile-128": {"shape": (2, 32, 6, 7), "filters": 100, "activation": "relu"},
    "tile-256": {"shape": (1, 64, 9, 8), "filters": 250},
    "tile-256-twice": {"shape": (1, 16, 3, 5), "filters": 500, "kernel": (1, 1), "offset_group": 2},
    "tile-256-thin-runs": {"shape": (1, 8, 5, 4), "filters": 256, "offset_group": 2},
    "tile-128-thrice": {"shape": (1, 24, 4, 3), "filters": 370, "kernel": (1, 2)},
    "split-groups": {"shape": (3, 192, 5, 5), "filters": 24, "group": 2, "offset_group": 3},
    "split-3d": {"shape": (1, 32, 3, 4, 5), "filters": 70, "pixels": _BAD[:1], "sigma": 1},
    "padded-runs": {"shape": (1, 122, 4, 5), "filters": 33, "offset_group": 2, "pixels": _BAD[:2]},
    "depthwise-long-runs": {"shape": (2, 128, 5, 7), "filters": 128, "group": 128, "pixels": _BAD},
    "depthwise-3d": {"shape": (1, 16, 3, 4, 5), "filters": 16, "group": 16, "offset_group": 2},
    "1d-product": {"shape": (2, 16, 90), "filters": 20, "kernel": (5,), "pixels": _BAD[:2]},
}
_BLUR = {
    "bands": {"shape": (2, 2, 75, 111), "kernel_shape": [4, 4], "scale": True, "pixels": _BAD},
    "rectangles": {"shape": (1, 2, 37, 531), "kernel_shape": [5, 5], "bias": True, "pixels": _BAD},
    "rectangles-zero": {
        "shape": (1, 1, 19, 300),
        "kernel_shape": [7, 6],
        "border": "zero",
        "strides": [1, 1],
    },
    "many-planes": {"shape": (3, 25, 14, 14), "kernel_shape": [4, 4], "scale": True, "border": "edge"},
    "widest-pads": {"shape": (1, 3, 9, 10), "kernel_shape": [5, 5], "pads": [4] * 4, "pixels": _BAD[:2]},
    "skipped-pixels": {"shape": (1, 70, 9, 300), "pads": [-1, -3, -2, -290], "pixels": _BAD},
    "skipped-rows": {"shape": (1, 3, 40, 270), "pads": [-3, -5, -20, -1], "pixels": _BAD},
    "1d-tiles": {"shape": (2, 3, 700), "kernel_shape": [5]},
}
_MAX_BLUR = {
    **_BLUR,
    "padded-max": {"shape": (1, 2, 35, 290), "max_pads": [1] * 4, "mean": -3, "pixels": _BAD},
    "max-along-rows": {"shape": (1, 4, 12, 13), "max_kernel_shape": [1, 2], "max_pads": [0, 1, 0, 0]},
    "large-window": {"shape": (2, 8, 20, 30), "max_kernel_shape": [7, 29], "max_pads": [3, 9, 6, 20]},
    "large-window-3d": {"shape": (1, 3, 9, 8, 7), "max_kernel_shape": [5, 6, 2], "pixels": _BAD[:2]},
}


@functools.cache
def gpu_table() -> tuple[Case, ...]:
    return (
        *table(),
        *variants(_deform, _DEFORM),
        *variants(functools.partial(_blur, "BlurPool"), _BLUR),
        *variants(functools.partial(_blur, "MaxBlurPool"), _MAX_BLUR),
    )
