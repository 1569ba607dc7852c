"""Puts the function bodies into a model, so that it runs without the library."""

from collections.abc import Callable
from typing import Any

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass, RemoveUnusedNodesPass

from onnxshift.graph.constants import constant
from onnxshift.graph.edit import replace_node, replace_value
from onnxshift.graph.normalize import fix_names, set_ir_version
from onnxshift.graph.read import dtype_of, is_op
from onnxshift.graph.upgrade import PLAIN_OPSET, raise_opset
from onnxshift.opset._nodes import (
    BODY_OPSET,
    complete,
    has_our_nodes,
    infer_shapes,
    normalize,
    our_nodes,
    present,
    read_spec,
)
from onnxshift.spec import DeformConv

Tailor = Callable[[list[ir.Node]], ir.Function | None]


def embed(model: ir.Model, standard_deform_conv: bool = False, tailor: Tailor | None = None) -> None:
    """Completes our nodes, records their output shapes, and adds their bodies in place of any earlier ones.

    With `standard_deform_conv`, the body of DeformConv is the standard op, if that can express every node.
    Only ONNX Runtime 1.25 and later run it, so pass what `uses_standard_deform_conv` said of the source.
    `tailor` may offer a body for just the nodes of one op that it is given.
    """
    normalize(model)
    model.functions.clear()
    if not has_our_nodes(model):
        return
    if model.opset_imports[""] < PLAIN_OPSET:
        infer_shapes(model)
    raise_opset(model, BODY_OPSET)
    set_ir_version(model, 8)
    infer_shapes(model)
    _settle_static_shapes(model)
    for node in nested_nodes(model):
        inline_body(node, model.opset_imports[""])
    complete(model)
    nodes = our_nodes(model)
    for op_type in sorted({node.op_type for node in nodes}):
        callers = [node for node in nodes if node.op_type == op_type]
        function = tailor(callers) if tailor else None
        if function is None:
            function = _general_body(callers, model.opset_imports[""], standard_deform_conv)
        model.functions[function.identifier()] = function


def _general_body(callers: list[ir.Node], opset_version: int, standard_deform_conv: bool) -> ir.Function:
    from onnxshift.opset import bodies  # onnxscript is slow to import

    body = bodies.BODIES[callers[0].op_type]
    if standard_deform_conv and all(_is_standard(read_spec(node)) for node in callers):
        body = bodies.StandardDeformConv
    double = any(dtype_of(node) in (ir.DataType.DOUBLE, None) for node in callers)
    return bodies.build(body, callers[0].op_type, opset_version, double)


def _settle_static_shapes(model: ir.Model) -> None:
    """Where ONNX Runtime folds a Shape, it may remove the tensor too, though a body's If reads it."""
    for node in [node for node in model.graph.all_nodes() if is_op(node, "Shape")]:
        if node.graph is not None and (sizes := constant(node.outputs[0])) is not None:
            replace_node(node, "Constant", [], {"value": ir.tensor(sizes)})


def nested_nodes(model: ir.Model) -> list[ir.Node]:
    """The nodes that must go, so that no op is called both in a graph and in a graph inside it.

    ONNX Runtime gives a body's values the same names in both, and its optimizer then takes one for the other.
    The graph with more calls keeps them.
    """
    calls: dict[tuple[str, Any], list[ir.Node]] = {}
    for node in our_nodes(model):
        calls.setdefault((node.op_type, node.graph), []).append(node)
    inside = {graph: set(graph.subgraphs()) for _, graph in calls}
    kept: dict[str, list[ir.Graph]] = {}
    nested = []
    for (op_type, graph), nodes in sorted(calls.items(), key=lambda item: -len(item[1])):
        if any(other in inside[graph] or graph in inside[other] for other in kept.setdefault(op_type, [])):
            nested += nodes
        else:
            kept[op_type].append(graph)
    return nested


def inline_body(node: ir.Node, opset_version: int) -> None:
    """Replaces a node by its body, with the attributes folded away in a model of this node alone."""
    from onnxscript.optimizer import fold_constants  # slow to import

    assert node.graph is not None
    given = [present(value) for value in node.inputs]
    inputs = [v and ir.Value(name=f"input_{i}", type=v.type, shape=v.shape) for i, v in enumerate(given)]
    call = ir.Node(node.domain, node.op_type, inputs, list(node.attributes.values()))
    call.outputs[0].type = node.outputs[0].type
    graph = ir.Graph([v for v in inputs if v], call.outputs, nodes=[call], opset_imports={"": opset_version})
    model = ir.Model(graph, ir_version=9)
    embed(model)
    InlinePass()(model)
    fix_names(graph)
    fold_constants(model)
    RemoveUnusedNodesPass()(model)

    for value in list(graph.initializers.values()):
        value.name = f"{node.outputs[0].name}/{value.name}"
    result, nodes, initializers = graph.outputs.pop(), list(graph), list(graph.initializers.values())
    graph.initializers.clear()
    graph.remove(nodes)
    for stand_in, actual in zip(inputs, given, strict=True):
        if stand_in is not None and actual is not None:
            stand_in.replace_all_uses_with(actual)
    node.prepend(nodes)
    for value in initializers:
        node.graph.register_initializer(value)
    replace_value(node.outputs[0], result)


def uses_standard_deform_conv(model: ir.Model) -> bool:
    """Tells whether the model needs a runtime that has standard DeformConv."""
    return model.opset_imports.get("", 0) >= 19 and any(
        (node.domain, node.op_type) == ("", "DeformConv")
        for graph in (model.graph, *(function.graph for function in model.functions.values()))
        for node in graph.all_nodes()
    )


def _is_standard(spec: object) -> bool:
    """Tells whether this is a DeformConv that runtimes can run as the standard op, but for its activation."""
    return isinstance(spec, DeformConv) and (
        spec.rank,
        spec.offset_scale,
        spec.offset_order,
        spec.channels_last or spec.transpose_output or spec.mask_in_offset,
    ) == (2, 1, "yx", 0)
