"""Sees a Conv, a MatMul or a Gemm as one thing: a matrix for each group, applied at many positions."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.lib.stride_tricks import sliding_window_view

from onnxshift.errors import Declined
from onnxshift.graph.constants import constant
from onnxshift.graph.edit import set_input
from onnxshift.graph.read import FLOATS, attribute, dtype_of, input_at, is_op, sole_consumer
from onnxshift.graph.window import Window, read_window

_PLAIN = {"transA": 0, "alpha": 1, "beta": 1}


@dataclass(frozen=True)
class Linear:
    """`window` is None for a matrix product. The weight is `node`'s second input, and `bias` is a slot."""

    node: ir.Node
    window: Window | None
    bias: tuple[ir.Node, int] | None

    @classmethod
    def read(cls, node: ir.Node) -> "Linear":
        if not is_op(node, "Conv", "MatMul", "Gemm") or dtype_of(node) not in FLOATS:
            raise Declined("it is no float layer")
        stored = node.inputs[1]
        if stored is None or (weight := _stored(stored)) is None or len(stored.uses()) > 1 or not weight.size:
            raise Declined("its weight is computed, or is shared")
        if node.op_type != "Conv" and (
            weight.ndim != 2 or any(attribute(node, name, plain) != plain for name, plain in _PLAIN.items())
        ):
            raise Declined("it is no plain matrix product")
        if attribute(node, "group", 1) > 1 and (weight == weight[:1]).all():
            raise Declined("it is a fixed filter, such as a blur")
        shape = (weight.shape[0 if _has_filters_first(node) else 1],)
        if node.op_type == "MatMul":
            add = sole_consumer(node.outputs[0])
            slot = (add, int(add.inputs[0] is node.outputs[0])) if add and is_op(add, "Add") else None
            return cls(node, None, slot if slot and _is_stored_as(input_at(*slot), shape) else None)
        if input_at(node, 2) is not None and not _is_stored_as(node.inputs[2], shape):
            raise Declined("its bias is computed, or is no vector")
        return cls(node, read_window(node) if node.op_type == "Conv" else None, (node, 2))

    @property
    def matrices(self) -> np.ndarray:
        """`[groups, depth, filters]`."""
        weight = _stored(self.node.inputs[1])
        assert weight is not None
        weight = weight if _has_filters_first(self.node) else weight.T
        groups = attribute(self.node, "group", 1)
        return weight.reshape(groups, len(weight) // groups, -1).swapaxes(1, 2).astype(np.float32)

    @property
    def input(self) -> ir.Value:
        assert self.node.inputs[0] is not None
        return self.node.inputs[0]

    @property
    def output(self) -> ir.Value:
        return self.node.outputs[0]

    def own_bias(self) -> np.ndarray | float:
        """What `output` holds beside the product."""
        bias = _stored(input_at(self.node, 2))
        return 0.0 if bias is None else bias.astype(np.float32)

    def rows(self, y: np.ndarray) -> np.ndarray:
        """An array of the output's shape, with its channels last."""
        return np.moveaxis(y, 1, -1) if self.window else y

    def patches(self, x: np.ndarray, places: tuple[np.ndarray, ...]) -> np.ndarray:
        """What the layer reads at those places of its output: `[places, inputs]`."""
        if (window := self.window) is None:
            return x[places]
        begins, ends = np.reshape(window.pads_for(x.shape[2:]), (2, -1))
        x = np.moveaxis(x, 1, -1)
        if begins.any() or ends.any():
            x = np.pad(x, [(0, 0), *zip(begins, ends, strict=True), (0, 0)])
        spans: Any = sliding_window_view(x, window.spans, tuple(range(1, window.rank + 1)))
        taps = spans[(..., *(slice(None, None, step) for step in window.dilations))]
        corners = (index * stride for index, stride in zip(places[1:], window.strides, strict=True))
        return taps[(places[0], *corners)].reshape(len(places[0]), -1)

    def update(self, matrices: np.ndarray, shift: np.ndarray) -> bool:
        """Stores new matrices, and adds `shift` to the bias, unless the layer's type cannot hold them."""
        old = _stored(self.node.inputs[1])
        assert old is not None
        filters = matrices.swapaxes(1, 2).reshape(shift.size, -1)
        updates = {(self.node, 1): filters.reshape(old.shape) if _has_filters_first(self.node) else filters.T}
        if self.bias:
            bias = _stored(input_at(*self.bias))
            updates[self.bias] = shift.ravel() + (0 if bias is None else bias)
        if not all((np.abs(array) <= np.finfo(old.dtype).max).all() for array in updates.values()):
            return False
        for (node, index), array in updates.items():
            _store(node, index, np.ascontiguousarray(array, old.dtype))
        return True


def _has_filters_first(node: ir.Node) -> bool:
    return node.op_type == "Conv" or bool(attribute(node, "transB"))


def _stored(value: ir.Value | None) -> np.ndarray | None:
    """A weight that callers may override counts too, as it is refitted under its own name."""
    return (
        value.const_value.numpy()
        if value and value.is_initializer() and value.const_value
        else constant(value)
    )


def _is_stored_as(value: ir.Value | None, shape: tuple[int, ...]) -> bool:
    return (array := _stored(value)) is not None and array.shape == shape


def _store(node: ir.Node, index: int, array: np.ndarray) -> None:
    value = input_at(node, index)
    if value is not None and value.is_initializer() and sole_consumer(value) is node:
        value.const_value = ir.Tensor(array, name=value.name)
    else:
        set_input(node, index, array)
