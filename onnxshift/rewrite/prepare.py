"""Brings a model to the form that the families expect, with its meaning unchanged."""

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from onnxshift.opset import DOMAIN, infer_shapes
from onnxshift.opset._nodes import import_domains, set_ir_version
from onnxshift.rewrite.constants import constant
from onnxshift.rewrite.graph import add_constant, input_at, is_op, set_input


def prepare(model: ir.Model) -> None:
    """Inlines the model's own functions, tells each node its opset, and infers types and shapes."""
    set_ir_version(model, 4)
    import_domains(model)
    if any(function.domain != DOMAIN for function in model.functions.values()):
        InlinePass(lambda function: _can_inline(function, model))(model)
    for node in model.graph.all_nodes():
        node.version = model.opset_imports.get(node.domain)
        # Shape inference cannot see through the chain that torch's legacy exporter builds pads from.
        pads = input_at(node, 1) if is_op(node, "Pad") else None
        if pads is not None and pads.producer() is not None and (array := constant(pads)) is not None:
            set_input(node, 1, add_constant(node, "pads", array))
    infer_shapes(model)


def _can_inline(function: ir.Function, model: ir.Model) -> bool:
    imports = function.opset_imports.items()
    return function.domain != DOMAIN and all(model.opset_imports.get(name, at) == at for name, at in imports)
