"""The ops in numpy: float64 inside, with the result in the input's type.

Each function takes the inputs and attributes of docs/ops.md. `OPS` serves as `new_ops` of
`onnx.reference.ReferenceEvaluator`.
"""

import importlib
from typing import TYPE_CHECKING, Any

from onnxshift.reference._blur_pool import BlurPool, MaxBlurPool, blur_pool, max_blur_pool
from onnxshift.reference._conv_blur_pool import ConvBlurPool, conv_blur_pool
from onnxshift.reference._deform_conv import DeformConv, deform_conv
from onnxshift.reference._op import Op
from onnxshift.reference._roi_pool import DeformPSRoIPool, DeformRoIPool, deform_ps_roi_pool, deform_roi_pool

if TYPE_CHECKING:
    from onnxshift.reference._evaluator import OPS

__all__ = [
    "OPS",
    "SPECS",
    "blur_pool",
    "conv_blur_pool",
    "deform_conv",
    "deform_ps_roi_pool",
    "deform_roi_pool",
    "max_blur_pool",
]

# Each op's attributes, checks, output shape and arithmetic, by op type.
SPECS: dict[str, type[Op]] = {
    "BlurPool": BlurPool,
    "MaxBlurPool": MaxBlurPool,
    "DeformConv": DeformConv,
    "ConvBlurPool": ConvBlurPool,
    "DeformRoIPool": DeformRoIPool,
    "DeformPSRoIPool": DeformPSRoIPool,
}


def __getattr__(name: str) -> Any:
    if name == "OPS":  # onnx.reference is slow to import
        return importlib.import_module(f"{__name__}._evaluator").OPS
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
