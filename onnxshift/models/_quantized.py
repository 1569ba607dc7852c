"""Single layers on 8-bit data. Each takes uint8, channels last, and any attribute of its op."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnxshift import opset
from onnxshift.models._layers import start
from onnxshift.models._net import EXAMPLE_ROUNDING, Feature, Net
from onnxshift.spec import QuantizedDeformConv


def quantized_deform_conv(
    shape: Sequence[int] = (1, 128, 128, 64), filters: int = 64, size: int = 3, **settings: Any
) -> onnx.ModelProto:
    """With the inputs `input`, `offset` and `mask`, and the weights of `deform_conv`, rounded."""
    net, x, attributes = _start("quantized_deform_conv", shape, settings, "x", "sample", "y")
    weights, attributes = _weights(net, x, filters, size, attributes)
    spec = QuantizedDeformConv.create(attributes)
    pixels: Any = spec.output_shape(x.shape, weights[0].shape, *[None] * 4)[:3]
    taps = spec.offset_group * size * size
    offset = net.input("offset", (*pixels, taps * (2 + spec.mask_in_offset)), channels_last=True)
    mask = None if spec.mask_in_offset else net.input("mask", (*pixels, taps), channels_last=True)
    y = net.ours("QuantizedDeformConv", x, *weights, offset, net.bias(filters), mask, **attributes)
    return net.finish(y, ir.DataType.UINT8)


def quantized_conv_to_float(
    shape: Sequence[int] = (1, 128, 128, 64), filters: int = 27, size: int = 3, **settings: Any
) -> onnx.ModelProto:
    """The convolution that makes a deformable layer's offsets and mask."""
    net, x, attributes = _start("quantized_conv_to_float", shape, settings, "x")
    weights, attributes = _weights(net, x, filters, size, attributes)
    return net.finish(net.ours("QuantizedConvToFloat", x, *weights, net.bias(filters), **attributes))


def quantized_blur_pool(
    shape: Sequence[int] = (1, 56, 56, 128), size: int = 3, **settings: Any
) -> onnx.ModelProto:
    """A binomial blur of `size` taps on each axis, after a max if there is a `max_kernel_shape`."""
    net, x, attributes = _start("quantized_blur_pool", shape, settings, "x", "y")
    weights = opset.quantize_weights(np.outer(opset.binomial(size), opset.binomial(size))[None, None])
    op_type = "QuantizedMaxBlurPool" if "max_kernel_shape" in attributes else "QuantizedBlurPool"
    y = net.ours(op_type, x, *weights, None, None, kernel_shape=[size] * 2, **attributes)
    return net.finish(y, ir.DataType.UINT8)


def _start(
    name: str, shape: Sequence[int], settings: dict[str, Any], *tensors: str
) -> tuple[Net, Feature, dict[str, Any]]:
    net, x, attributes = start(name, shape, settings | {"channels_last": 1, "dtype": "float32"})
    x.value.dtype = ir.DataType.UINT8
    del attributes["channels_last"]
    rounding = {f"{tensor}_{key}": value for tensor in tensors for key, value in EXAMPLE_ROUNDING.items()}
    return net, x, rounding | attributes


def _weights(
    net: Net, x: Feature, filters: int, size: int, attributes: dict[str, Any]
) -> tuple[tuple[np.ndarray, np.ndarray], dict[str, Any]]:
    """With the attributes, which pad by half the dilated kernel unless they have pads."""
    spec = QuantizedDeformConv.create(attributes)
    w = net.weights(filters, x.channels // spec.group, size, size)
    return opset.quantize_weights(w), {
        "pads": [step * (size // 2) for step in spec.dilations] * 2
    } | attributes
