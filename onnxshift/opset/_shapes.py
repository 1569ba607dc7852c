"""Shape inference that sees through our nodes. onnx cannot infer through their bodies."""

import contextlib
from collections.abc import Iterator, Mapping

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from onnxshift._errors import OnnxShiftError
from onnxshift.opset._nodes import (
    FLOATS,
    dtype_of,
    has_references,
    import_domains,
    in_node,
    present,
    read,
    scopes,
)
from onnxshift.reference._op import DOMAIN, Shape

_MAX_SHAPE_OPERAND = 64
# A turn may settle only one layer. Stopping keeps the time linear, and only leaves some sizes unknown.
_MAX_TURNS = 32


def infer_shapes(model: ir.Model) -> None:
    """Fills in types and shapes, and refuses a node of ours whose inputs do not fit it.

    The inputs and outputs keep the dimensions that they declare.
    """
    import_domains(model)
    with _as_the_runtime_reads(model.graph):
        ShapeInferencePass(check_type=False, strict_mode=False)(model)
        # Only the whole pass sees through subgraphs and computed shapes, so the two take turns.
        for _ in range(_MAX_TURNS):
            if not _sweep(model):
                break
            ShapeInferencePass(check_type=False, strict_mode=False)(model)


def infer_outputs(
    node: ir.Node, version: int, data: Mapping[int, np.ndarray | None]
) -> list[tuple[ir.TypeProtocol | None, ir.Shape | None]]:
    """Returns a standard node's output types and shapes. `data` has the known inputs' values, by position."""
    types, small = {}, {}
    for index, value in enumerate(node.inputs):
        if (array := data.get(index)) is not None:
            dtype = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
            types[f"x{index}"] = onnx.helper.make_tensor_type_proto(dtype, array.shape)
            if array.size <= _MAX_SHAPE_OPERAND:
                small[f"x{index}"] = onnx.numpy_helper.from_array(array)
        elif value is not None and value.type is not None:
            described = ir.val("x", type=value.type, shape=_without_negatives(value.shape))
            types[f"x{index}"] = ir.serde.serialize_value(described).type
    found = {}
    has_bodies = any(given.type == ir.AttributeType.GRAPH for given in node.attributes.values())
    if len(types) == sum(value is not None for value in node.inputs) and not has_bodies:
        refusals = onnx.defs.SchemaError, onnx.checker.ValidationError, onnx.shape_inference.InferenceError
        with contextlib.suppress(*refusals, ValueError):  # The runtime has the last word.
            schema = onnx.defs.get_schema(node.op_type, version)
            found = onnx.shape_inference.infer_node_outputs(schema, detached(node), types, small)
    return [
        (ir.serde.deserialize_type_proto_for_type(proto), ir.serde.deserialize_type_proto_for_shape(proto))
        for proto in (found.get(f"y{index}", onnx.TypeProto()) for index in range(len(node.outputs)))
    ]


def detached(node: ir.Node) -> onnx.NodeProto:
    """Returns a copy that reads x0, x1... and writes y0, y1..."""
    proto = onnx.helper.make_node(
        node.op_type,
        ["" if operand is None else f"x{i}" for i, operand in enumerate(node.inputs)],
        [f"y{i}" for i in range(len(node.outputs))],
    )
    proto.attribute.extend(ir.serde.serialize_attribute(attribute) for attribute in node.attributes.values())
    return proto


def static_shape(value: ir.Value | None) -> Shape | None:
    """None for each dynamic dimension; None in all for an absent input or an unknown rank."""
    value = present(value)
    if value is None or value.shape is None:
        return None
    return tuple(size if isinstance(size, int) and size >= 0 else None for size in value.shape)


@contextlib.contextmanager
def _as_the_runtime_reads(graph: ir.Graph) -> Iterator[None]:
    """onnx would compute with a size of -1, and with the default of an input that a run may override."""
    declared = [(value, value.shape) for value in (*graph.inputs, *graph.outputs) if value.shape is not None]
    initializers = [(value, value.const_value) for value in graph.initializers.values()]
    for value in (*graph.inputs, *(output for node in graph.all_nodes() for output in node.outputs)):
        value.shape = _without_negatives(value.shape)
    for value in graph.inputs:
        value.const_value = None
    try:
        yield
    finally:
        for value, shape in declared:
            value.shape = shape
        for value, tensor in initializers:
            value.const_value = tensor
            graph.initializers.add(graph.initializers.pop(str(value.name)))  # The pass changes their order.


def _without_negatives(shape: ir.Shape | None) -> ir.Shape | None:
    """Some exporters write -1 for a dynamic size."""
    if shape is None or not any(isinstance(size, int) and size < 0 for size in shape):
        return shape
    return ir.Shape([None if isinstance(size, int) and size < 0 else size for size in shape])


def _sweep(model: ir.Model) -> bool:
    """Infers our nodes, and the nodes between them, in one walk. Tells whether anything was learnt."""
    changed: set[ir.Value | None] = set()
    for scope in scopes(model):
        for node in scope.all_nodes():
            if node.domain == DOMAIN:
                if not has_references(node) and _infer(node):
                    changed.update(node.outputs)
            elif node.domain == "" and not changed.isdisjoint(node.inputs):
                _infer_standard(node, model.opset_imports[""])
                changed.update(node.outputs)
    return bool(changed)


def _infer_standard(node: ir.Node, version: int) -> None:
    """Gives a shape to each output that has none, where the node's inputs alone tell it."""
    if any(value is not None and value.shape is None for value in node.inputs) or has_references(node):
        return
    data = {
        index: tensor.numpy()
        for index, value in enumerate(node.inputs)
        if value is not None
        and (tensor := ir.convenience.get_const_tensor(value)) is not None
        and tensor.size <= _MAX_SHAPE_OPERAND
    }
    for output, (type_, shape) in zip(node.outputs, infer_outputs(node, version, data), strict=True):
        if output.shape is None:
            output.type, output.shape = output.type or type_, shape


def _infer(node: ir.Node) -> bool:
    """Tells whether anything was learnt."""
    x, y = node.inputs[0] if node.inputs else None, node.outputs[0]
    known = (y.dtype, static_shape(y))
    dtype = dtype_of(node)
    if dtype is not None:
        y.dtype = dtype
    if x is not None and x.shape is not None and dtype is not None:
        spec = read(node)
        shapes = [static_shape(value) for value in node.inputs]
        try:
            if dtype not in FLOATS:
                raise spec.error("X", "float16, float32 or float64", dtype)
            for name, value in zip(spec.INPUTS, node.inputs, strict=False):
                if value is not None and value.dtype not in (None, dtype):
                    raise spec.error(name, f"{dtype}, like X", value.dtype)
            sizes = spec.output_shape(
                tuple(shapes[0] or (0,)), *shapes[1:], *[None] * (len(spec.INPUTS) - len(shapes))
            )
        except OnnxShiftError as error:
            raise in_node(node, error) from None
        old = y.shape if y.shape is not None and len(y.shape) == len(sizes) else [None] * len(sizes)
        y.shape = ir.Shape([given if size is None else size for size, given in zip(sizes, old, strict=True)])
        batch = node.inputs[spec.BATCH_INPUT]
        if y.shape.is_unknown_dim(0) and batch is not None and batch.shape is not None:
            y.shape[0] = batch.shape[0]
    return known != (y.dtype, static_shape(y))
