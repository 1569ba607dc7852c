"""Reads a depthwise Conv as one separable filter."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxshift.errors import Declined
from onnxshift.graph.constants import constant, require_constant
from onnxshift.graph.read import attribute, input_at, is_op, producer, static_dim
from onnxshift.graph.window import Padding, Window, read_window
from onnxshift.rewrite import filters
from onnxshift.rewrite.limits import require_supported, without_zeros

# A filter this close to a blur earns a reason in the report. Other depthwise layers are passed over.
RESEMBLANCE = 0.05


@dataclass(frozen=True)
class Depthwise:
    window: Window
    filter: filters.Filter
    bias: ir.Value | None
    channels: int
    dtype: ir.DataType

    @property
    def padding(self) -> Padding:
        return Padding("zero", np.reshape(self.window.pads, (2, self.window.rank)))


def read_depthwise(conv: ir.Node) -> Depthwise:
    """Takes a Conv that `resembles_blur`."""
    if producer(conv.inputs[1], "DequantizeLinear"):
        raise Declined("it is inside a quantized region")
    weights = require_constant(conv.inputs[1], "the filter")
    channels, window = len(weights), read_window(conv, weights.shape[2:])
    dtype = ir.DataType.from_numpy(weights.dtype)
    require_supported(dtype, window.kernel)
    if max(window.dilations) > 1:
        raise Declined("the filter is dilated")
    blur = filters.factor(weights[:, 0])
    if blur is None:
        raise Declined("the channels do not share one separable filter")
    return Depthwise(window, blur, without_zeros(input_at(conv, 2), channels), channels, dtype)


def require_float_region(x: ir.Value, last: ir.Node) -> None:
    """Takes a layer's input and its last node."""
    if producer(x, "DequantizeLinear") or any(is_op(node, "QuantizeLinear") for node in last.successors()):
        raise Declined("it is inside a quantized region")


def resembles_blur(conv: ir.Node) -> bool:
    """Tells whether a Conv is depthwise, and has a blur's padding or about a blur's filter."""
    weight, channels = input_at(conv, 1), attribute(conv, "group", 1)
    if weight is None or static_dim(weight, 1) not in (None, 1):  # Settled without reading the weights.
        return False
    if (dequantize := producer(weight, "DequantizeLinear")) is not None:
        weight = dequantize.inputs[0] or weight
    weights = constant(weight) if weight.const_value is None else weight.const_value.numpy()
    pad = producer(conv.inputs[0], "Pad")
    has_border = pad is not None and attribute(pad, "mode", "constant") != "constant"
    if weights is None:
        return has_border and channels > 1
    kernel = list(weights.shape[2:])
    return (
        weights.shape[:2] == (channels, 1)
        and static_dim(conv.inputs[0], 1) in (None, channels)
        and 1 <= len(kernel) <= 3
        and max(kernel) > 1
        and attribute(conv, "kernel_shape", kernel) == kernel
        and (has_border or filters.factor(weights[:, 0].astype(np.float64), RESEMBLANCE) is not None)
    )
