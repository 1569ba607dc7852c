"""The ops in numpy: float64 inside, with the result in the input's type.

Each function takes the inputs and attributes of docs/ops.md. `OPS` serves as `new_ops` of
`onnx.reference.ReferenceEvaluator`.
"""

import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from onnxshift.reference._blur_pool import blur_pool, max_blur_pool
from onnxshift.reference._conv3x3 import conv3x3
from onnxshift.reference._conv_blur_pool import conv_blur_pool
from onnxshift.reference._deform_attention import attention_points as attention_points
from onnxshift.reference._deform_attention import deform_attention
from onnxshift.reference._deform_conv import deform_conv
from onnxshift.reference._quantized import (
    quantized_blur_pool,
    quantized_conv_to_float,
    quantized_deform_conv,
    quantized_max_blur_pool,
)
from onnxshift.reference._resample import alias_free_activation, blur_upsample
from onnxshift.reference._roi_pool import deform_ps_roi_pool, deform_roi_pool

if TYPE_CHECKING:
    from onnxshift.reference._evaluator import OPS as OPS

FUNCTIONS: dict[str, Callable[..., np.ndarray]] = {
    "BlurPool": blur_pool,
    "MaxBlurPool": max_blur_pool,
    "DeformConv": deform_conv,
    "ConvBlurPool": conv_blur_pool,
    "Conv3x3": conv3x3,
    "DeformAttention": deform_attention,
    "BlurUpsample": blur_upsample,
    "AliasFreeActivation": alias_free_activation,
    "DeformRoIPool": deform_roi_pool,
    "DeformPSRoIPool": deform_ps_roi_pool,
    "QuantizedDeformConv": quantized_deform_conv,
    "QuantizedConvToFloat": quantized_conv_to_float,
    "QuantizedBlurPool": quantized_blur_pool,
    "QuantizedMaxBlurPool": quantized_max_blur_pool,
}


def __getattr__(name: str) -> Any:
    if name == "OPS":  # onnx.reference is slow to import
        return importlib.import_module(f"{__name__}._evaluator").OPS
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
