"""Multi-scale deformable attention, as one layer."""

from collections.abc import Sequence
from typing import Unpack

import numpy as np
import onnx
import onnx_ir as ir

from onnxshift.models._net import Feature, Net, Options


def deformable_attention(
    shape: Sequence[int] = (1, 5440, 256),
    levels: Sequence[Sequence[int]] = ((64, 64), (32, 32), (16, 16), (8, 8)),
    heads: int = 8,
    points: int = 4,
    **options: Unpack[Options],
) -> onnx.ModelProto:
    """An encoder's layer on `[N, pixels, channels]`: three projections, then DeformAttention.

    Each pixel of each level is a query, and samples `points` places near itself on every level. Only the
    batch can be dynamic.
    """
    net = Net("deformable_attention", **options)
    dynamic, net.dynamic = net.dynamic, False
    x = net.input("input", shape)
    batch, pixels, channels = x.shape
    if dynamic:
        x.value.shape = ir.Shape(["batch", pixels, channels])

    def project(*sizes: int, gain: float = 1) -> Feature:
        y = net.node("MatMul", x, net.weights(heads * int(np.prod(sizes)), channels, gain=gain).T)
        return net.node("Reshape", y, np.array([0, 0, heads, *sizes]), shape=(batch, pixels, heads, *sizes))

    sizes, count = np.array(levels, np.int64), len(levels) * points
    centres = np.concatenate([(np.indices(size).reshape(2, -1).T + 0.5) / size for size in sizes])
    reference, scale = centres[None, :, None, None, ::-1], 1 / sizes[None, None, None, :, ::-1]
    inputs = project(channels // heads), sizes, project(count, 2, gain=2), project(count)
    model = net.finish(net.ours("DeformAttention", *inputs, None, reference, scale, softmax=1))
    if dynamic:
        model.graph.output[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    return model
