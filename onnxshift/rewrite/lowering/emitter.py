"""Writes standard nodes in front of one of ours."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxshift.graph.build import Builder, Operand
from onnxshift.graph.read import channel_order, dtype_of, static_shape
from onnxshift.opset import present, read_spec
from onnxshift.spec.op import Shape


class Emitter(Builder):
    """Every form written here is valid from opset 11 up, unless it raises `opset`."""

    def __init__(self, node: ir.Node, can_wrap: bool, slice_pads: bool = False) -> None:
        super().__init__(node, dtype_of(node))
        self.op_type, self.can_wrap, self.slice_pads = node.op_type, can_wrap, slice_pads
        self.spec: Any = read_spec(node)
        self.inputs: list[Any] = [present(value) for value in node.inputs]
        self.inputs += [None] * (len(self.spec.INPUTS) - len(self.inputs))
        self.opset = 11

    def shape(self, index: int, rank: int) -> Shape:
        """What is known of an input's shape, channels first."""
        shape = static_shape(self.inputs[index]) or (None,) * rank
        return (shape[0], shape[-1], *shape[1:-1]) if getattr(self.spec, "channels_last", 0) else shape

    def dims(self, x: ir.Value, known: Sequence[int | None], start: int) -> Operand:
        """The sizes of `x` from axis `start` on, as a constant where `known` has them all."""
        if None not in known:
            return np.array(known, np.int64)
        return self.op("Slice", self.op("Shape", x), [start], [start + len(known)])

    def to_channels_first(self, x: ir.Value) -> ir.Value:
        return self._transposed(x, to_last=False)

    def to_layout(self, y: ir.Value) -> ir.Value:
        return self._transposed(y, to_last=True)

    def _transposed(self, x: ir.Value, to_last: bool) -> ir.Value:
        return (
            self.op("Transpose", x, perm=channel_order(self.spec.rank, to_last))
            if self.spec.channels_last
            else x
        )

    def per_channel(self, vector: ir.Value) -> ir.Value:
        return self.op("Reshape", vector, [-1] + [1] * self.spec.rank)

    def activate(self, y: ir.Value) -> ir.Value:
        activation, alpha = self.spec.activation, self.spec.alpha
        if activation == "relu":
            return self.op("Relu", y)
        if activation == "clip":
            return self.op("Clip", y, np.array(alpha), np.array(self.spec.beta))
        if (
            activation == "leaky_relu" and self.dtype == ir.DataType.DOUBLE
        ):  # ONNX Runtime has no such kernel.
            return self.op("Where", self.op("Less", y, np.array(0.0)), self.op("Mul", y, np.array(alpha)), y)
        return self.op("LeakyRelu", y, alpha=alpha) if activation == "leaky_relu" else y
