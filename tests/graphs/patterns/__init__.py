"""The table of patterns, with how often each is drawn.

A pattern takes the builder and an image `[N, C, spatial...]`, adds nodes, and returns another image.
It draws its near misses too. Where it does not fit the image, it or a node's rule raises ValueError.
"""

from tests.graphs.patterns import (
    attention,
    attention_nodes,
    blur,
    control,
    deformable,
    dense,
    ordinary,
    quantized,
    resample,
    roi,
    spelled_blur,
    spelled_deformable,
)

PATTERNS = {
    blur.blur: 12,
    blur.channels_last_blur: 3,
    blur.blur_padded_by_size: 1.5,
    spelled_blur.blur_then_slices: 4,
    spelled_blur.channels_in_batch: 2,
    resample.transposed_blur: 4,
    resample.inserted_zeros: 3,
    resample.alias_free: 5,
    quantized.qdq_blur: 4,
    quantized.operator_blur: 3,
    dense.conv_blur: 8,
    dense.residual_block: 3,
    dense.causal_conv: 1,
    dense.masked_conv: 2,
    dense.partial_conv: 1,
    deformable.standard: 9,
    deformable.gather_form: 2,
    deformable.mmcv: 2.5,
    deformable.dcnv2: 2,
    deformable.torchvision: 0.7,
    deformable.dcnv3: 1,
    spelled_deformable.dcnv3_grid_sample: 2,
    spelled_deformable.four_gathers: 2,
    attention.grid_sample_form: 5,
    attention_nodes.attention_node: 1.5,
    roi.roi_pool: 0.7,
    roi.position_sensitive_pool: 0.3,
    ordinary.pointwise: 2,
    ordinary.join: 3,
    ordinary.strided: 1.5,
    ordinary.upsample: 4,
    ordinary.gate: 1,
    ordinary.by_shape: 2,
    control.branch: 3,
    control.loop: 1.5,
    control.function: 1.5,
}
