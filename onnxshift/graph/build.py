"""The one way in which nodes and constants are added to a graph."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

Operand = ir.Value | np.ndarray | Sequence[int] | None
_MADE = "onnxshift.constants"
_SAMPLES = 64


class Builder:
    """Writes nodes in front of a node or `after` it, or at the end of a graph. Saving makes names unique.

    An array or a list among the operands becomes an initializer. With `dtype`, floats are rounded to it.
    """

    def __init__(self, at: ir.Node | ir.Graph, dtype: ir.DataType | None = None, after: bool = False) -> None:
        graph = at.graph if isinstance(at, ir.Node) else at
        assert graph is not None
        self.graph, self.dtype = graph, dtype
        self._at, self._after = at if isinstance(at, ir.Node) else None, after
        self._prefix = f"{at.outputs[0].name}/" if isinstance(at, ir.Node) else ""

    def op(self, op_type: str, *operands: Operand, domain: str = "", **attributes: Any) -> ir.Value:
        """Adds a node, and returns its output."""
        return self.node(op_type, operands, attributes, domain).outputs[0]

    def node(
        self, op_type: str, operands: Sequence[Operand], attributes: Mapping[str, Any], domain: str = ""
    ) -> ir.Node:
        inputs = [self.value(operand) for operand in operands]
        while inputs and inputs[-1] is None:
            inputs.pop()
        name = f"{self._prefix}{op_type}_{len(self.graph)}"
        node = ir.node(op_type, inputs, attributes, domain=domain, name=name, outputs=[ir.Value(name=name)])
        if self._at is None:
            self.graph.append(node)
        elif self._after:
            self._at.append(node)
            self._at = node
        else:
            self._at.prepend(node)
        return node

    def value(self, operand: Operand) -> ir.Value | None:
        return operand if operand is None or isinstance(operand, ir.Value) else self.constant(operand)

    def array(self, values: Any) -> np.ndarray:
        array = np.asarray(values, np.int64 if isinstance(values, list | tuple | range) else None, order="C")
        if self.dtype is not None and array.dtype.kind == "f":
            with np.errstate(over="ignore"):
                array = array.astype(self.dtype.numpy(), copy=False)
        return array

    def constant(self, values: Any) -> ir.Value:
        """Equal constants are one initializer, so what is folded from a shared weight is shared too."""
        array = self.array(values)
        flat = array.ravel()
        key = array.dtype, array.shape, flat[:: max(flat.size // _SAMPLES, 1)].tobytes()
        alike: list[ir.Value] = self.graph.meta.setdefault(_MADE, {}).setdefault(key, [])
        alike[:] = [value for value in alike if value.is_initializer() and value.graph is self.graph]
        for value in alike:
            assert value.const_value is not None
            if np.array_equal(value.const_value.numpy().ravel().view(np.uint8), flat.view(np.uint8)):
                return value
        alike.append(self.initializer(array))
        return alike[-1]

    def initializer(self, array: np.ndarray) -> ir.Value:
        """A constant that nothing else shares."""
        name = f"{self._prefix}constant_{len(self.graph.initializers)}"
        while name in self.graph.initializers:
            name += "_"
        tensor = ir.Tensor(array, name=name)
        value = ir.Value(name=name, shape=tensor.shape, type=ir.TensorType(tensor.dtype), const_value=tensor)
        self.graph.register_initializer(value)
        return value
