"""Brings a model to the form that the families expect, with its meaning unchanged."""

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass, TopologicalSortPass

from onnxshift._errors import OnnxShiftError
from onnxshift.opset import DOMAIN, infer_shapes
from onnxshift.opset._nodes import import_domains, set_ir_version
from onnxshift.rewrite.constants import constant, infer_outputs
from onnxshift.rewrite.graph import is_op

# After its first input, each of these takes sizes, which exporters often compute in the graph.
_TAKE_SIZES = ("Expand", "Pad", "Reshape", "Slice", "Split", "Tile")


def prepare(model: ir.Model) -> None:
    """Sorts the nodes, inlines the model's own functions, tells each node its opset, and infers shapes."""
    set_ir_version(model, 4)
    import_domains(model)
    try:
        TopologicalSortPass()(model)  # The runtime takes any order, and its float16 converter writes one.
        if any(function.domain != DOMAIN for function in model.functions.values()):
            InlinePass(lambda function: _can_inline(function, model))(model)
    except (ValueError, ir.passes.PassError) as error:
        raise OnnxShiftError(f"the model is not valid: {error.__cause__ or error}") from error
    infer_shapes(model)
    refined: set[ir.Value] = set()
    for node in model.graph.all_nodes():
        node.version = model.opset_imports.get(node.domain)
        _refine_shapes(node, refined)


def _refine_shapes(node: ir.Node, refined: set[ir.Value]) -> None:
    """Infers one node again if its sizes are computed constants, or if one of its inputs is `refined`."""
    sizes = [value for value in node.inputs[1:] if value is not None] if is_op(node, *_TAKE_SIZES) else []
    computed = any(value.producer() and not is_op(value.producer(), "Constant") for value in sizes)
    if node.domain != "" or not (computed or refined.intersection(node.inputs)):
        return
    if any(given.type == ir.AttributeType.GRAPH for given in node.attributes.values()):
        return
    types, data = {}, {}
    for index, value in enumerate(node.inputs):
        if value is None:
            continue
        if value.type is None:
            return
        types[index] = onnx.TypeProto()
        ir.serde.serialize_type_into(types[index], value.type)
        if value.shape is not None:
            ir.serde.serialize_shape_into(types[index], value.shape)
        if index and value.dtype == ir.DataType.INT64 and (sizes or value.const_value is not None):
            data[index] = constant(value)
    for output, shape in zip(node.outputs, infer_outputs(node, types, data), strict=True):
        if shape is not None and not output.is_graph_output() and _known(shape) > _known(output.shape):
            output.shape = shape
            refined.add(output)


def _known(shape: ir.Shape | None) -> int:
    return -1 if shape is None else sum(isinstance(size, int) for size in shape)


def _can_inline(function: ir.Function, model: ir.Model) -> bool:
    imports = function.opset_imports.items()
    return function.domain != DOMAIN and all(model.opset_imports.get(name, at) == at for name, at in imports)
