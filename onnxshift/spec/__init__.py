"""Each op of docs/ops.md, stated once: its inputs and their types, attributes, limits and output shape."""

from onnxshift.errors import OnnxShiftError
from onnxshift.spec.blur_pool import BlurPool, MaxBlurPool
from onnxshift.spec.conv3x3 import Conv3x3
from onnxshift.spec.conv_blur_pool import ConvBlurPool
from onnxshift.spec.deform_attention import DeformAttention
from onnxshift.spec.deform_conv import DeformConv
from onnxshift.spec.op import Op
from onnxshift.spec.quantized import (
    QuantizedBlurPool,
    QuantizedConvToFloat,
    QuantizedDeformConv,
    QuantizedMaxBlurPool,
)
from onnxshift.spec.resample import AliasFreeActivation, BlurUpsample
from onnxshift.spec.roi_pool import DeformPSRoIPool, DeformRoIPool

DOMAIN = "ai.onnxshift"
VERSION = 1
SPECS: dict[str, type[Op]] = {
    op.__name__: op
    for op in (
        BlurPool,
        MaxBlurPool,
        DeformConv,
        ConvBlurPool,
        Conv3x3,
        BlurUpsample,
        AliasFreeActivation,
        DeformRoIPool,
        DeformPSRoIPool,
        DeformAttention,
        QuantizedDeformConv,
        QuantizedConvToFloat,
        QuantizedBlurPool,
        QuantizedMaxBlurPool,
    )
}


def spec_of(op_type: str) -> type[Op]:
    if op_type not in SPECS:
        raise OnnxShiftError(f"{DOMAIN} has no op {op_type!r}; it has {', '.join(SPECS)}")
    return SPECS[op_type]
