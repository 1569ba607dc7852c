"""Lets the calibration see the range of a deformable layer's samples, which no tensor of the model holds.

A sample is its mask times a blend of four pixels. The product of the two ranges would cover it, but is about
twice too wide, and rounding the samples is the layer's largest error.
"""

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxshift import opset
from onnxshift.graph.build import Builder
from onnxshift.graph.read import channel_order, static_shape
from onnxshift.opset import present
from onnxshift.spec import DOMAIN


def add_probe(node: ir.Node) -> ir.Value | None:
    """Adds a tensor that nothing reads, and whose range holds every sample. Without a mask, X's range does.

    It samples the largest and the smallest channel of each pixel, so it is about as large as the offsets.
    """
    spec: Any = opset.read_spec(node) if node.op_type == "DeformConv" else None
    if spec is None or not (spec.mask_in_offset or present(node.inputs[4])):
        return None
    build, groups = Builder(node), spec.offset_group
    x, weights, offset, _, mask = node.inputs
    shape: Any = static_shape(weights)
    run, taps = [shape[1] * spec.group // groups, 1, 1], math.prod(shape[2:])
    one_tap_each = np.tile(np.eye(taps, dtype=np.float32).reshape(taps, 1, *shape[2:]), (groups, 1, 1, 1))
    attributes = opset.written(spec) | {"group": groups, "activation": "none"}

    def moved(image: Any, to_last: bool) -> ir.Value:
        return build.op("Transpose", image, perm=channel_order(2, to_last)) if spec.channels_last else image

    def largest(volume: ir.Value) -> ir.Value:
        planes = build.op("Squeeze", build.op("MaxPool", volume, kernel_shape=run, strides=run), [1])
        operands = moved(planes, to_last=True), one_tap_each, offset, np.empty(0, np.float32), mask
        return build.op("DeformConv", *operands, domain=DOMAIN, **attributes)

    volume = build.op("Unsqueeze", moved(x, to_last=False), [1])
    probe = build.op("Concat", largest(volume), build.op("Neg", largest(build.op("Neg", volume))), axis=0)
    probe.dtype = ir.DataType.FLOAT
    return probe
