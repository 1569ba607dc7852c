"""Our integer nodes in the ordinary QDQ form: float ops, channels first, between pairs of rounding nodes.

That form does not round a deformable layer's samples, so its results differ a little.
"""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxshift import opset
from onnxshift.errors import Declined
from onnxshift.graph.constants import require_constant
from onnxshift.graph.edit import prune, replace_value, take_over
from onnxshift.graph.upgrade import raise_opset
from onnxshift.rewrite.layout import is_transpose
from onnxshift.rewrite.lowering import blur_pool
from onnxshift.rewrite.lowering.emitter import Emitter
from onnxshift.rewrite.quantized.placing import transposed
from onnxshift.rewrite.quantized.rounding import DEQUANTIZE, PER_CHANNEL_OPSET, Rounding
from onnxshift.spec import DOMAIN, SPECS
from onnxshift.spec.quantized import QuantizedOp


def to_qdq(model: ir.Model, nodes: Sequence[ir.Node], can_wrap: bool, slice_pads: bool) -> list[ir.Node]:
    """Returns `nodes` without the integer ones, but with each float DeformConv that replaces one."""
    left, needed = list(nodes), 0
    for node in [node for node in nodes if issubclass(SPECS[node.op_type], QuantizedOp)]:
        with contextlib.suppress(Declined):  # It keeps its body.
            out = Emitter(node, can_wrap, slice_pads)
            made = _Form(node, out).write()
            left[left.index(node) : left.index(node) + 1] = [made] if made.domain == DOMAIN else []
            needed = max(needed, out.opset, PER_CHANNEL_OPSET)
    if needed:
        raise_opset(model, needed)
        opset.infer_shapes(model)
    return left


class _Form:
    def __init__(self, node: ir.Node, out: Emitter) -> None:
        """Declines before anything is written."""
        self._node, self._out, self._spec = node, out, out.spec
        self._inputs = dict(zip(self._spec.input_names(), out.inputs, strict=True))
        _, channels, *self._sizes = out.shape(0, 4)
        self._constants = {
            name: require_constant(value, name)
            for name in ("W", "w_scale", "B", "w_zero_point")
            if (value := self._inputs.get(name)) is not None
        }
        self._is_blur = "Blur" in node.op_type
        rows = max(map(len, self._constants.values()))
        self._filters = (channels or (rows > 1 and rows)) if self._is_blur else rows
        if not self._filters or self._inputs["X"].dtype is None:
            raise Declined("the type or the channels of X are not known")
        self._constants.setdefault("w_zero_point", np.zeros(1, np.int8))
        self._bias = self._whole_bias() if self._is_blur and "B" in self._constants else None
        out.spec, out.dtype = self._spec.float_op, ir.DataType.FLOAT

    def write(self) -> ir.Node:
        """Replaces the node, and returns the one that multiplies."""
        x = self._rounding("x").dequantize(self._out, self._image("X"))
        if self._is_blur:
            y = self._blur(x)
        elif "offset" in self._inputs:
            attributes = opset.written(dataclasses.replace(self._out.spec, channels_last=0))
            operands = x, self._weights(), self._image("offset"), self._inputs["B"], self._image("mask")
            y = self._out.op("DeformConv", *operands, domain=DOMAIN, **attributes)
        else:
            geometry = {name: getattr(self._spec, name) for name in self._spec.GEOMETRY}
            y = self._out.op("Conv", x, self._weights(), self._inputs["B"], **geometry)
        made = y.producer()
        take_over(made, self._node)
        y = y if made.domain == DOMAIN else self._out.activate(y)
        y.dtype = ir.DataType.FLOAT
        self._hand_on(self._rounding("y").quantize(self._out, y) if hasattr(self._spec, "y_scale") else y)
        return made

    def _blur(self, x: ir.Value) -> Any:
        out, rounding = self._out, self._rounding("x")

        def rounded(value: ir.Value) -> ir.Value:
            return rounding.dequantize(out, rounding.quantize(out, value))

        if window := getattr(out.spec, "max_kernel_shape", None):
            x = rounded(out.op("MaxPool", x, kernel_shape=window, pads=out.spec.max_pads, strides=[1, 1]))
        padded, padding = blur_pool.pad(out, x, out.spec.pooled_sizes(tuple(self._sizes)))
        geometry = {"kernel_shape": out.spec.kernel_shape, "strides": out.spec.strides, **padding}
        x = x if padded is x else rounded(padded)
        bias = None if self._bias is None else out.op(DEQUANTIZE, *self._bias, axis=0)
        return out.op("Conv", x, self._weights(), bias, group=self._filters, **geometry)

    def _weights(self) -> ir.Value:
        return self._out.op(DEQUANTIZE, *map(self._rows, ("W", "w_scale", "w_zero_point")), axis=0)

    def _whole_bias(self) -> tuple[np.ndarray, np.ndarray]:
        """Runtimes add a bias to the integer sum, so it counts in the steps of that sum."""
        step = self._rows("w_scale") * np.float32(self._spec.x_scale)
        with np.errstate(all="ignore"):
            counts = np.rint(self._constants["B"].astype(np.float64) / step)
        if not (np.abs(counts) < 2**31).all():
            raise Declined("the bias does not fit 32 bits")
        return counts.astype(np.int32), step

    def _rows(self, name: str) -> np.ndarray:
        return np.broadcast_to(array := self._constants[name], (self._filters, *array.shape[1:]))

    def _rounding(self, tensor: str) -> Rounding:
        scale, zero_point = (getattr(self._spec, f"{tensor}_{part}") for part in ("scale", "zero_point"))
        return Rounding(scale, zero_point, self._inputs["X"].dtype)

    def _image(self, name: str) -> Any:
        return self._inputs[name] and transposed(self._node, self._inputs[name], to_last=False)

    def _hand_on(self, y: ir.Value) -> None:
        """A Transpose after the node goes, as the one before it has."""
        last = transposed(self._node, y, to_last=True)
        replace_value(self._node.outputs[0], last)
        for reader in [reader for reader in last.consumers() if is_transpose(reader, 2, to_last=False)]:
            if not y.is_graph_output():
                replace_value(reader.outputs[0], y)
        prune(last)
