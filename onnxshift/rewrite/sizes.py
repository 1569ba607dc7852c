"""Formulas for dynamic sizes that reach across our own nodes."""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from onnxshift.graph.read import attribute, is_op, static_dim
from onnxshift.graph.sizes import Sizes, Sketch, slid
from onnxshift.opset import read_spec
from onnxshift.spec import DOMAIN

_CONV_PADS = {"Conv3x3": "pads", "ConvBlurPool": "conv_pads"}


class OurSizes(Sizes):
    def sketch(self, node: ir.Node) -> Sequence[Sketch]:
        if is_op(node, "BlurUpsample", "AliasFreeActivation", domain=DOMAIN):
            return [self._resampled(node)]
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

    def _resampled(self, node: ir.Node) -> Sketch:
        spec: Any = read_spec(node)
        up, sizes = getattr(spec, "upsampling", spec), list(self.shape(node.inputs[0]) or ())
        for a, at in enumerate(range(2 - up.channels_last, 2 - up.channels_last + up.rank)):
            sizes[at] = sizes[at] * up.strides[a] + up.added(a)
        if up is not spec:
            padding = sum(spec.pads) if spec.auto_pad == "NOTSET" else spec.kernel_shape[0] - 1
            sizes[2] = slid(sizes[2], spec.kernel_shape[0], spec.strides[0], padding)
        return sizes
