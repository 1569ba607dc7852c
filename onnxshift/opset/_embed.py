"""Puts the function bodies into a model, so that it runs without the library."""

import onnx_ir as ir

from onnxshift.opset._nodes import (
    BODY_OPSET,
    check_version,
    complete,
    dtype_of,
    has_our_nodes,
    our_nodes,
    read,
    set_ir_version,
)
from onnxshift.opset._shapes import infer_shapes
from onnxshift.opset._upgrade import raise_opset
from onnxshift.reference import DeformConv
from onnxshift.reference._op import DOMAIN


def embed(model: ir.Model, standard_deform_conv: bool = False) -> None:
    """Completes our nodes, records their output shapes, and adds their bodies in place of any earlier ones.

    With `standard_deform_conv`, the body of DeformConv is the standard op, if that can express every node.
    Only ONNX Runtime 1.25 and later run it, so pass what `uses_standard_deform_conv` said of the source.
    """
    from onnxshift.opset import bodies  # onnxscript is slow to import

    for key in [key for key in model.functions if key[0] == DOMAIN]:
        del model.functions[key]
    check_version(model)
    if not has_our_nodes(model):
        return
    raise_opset(model, BODY_OPSET)
    set_ir_version(model, 8)
    infer_shapes(model)
    complete(model)
    nodes = list(our_nodes(model))
    for op_type in sorted({node.op_type for node in nodes}):
        callers = [node for node in nodes if node.op_type == op_type]
        body = bodies.BODIES[op_type]
        if standard_deform_conv and all(is_standard(read(node)) for node in callers):
            body = bodies.StandardDeformConv
        double = any(dtype_of(node) in (ir.DataType.DOUBLE, None) for node in callers)
        function = bodies.build(body, op_type, model.opset_imports[""], double)
        model.functions[function.identifier()] = function


def uses_standard_deform_conv(model: ir.Model) -> bool:
    """Tells whether the model needs a runtime that has standard DeformConv."""
    return model.opset_imports.get("", 0) >= 19 and any(
        (node.domain, node.op_type) == ("", "DeformConv")
        for graph in (model.graph, *(function.graph for function in model.functions.values()))
        for node in graph.all_nodes()
    )


def is_standard(spec: object) -> bool:
    """Tells whether this is a DeformConv that runtimes can run as the standard op, but for its activation."""
    return isinstance(spec, DeformConv) and (
        spec.rank,
        spec.offset_scale,
        spec.offset_order,
        spec.channels_last,
    ) == (2, 1, "yx", 0)
