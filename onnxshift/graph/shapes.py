"""The one source of shapes. A file's own are dropped, since people edit its inputs and leave the rest."""

import contextlib
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from onnxshift.errors import Declined
from onnxshift.graph import constants, inference, runtime_ops
from onnxshift.graph.inference import Described
from onnxshift.graph.read import is_op, static_shape, subgraphs

# Describes the outputs of a node that onnx does not know, or returns None to leave it to onnx.
Rule = Callable[[ir.Node], Sequence[Described] | None]
_MAX_OPERAND = 64  # No longer list decides a shape, apart from the flags that Compress takes.


def infer_shapes(model: ir.Model, *rules: Rule) -> None:
    """Gives each value the shape that follows from the inputs and weights, in one walk over sorted nodes.

    The inputs keep what they declare. So do the outputs, apart from each static size that does not follow.
    """
    graph = model.graph
    inputs = [(value, value.shape) for value in graph.inputs]
    outputs = [
        (value, value.shape) for scope in model.graphs() for value in scope.outputs if value.producer()
    ]
    for value in graph.inputs:
        value.shape = _without_negatives(value.shape)
    try:
        _Walk(model.opset_imports, rules).through(graph)
    finally:
        for value, shape in inputs:
            value.shape = shape
    for value, declared in outputs:
        if value.graph is graph or value.shape is None:
            value.shape = _as_far_as_proven(declared, value)


class _Walk:
    def __init__(self, versions: dict[str, int], rules: Sequence[Rule]) -> None:
        self._versions, self._rules = versions, rules
        self._known: constants.Known = {}

    def through(self, graph: ir.Graph) -> None:
        for value in graph.initializers.values():
            if value.const_value is not None and not value.is_graph_input():
                value.dtype, value.shape = value.const_value.dtype, ir.Shape(value.const_value.shape.numpy())
        for node in graph:
            found: Sequence[Described] = ()
            with contextlib.suppress(Declined):
                found = self._describe(node)
            for index, output in enumerate(node.outputs):
                kind, output.shape = found[index] if index < len(found) else (None, None)
                output.type = kind or output.type

    def _describe(self, node: ir.Node) -> Sequence[Described]:
        if bodies := list(subgraphs(node)):
            return self._control_flow(node, bodies)
        for rule in self._rules:
            if (found := rule(node)) is not None:
                return found
        is_fused = runtime_ops.is_runtime_op(node) or is_op(
            node, "FusedConv", domain=runtime_ops.FUSED_DOMAIN
        )
        if (node.domain not in ("", "ai.onnx.ml") and not is_fused) or node.domain not in self._versions:
            return ()
        return inference.describe(node, self._versions[node.domain], [self._data(x) for x in node.inputs])

    def _data(self, value: ir.Value | None) -> np.ndarray | None:
        if value is None or (shape := static_shape(value)) is None or len(shape) > 1:
            return None
        is_short = not shape or (shape[0] is not None and shape[0] <= _MAX_OPERAND)
        return constants.partial(value, self._known) if is_short or value.dtype == ir.DataType.BOOL else None

    def _control_flow(self, node: ir.Node, bodies: list[ir.Graph]) -> list[Described]:
        body = bodies[0]
        if (node.domain, node.op_type) == ("", "Loop"):
            return self._loop(node, body)
        for graph in bodies:
            for value in graph.inputs:
                value.shape = _rank_alone(value.shape)
            self.through(graph)
        if (node.domain, node.op_type) == ("", "If"):
            pairs = zip(body.outputs, bodies[-1].outputs, strict=False)
            return [(one.type or other.type, _common(one.shape, other.shape)) for one, other in pairs]
        return [(value.type, None) for value in body.outputs] if node.op_type == "Scan" else []

    def _loop(self, node: ir.Node, body: ir.Graph) -> list[Described]:
        """A carried value has the sizes that it starts with and that every turn keeps."""
        carried = body.inputs[2:]
        for value, start in zip(carried, node.inputs[2:], strict=False):
            value.type, value.shape = (value.type or start.type, start.shape) if start else (value.type, None)
        outer = self._known
        while True:
            self._known = dict(outer)  # A turn's constants may rest on a size that the next one drops.
            self.through(body)
            before = [value.shape for value in carried]
            for value, result in zip(carried, body.outputs[1:], strict=False):
                value.shape = _common(value.shape, result.shape)
            if before == [value.shape for value in carried]:
                break
        self._known = outer
        stacked = [(value.type, None) for value in body.outputs[1 + len(carried) :]]
        return [*((value.type, value.shape) for value in carried), *stacked]


def _common(one: ir.Shape | None, other: ir.Shape | None) -> ir.Shape | None:
    if one is None or other is None or len(one) != len(other):
        return None
    return ir.Shape([a if a == b else None for a, b in zip(one, other, strict=True)])


def _rank_alone(shape: ir.Shape | None) -> ir.Shape | None:
    return None if shape is None else ir.Shape([None] * len(shape))


def _without_negatives(shape: ir.Shape | None) -> ir.Shape | None:
    """Some exporters write -1 for a dynamic size."""
    return shape and ir.Shape([None if isinstance(size, int) and size < 0 else size for size in shape])


def _as_far_as_proven(declared: ir.Shape | None, output: ir.Value) -> ir.Shape | None:
    sizes = static_shape(output)
    if declared is None or (sizes is not None and len(sizes) != len(declared)):
        return output.shape
    shape = declared.copy()
    for axis, size in enumerate(declared):
        if isinstance(size, int) and size >= 0:
            shape[axis] = sizes[axis] if sizes else None
    return shape
