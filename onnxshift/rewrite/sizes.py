"""Formulas for dynamic sizes that reach across our own nodes."""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from onnxshift.graph.read import attribute, is_op, static_dim
from onnxshift.graph.sizes import Sizes, Sketch, slid
from onnxshift.spec import DOMAIN


class OurSizes(Sizes):
    def sketch(self, node: ir.Node) -> Sequence[Sketch]:
        if not is_op(node, "BlurPool", "MaxBlurPool", "DeformConv", domain=DOMAIN):
            return super().sketch(node)
        is_deformable = node.op_type == "DeformConv"
        if (shape := self.shape(node.inputs[2 if is_deformable else 0])) is None:
            return []
        sizes: list[Any] = list(shape)
        is_last = attribute(node, "channels_last", 0)
        if is_deformable:
            sizes[-1 if is_last else 1] = static_dim(node.inputs[1], 0)
            return [sizes]
        rank = len(kernel := attribute(node, "kernel_shape"))
        for a, at in enumerate(range(2 - is_last, 2 - is_last + rank)):
            if node.op_type == "MaxBlurPool":
                window, pads = attribute(node, "max_kernel_shape"), attribute(node, "max_pads")
                sizes[at] = slid(sizes[at], window[a], 1, sum(pads[a::rank]))
            is_same = attribute(node, "auto_pad", "NOTSET") != "NOTSET"
            padding = kernel[a] - 1 if is_same else sum(attribute(node, "pads")[a::rank])
            sizes[at] = slid(sizes[at], kernel[a], attribute(node, "strides")[a], padding)
        return [sizes]
