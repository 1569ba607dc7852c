"""Shape inference that sees through our nodes. onnx cannot infer through their bodies."""

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from onnxshift._errors import OnnxShiftError
from onnxshift.opset._nodes import dtype_of, has_references, import_domains, in_node, present, read, scopes
from onnxshift.reference._op import DOMAIN, Shape

_FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.DOUBLE)
_MAX_SHAPE_OPERAND = 64


def infer_shapes(model: ir.Model) -> None:
    """Fills in types and shapes, and refuses a node of ours whose inputs do not fit it.

    The outputs keep the dimensions that they declare.
    """
    import_domains(model)
    declared = [(output, output.shape) for output in model.graph.outputs if output.shape is not None]
    initializers = list(model.graph.initializers.values())
    ShapeInferencePass(check_type=False, strict_mode=False)(model)
    # Only the whole pass sees through subgraphs and computed shapes, so the two take turns.
    while _sweep(model):
        ShapeInferencePass(check_type=False, strict_mode=False)(model)
    for output, shape in declared:
        output.shape = shape
    for value in initializers:  # The pass moves the large ones to the end.
        model.graph.initializers.add(model.graph.initializers.pop(str(value.name)))


def static_shape(value: ir.Value | None) -> Shape | None:
    """None for each dynamic dimension; None in all for an absent input or an unknown rank."""
    value = present(value)
    if value is None or value.shape is None:
        return None
    return tuple(size if isinstance(size, int) and size >= 0 else None for size in value.shape)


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
    inputs = [value for value in node.inputs if value is not None]
    if any(value.type is None or value.shape is None for value in inputs) or has_references(node):
        return
    types = {str(value.name): ir.serde.serialize_value(value).type for value in inputs}
    data = {
        str(value.name): ir.serde.serialize_tensor(tensor)
        for value in inputs
        if not value.is_graph_input()
        and (tensor := ir.convenience.get_const_tensor(value)) is not None
        and tensor.size <= _MAX_SHAPE_OPERAND
    }
    try:
        schema = onnx.defs.get_schema(node.op_type, version)
        inferred = onnx.shape_inference.infer_node_outputs(schema, ir.serde.serialize_node(node), types, data)
    except (onnx.defs.SchemaError, onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        return  # The whole pass, or the runtime, has the last word.
    for output in node.outputs:
        if output.shape is None and output.name in inferred:
            output.type = output.type or ir.serde.deserialize_type_proto_for_type(inferred[output.name])
            output.shape = ir.serde.deserialize_type_proto_for_shape(inferred[output.name])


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
            if dtype not in _FLOATS:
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
