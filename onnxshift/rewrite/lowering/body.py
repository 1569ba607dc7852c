"""The form of last resort: an op's own function body, with its attributes folded away."""

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass, RemoveUnusedNodesPass

from onnxshift import opset
from onnxshift.opset._nodes import present


def inline_body(node: ir.Node, opset_version: int) -> ir.Value:
    """Works on a model of this node alone, so that nothing else is folded."""
    from onnxscript.optimizer import fold_constants  # slow to import

    assert node.graph is not None
    prefix = node.outputs[0].name
    given = [present(value) for value in node.inputs]
    inputs = [v and ir.Value(name=f"input_{i}", type=v.type, shape=v.shape) for i, v in enumerate(given)]
    call = ir.Node(node.domain, node.op_type, inputs, list(node.attributes.values()))
    call.outputs[0].type = node.outputs[0].type
    graph = ir.Graph([v for v in inputs if v], call.outputs, nodes=[call], opset_imports={"": opset_version})
    model = ir.Model(graph, ir_version=9)
    opset.embed(model)
    InlinePass()(model)
    fold_constants(model)
    RemoveUnusedNodesPass()(model)

    for value in [
        *(output for inner in graph.all_nodes() for output in inner.outputs),
        *(value for scope in model.graphs() for value in (*scope.inputs, *scope.initializers.values())),
    ]:
        value.name = f"{prefix}/{value.name}"
    for inner in graph.all_nodes():
        inner.name = f"{prefix}/{inner.name}"
    result, nodes, initializers = graph.outputs.pop(), list(graph), list(graph.initializers.values())
    graph.initializers.clear()
    graph.remove(nodes)
    for stand_in, actual in zip(inputs, given, strict=True):
        if stand_in is not None and actual is not None:
            stand_in.replace_all_uses_with(actual)
    node.prepend(nodes)
    for value in initializers:
        node.graph.register_initializer(value)
    return result
