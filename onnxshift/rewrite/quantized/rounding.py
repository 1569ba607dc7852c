"""Reads and writes how tensors are rounded to 8 bits."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxshift.errors import Declined
from onnxshift.graph.build import Builder
from onnxshift.graph.constants import require_constant
from onnxshift.graph.read import attribute, input_at, is_op, producer

QUANTIZE, DEQUANTIZE = "QuantizeLinear", "DequantizeLinear"
PER_CHANNEL_OPSET = 13
_BYTES = (np.uint8, np.int8)


@dataclass(frozen=True)
class Rounding:
    """The integer `q` of a tensor stands for `(q - zero_point) * scale`."""

    scale: float
    zero_point: int
    dtype: ir.DataType

    def attributes(self, tensor: str) -> dict[str, Any]:
        """What our integer ops call these."""
        return {f"{tensor}_scale": self.scale, f"{tensor}_zero_point": self.zero_point}

    @property
    def operands(self) -> tuple[np.ndarray, np.ndarray]:
        """What the standard ops take."""
        return np.array(self.scale, np.float32), np.array(self.zero_point, self.dtype.numpy())

    def quantize(self, build: Builder, x: ir.Value) -> ir.Value:
        return self._write(build, QUANTIZE, x, self.dtype)

    def dequantize(self, build: Builder, x: ir.Value) -> ir.Value:
        return self._write(build, DEQUANTIZE, x, ir.DataType.FLOAT)

    def _write(self, build: Builder, op_type: str, x: ir.Value, dtype: ir.DataType) -> ir.Value:
        y = build.op(op_type, x, *self.operands)
        y.dtype, y.shape = dtype, x.shape and x.shape.copy()
        return y


def read_rounding(node: ir.Node, at: int = 1) -> Rounding:
    """Reads the scale at this input and the zero point after it, where they hold for a whole tensor."""
    scale, zero_point = _parameters(node, at)
    if scale.size != 1 or zero_point.size != 1:
        raise Declined("an activation has more than one scale")
    if not 0 < scale.item() < np.inf:
        raise Declined("a scale is not positive and finite")
    return Rounding(scale.item(), zero_point.item(), ir.DataType.from_numpy(zero_point.dtype))


@dataclass(frozen=True)
class Filters:
    """int8 weights, with a float32 scale and an int8 zero point for each filter."""

    integers: np.ndarray
    scale: np.ndarray
    zero_point: np.ndarray

    @property
    def real(self) -> np.ndarray:
        rows = self.integers.reshape(len(self.integers), -1).astype(np.float64)
        return ((rows - self.zero_point[:, None]) * self.scale[:, None]).reshape(self.integers.shape)


def read_filters(node: ir.Node, at: int = 0) -> Filters:
    """Reads the weights at this input of a DequantizeLinear or a QLinearConv, and the two after them."""
    if rounder := producer(node.inputs[at], QUANTIZE):  # As training with simulated rounding leaves them.
        real = require_constant(rounder.inputs[0], "the filter")
        scale, zero_point = (part.reshape(-1, *[1] * (real.ndim - 1)) for part in _by_row(rounder, 1, real))
        limits = np.iinfo(zero_point.dtype)
        with np.errstate(all="ignore"):
            rounded = np.rint(real / scale) + zero_point
        if not np.isfinite(rounded).all():
            raise Declined("the filter is not finite")
        integers = rounded.clip(limits.min, limits.max).astype(zero_point.dtype)
    else:
        integers = require_constant(node.inputs[at], "the filter")
    scale, zero_point = _by_row(node, at + 1, integers, integers.dtype)
    if integers.dtype != zero_point.dtype or not np.isfinite(scale).all():
        raise Declined(f"the {node.op_type} is malformed")
    shift = 128 * (integers.dtype == np.uint8)
    integers, zero_point = (
        (part.astype(np.int16) - shift).astype(np.int8) for part in (integers, zero_point)
    )
    return Filters(integers, scale, zero_point)


def read_bias(bias: ir.Value) -> np.ndarray:
    """The real values of a bias that is float, or int32 behind a DequantizeLinear."""
    if (node := producer(bias, DEQUANTIZE)) is None:
        return require_constant(bias, "the bias")
    integers, scale = (require_constant(input_at(node, index), "the bias") for index in range(2))
    zero_point = 0 if input_at(node, 2) is None else require_constant(node.inputs[2], "the bias")
    if {np.size(scale), np.size(zero_point)} - {1, integers.size}:
        raise Declined(f"the {DEQUANTIZE} is malformed")
    return (integers.astype(np.float64) - zero_point) * scale


def _by_row(node: ir.Node, at: int, weights: np.ndarray, dtype: Any = None) -> tuple[np.ndarray, np.ndarray]:
    scale, zero_point = _parameters(node, at, dtype)
    axis = attribute(node, "axis", 1) if is_op(node, QUANTIZE, DEQUANTIZE) else 0
    sizes = {scale.size, zero_point.size} - {1}
    if not weights.ndim or (sizes and (sizes != {len(weights)} or axis not in (0, -weights.ndim))):
        raise Declined("the filter's scales are not one for each channel")
    return np.broadcast_to(scale.ravel(), len(weights)), np.broadcast_to(zero_point.ravel(), len(weights))


def _parameters(node: ir.Node, at: int, dtype: Any = None) -> tuple[np.ndarray, np.ndarray]:
    scale, stated = require_constant(input_at(node, at), "a scale"), attribute(node, "output_dtype")
    if input_at(node, at + 1) is not None:
        zero_point = require_constant(node.inputs[at + 1], "a zero point")
    elif is_op(node, QUANTIZE):
        zero_point = np.zeros(1, ir.DataType(stated or ir.DataType.UINT8).numpy())
    else:
        given = (x := node.inputs[0]) and x.dtype
        zero_point = np.zeros(1, dtype or (given.numpy() if given else object))
    real_type = stated if is_op(node, DEQUANTIZE) else attribute(node, "precision")
    is_single = scale.dtype == np.float32 and real_type in (None, 0, ir.DataType.FLOAT)
    if not is_single or zero_point.dtype not in _BYTES or attribute(node, "block_size"):
        raise Declined("it is not quantized from float32 to 8 bits, by tensor or by channel")
    return scale, zero_point
