"""Writes standard nodes in front of one of ours."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxshift.graph.build import Builder, Operand
from onnxshift.graph.read import channel_order, dtype_of, static_shape
from onnxshift.opset import present, read_spec
from onnxshift.spec.op import Op, Shape


class Emitter(Builder):
    """Every form written here is valid from opset 11 up, unless it raises `opset`."""

    def __init__(self, node: ir.Node, can_wrap: bool, slice_pads: bool = False) -> None:
        super().__init__(node, dtype_of(node))
        self.op_type, self.can_wrap, self.slice_pads = node.op_type, can_wrap, slice_pads
        self.spec: Any = read_spec(node)
        self.inputs: list[Any] = [present(value) for value in node.inputs]
        self.inputs += [None] * (len(self.spec.INPUTS) - len(self.inputs))
        self.opset = 11

    @contextlib.contextmanager
    def standing_for(self, spec: Op) -> Iterator[None]:
        """Lets a form write one of its steps as another op would."""
        own, self.spec = self.spec, spec
        yield
        self.spec = own

    def shape(self, index: int, rank: int) -> Shape:
        """What is known of an input's shape, channels first."""
        shape = static_shape(self.inputs[index]) or (None,) * rank
        return (shape[0], shape[-1], *shape[1:-1]) if getattr(self.spec, "channels_last", 0) else shape

    def dims(self, x: ir.Value, known: Sequence[int | None], start: int) -> Operand:
        """The sizes of `x` from axis `start` on, as a constant where `known` has them all."""
        if None not in known:
            return np.array(known, np.int64)
        return self.op("Slice", self.op("Shape", x), [start], [start + len(known)])

    def optional(
        self, needed: Any, op_type: str, x: ir.Value, *operands: Operand, **attributes: Any
    ) -> ir.Value:
        """A step that only some nodes need. Nodes with it and without can then share a function body."""
        return self.op(op_type, x, *operands, **attributes) if needed else x

    def optional_input(self, index: int, neutral: np.ndarray) -> Any:
        """An input or None. In a body that other nodes share, `neutral` stands in for an absent one."""
        return self.inputs[index]

    @property
    def output_channels_last(self) -> int:
        return getattr(self.spec, "output_channels_last", self.spec.channels_last)

    def to_channels_first(self, x: ir.Value) -> ir.Value:
        return self.transposed(x, to_last=False, needed=self.spec.channels_last)

    def to_layout(self, y: ir.Value) -> ir.Value:
        return self.transposed(y, to_last=True, needed=self.output_channels_last)

    def transposed(self, x: ir.Value, to_last: bool, needed: Any) -> ir.Value:
        return self.optional(needed, "Transpose", x, perm=channel_order(self.spec.rank, to_last))

    def per_channel(self, vector: ir.Value) -> ir.Value:
        return self.op("Reshape", vector, [-1] + [1] * self.spec.rank)

    def activate(self, y: ir.Value) -> ir.Value:
        activation, alpha = self.spec.activation, self.spec.alpha
        if (
            activation == "leaky_relu" and self.dtype == ir.DataType.DOUBLE
        ):  # ONNX Runtime has no such kernel.
            return self.op("Where", self.op("Less", y, np.array(0.0)), self.op("Mul", y, np.array(alpha)), y)
        y = self.optional(activation == "relu", "Relu", y)
        y = self.optional(activation == "clip", "Clip", y, np.array(alpha), np.array(self.spec.beta))
        return self.optional(activation == "leaky_relu", "LeakyRelu", y, alpha=alpha)
