"""Brings a model to the form that the families expect, with its meaning unchanged."""

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass, ShapeInferencePass

from onnxshift.opset import DOMAIN
from onnxshift.rewrite.constants import constant
from onnxshift.rewrite.graph import add_constant, input_at, is_op, set_input


def prepare(model: ir.Model) -> None:
    """Inlines the model's own functions, tells each node its opset, and infers types and shapes."""
    _drop_legacy_inputs(model)
    if any(function.domain != DOMAIN for function in model.functions.values()):
        InlinePass(lambda function: _can_inline(function, model))(model)
    for node in model.graph.all_nodes():
        node.version = model.opset_imports.get(node.domain)
        # Shape inference cannot see through the chain that torch's legacy exporter builds pads from.
        pads = input_at(node, 1) if is_op(node, "Pad") else None
        if pads is not None and pads.producer() is not None and (array := constant(pads)) is not None:
            set_input(node, 1, add_constant(node, "pads", array))
    infer_shapes(model)


def infer_shapes(model: ir.Model) -> None:
    """Fills in the types and shapes that onnx can infer. The outputs keep the dimensions that they declare."""
    declared = [(output, output.shape) for output in model.graph.outputs]
    ShapeInferencePass(check_type=False, strict_mode=False)(model)
    for output, shape in declared:
        output.shape = shape


def _drop_legacy_inputs(model: ir.Model) -> None:
    """IR version 3 had to list each initializer as an input. The runtime takes those as constants."""
    if model.ir_version < 4:
        model.ir_version = 4
        for graph in model.graphs():
            graph.inputs[:] = [value for value in graph.inputs if not value.is_initializer()]


def _can_inline(function: ir.Function, model: ir.Model) -> bool:
    imports = function.opset_imports.items()
    return function.domain != DOMAIN and all(model.opset_imports.get(name, at) == at for name, at in imports)
