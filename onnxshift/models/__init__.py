"""Seeded builders of ONNX models with random weights, for tests, benchmarks and the demo.

Each takes the input's shape first, and these keywords:

- `fused`: `ai.onnxshift` nodes with their bodies, in place of standard ops. Both forms give the same result.
- `dynamic`: a dynamic batch and image size.
- `dtype` and `seed`.

The input is named `input` and the output `output`. `example_inputs` draws inputs that fit.
"""

from onnxshift.models._attention import deformable_attention
from onnxshift.models._gather_form import gather_form
from onnxshift.models._layers import (
    blur_pool,
    conv3x3,
    conv_blur_pool,
    deform_conv,
    deformable_block,
    max_blur_pool,
    per_channel_block,
    tensorflow_block,
)
from onnxshift.models._net import EXAMPLE_ROUNDING, Feature, Net, example_inputs
from onnxshift.models._networks import birefnet_pyramid, centernet_neck, mobilenet_v2, resnet
from onnxshift.models._quantized import quantized_blur_pool, quantized_conv_to_float, quantized_deform_conv
from onnxshift.models._resample import alias_free_activation, blur_upsample
from onnxshift.models._roi import deform_ps_roi_pool, deform_roi_pool

__all__ = [
    "EXAMPLE_ROUNDING",
    "Feature",
    "Net",
    "alias_free_activation",
    "birefnet_pyramid",
    "blur_pool",
    "blur_upsample",
    "centernet_neck",
    "conv3x3",
    "conv_blur_pool",
    "deform_conv",
    "deform_ps_roi_pool",
    "deform_roi_pool",
    "deformable_attention",
    "deformable_block",
    "example_inputs",
    "gather_form",
    "max_blur_pool",
    "mobilenet_v2",
    "per_channel_block",
    "quantized_blur_pool",
    "quantized_conv_to_float",
    "quantized_deform_conv",
    "resnet",
    "tensorflow_block",
]
