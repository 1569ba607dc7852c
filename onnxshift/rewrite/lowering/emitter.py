"""Writes standard nodes in front of one of ours."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxshift.opset._nodes import dtype_of, present, read
from onnxshift.opset._shapes import static_shape
from onnxshift.reference._op import Shape
from onnxshift.rewrite.graph import add_constant

Operand = ir.Value | np.ndarray | Sequence[int] | None


class Emitter:
    """Every form written here is valid from opset 11 up, unless it raises `opset`."""

    def __init__(self, node: ir.Node, can_wrap: bool) -> None:
        self.node, self.can_wrap = node, can_wrap
        self.spec: Any = read(node)
        self.inputs: list[Any] = [present(value) for value in node.inputs]
        self.inputs += [None] * (len(self.spec.INPUTS) - len(self.inputs))
        self.dtype = dtype_of(node) or ir.DataType.UNDEFINED
        self.opset = 11
        self._count = 0

    def op(self, op_type: str, *operands: Operand, **attributes: Any) -> ir.Value:
        """An array or list becomes an initializer: int64, or of the working type if it has floats."""
        inputs = [x if x is None or isinstance(x, ir.Value) else self._constant(x) for x in operands]
        while inputs[-1] is None:
            inputs.pop()
        name = f"{self.node.outputs[0].name}/{self._name(op_type)}"
        new = ir.node(op_type, inputs, attributes, name=name, outputs=[ir.Value(name=name)])
        self.node.prepend(new)
        return new.outputs[0]

    def shape(self, index: int, rank: int) -> Shape:
        """What is known of an input's shape, channels first."""
        shape = static_shape(self.inputs[index]) or (None,) * rank
        return (shape[0], shape[-1], *shape[1:-1]) if getattr(self.spec, "channels_last", 0) else shape

    def dims(self, x: ir.Value, known: Sequence[int | None], start: int) -> Operand:
        """The sizes of `x` from axis `start` on, as a constant where `known` has them all."""
        if None not in known:
            return np.array(known)
        return self.op("Slice", self.op("Shape", x), [start], [start + len(known)])

    def to_channels_first(self, x: ir.Value) -> ir.Value:
        rank = self.spec.rank
        return (
            self.op("Transpose", x, perm=[0, rank + 1, *range(1, rank + 1)]) if self.spec.channels_last else x
        )

    def to_layout(self, y: ir.Value) -> ir.Value:
        return (
            self.op("Transpose", y, perm=[0, *range(2, self.spec.rank + 2), 1])
            if self.spec.channels_last
            else y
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

    def _constant(self, values: Any) -> ir.Value:
        array = np.asarray(values)
        with np.errstate(over="ignore"):
            array = array.astype(self.dtype.numpy() if array.dtype.kind == "f" else np.int64, order="C")
        return add_constant(self.node, self._name("constant"), array)

    def _name(self, role: str) -> str:
        self._count += 1
        return f"{role}_{self._count}"
