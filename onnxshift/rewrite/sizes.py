"""Formulas for dynamic sizes that reach across our own nodes."""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from onnxshift.graph.read import attribute, is_op, static_dim
from onnxshift.graph.sizes import Sizes, Sketch, slid
from onnxshift.spec import DOMAIN

_CONV_PADS = {"Conv3x3": "pads", "ConvBlurPool": "conv_pads"}


class OurSizes(Sizes):
    def sketch(self, node: ir.Node) -> Sequence[Sketch]:
        if not is_op(node, "BlurPool", "MaxBlurPool", "DeformConv", *_CONV_PADS, domain=DOMAIN):
            return super().sketch(node)
        is_deformable = node.op_type == "DeformConv"
        if (shape := self.shape(node.inputs[2 if is_deformable else 0])) is None:
            return []
        sizes: list[Any] = list(shape)
        is_last = attribute(node, "channels_last", 0)
        if is_deformable:
            sizes[-1 if is_last else 1] = static_dim(node.inputs[1], 0)
            return [sizes]
        if node.op_type in _CONV_PADS:  # Rewrites see these channels first.
            pads = attribute(node, _CONV_PADS[node.op_type], [1] * 4)
            convolved = (slid(size, 3, 1, sum(pads[a::2])) for a, size in enumerate(sizes[2:]))
            sizes = [sizes[0], static_dim(node.inputs[1], 0), *convolved]
        if node.op_type == "Conv3x3":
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
