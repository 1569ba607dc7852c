"""Our integer nodes in the ordinary QDQ form: float ops, channels first, between pairs of rounding nodes.

That form does not round a deformable layer's samples, so its results differ a little.
"""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Sequence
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


def to_qdq(model: ir.Model, nodes: Sequence[ir.Node], slice_pads: bool) -> list[ir.Node]:
    """Returns `nodes` without the integer ones, but with each float DeformConv that replaces one."""
    left = list(nodes)
    for node in [node for node in nodes if issubclass(SPECS[node.op_type], QuantizedOp)]:
        with contextlib.suppress(Declined):  # It keeps its body.
            made = _Form(Emitter(node, False, slice_pads)).write_qdq(node)
            left[left.index(node) : left.index(node) + 1] = [made] if made.domain == DOMAIN else []
    if left != list(nodes):
        raise_opset(model, PER_CHANNEL_OPSET)
        opset.infer_shapes(model)
    return left


def operator_blur(out: Emitter) -> ir.Value | None:
    """An integer blur as the runtime's own integer nodes. As a function body, it is as fast as they are."""
    with contextlib.suppress(Declined):
        return _Form(out).write_operators()
    return None


class _Form:
    def __init__(self, out: Emitter) -> None:
        """Declines before anything is written."""
        self._spec, self._out = out.spec, copy.copy(out)
        self._out.spec, self._out.dtype = out.spec.float_op, ir.DataType.FLOAT
        self._inputs = dict(zip(self._spec.input_names(), out.inputs, strict=True))
        _, channels, *self._sizes = out.shape(0, 4)
        self._constants = {
            name: require_constant(value, name)
            for name in ("W", "w_scale", "B", "w_zero_point")
            if (value := self._inputs.get(name)) is not None
        }
        self._is_blur = "Blur" in out.op_type
        rows = max(map(len, self._constants.values()))
        self._filters = (channels or (rows > 1 and rows)) if self._is_blur else rows
        if not self._filters or self._inputs["X"].dtype is None:
            raise Declined("the type or the channels of X are not known")
        self._constants.setdefault("w_zero_point", np.zeros(1, np.int8))
        self._bias = self._whole_bias() if self._is_blur and "B" in self._constants else None

    def write_qdq(self, node: ir.Node) -> ir.Node:
        """Replaces the node, and returns the one that multiplies."""
        images: Any = (self._inputs.get(name) for name in ("X", "offset", "mask"))
        x, offset, mask = (image and transposed(node, image, to_last=False) for image in images)
        out, bias = self._out, self._inputs["B"]
        x = self._rounding("x").dequantize(out, x)
        if self._is_blur:
            x, geometry = self._before_blur(x, self._rounded)
            bias = self._bias and out.op(DEQUANTIZE, *self._bias, axis=0)
            y = out.op("Conv", x, self._weights(), bias, **geometry)
        elif offset is not None:
            attributes = opset.written(dataclasses.replace(out.spec, channels_last=0))
            y = out.op("DeformConv", x, self._weights(), offset, bias, mask, domain=DOMAIN, **attributes)
        else:
            geometry = {name: getattr(self._spec, name) for name in self._spec.GEOMETRY}
            y = out.op("Conv", x, self._weights(), bias, **geometry)
        made: Any = y.producer()
        take_over(made, node)
        y = y if made.domain == DOMAIN else out.activate(y)
        y.dtype = ir.DataType.FLOAT
        _hand_on(node, self._rounding("y").quantize(out, y) if hasattr(self._spec, "y_scale") else y)
        return made

    def write_operators(self) -> ir.Value:
        out, spec, zero_points = self._out, self._out.spec, self._constants["w_zero_point"]
        pads_itself = spec.border != "zero" or (min(spec.pads) >= 0 and spec.auto_pad == "NOTSET")
        if spec.activation != "none" or not pads_itself or np.ptp(zero_points):
            raise Declined("QLinearConv has no such form")
        x, geometry = self._before_blur(out.to_channels_first(self._inputs["X"]), lambda same: same)
        weights = out.op("Expand", self._inputs["W"], [self._filters, 1, 1, 1])
        operands = (
            x,
            *self._rounding("x").operands,
            weights,
            self._rows("w_scale"),
            self._rows("w_zero_point"),
        )
        bias = self._bias[0] if self._bias else np.zeros(self._filters, np.int32)
        return out.to_layout(
            out.op("QLinearConv", *operands, *self._rounding("y").operands, bias, **geometry)
        )

    def _before_blur(
        self, x: ir.Value, settle: Callable[[ir.Value], ir.Value]
    ) -> tuple[ir.Value, dict[str, Any]]:
        """Writes the max and the border, each followed by `settle`. Returns the Conv's attributes too."""
        out, spec = self._out, self._out.spec
        if window := getattr(spec, "max_kernel_shape", None):
            x = settle(out.op("MaxPool", x, kernel_shape=window, pads=spec.max_pads, strides=[1, 1]))
        padded, padding = blur_pool.pad(out, x, spec.pooled_sizes(tuple(self._sizes)))
        geometry = {"kernel_shape": spec.kernel_shape, "strides": spec.strides, "group": self._filters}
        return x if padded is x else settle(padded), geometry | padding

    def _rounded(self, x: ir.Value) -> ir.Value:
        return self._rounding("x").dequantize(self._out, self._rounding("x").quantize(self._out, x))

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


def _hand_on(node: ir.Node, y: ir.Value) -> None:
    """`y` is the node's result, channels first. A Transpose after the node goes, as the one before it has."""
    last = transposed(node, y, to_last=True)
    replace_value(node.outputs[0], last)
    for reader in [reader for reader in last.consumers() if is_transpose(reader, 2, to_last=False)]:
        if not y.is_graph_output():
            replace_value(reader.outputs[0], y)
    prune(last)
