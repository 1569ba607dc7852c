"""Replaces an If whose condition is constant by the branch that it takes."""

import onnx_ir as ir

from onnxshift.graph.constants import constant
from onnxshift.graph.edit import replace_value
from onnxshift.graph.normalize import fix_names
from onnxshift.graph.read import attribute, input_at, is_op


def take_known_branches(model: ir.Model) -> bool:
    """Returns whether there was such an If. Shapes must be fresh, since a condition may follow from them.

    ONNX Runtime would do this too. But where it does so for one If inside another, it loses the inputs of a
    Loop within, and our function bodies have those.
    """
    known = [
        (node, branch)
        for node in model.graph.all_nodes()
        if is_op(node, "If") and (branch := _taken(node)) is not None
    ]
    if known:
        fix_names(model.graph)
    for node, branch in reversed(known):  # The inner ones first.
        _inline(node, branch)
    return bool(known)


def _taken(node: ir.Node) -> ir.Graph | None:
    condition = constant(input_at(node, 0))
    if condition is None or condition.size != 1 or condition.dtype != bool:
        return None
    branch = attribute(node, "then_branch" if condition.item() else "else_branch")
    return branch if isinstance(branch, ir.Graph) and len(branch.outputs) == len(node.outputs) else None


def _inline(node: ir.Node, branch: ir.Graph) -> None:
    if (graph := node.graph) is None:  # Nothing reads it any more.
        return
    nodes, results, initializers = list(branch), list(branch.outputs), list(branch.initializers.values())
    branch.outputs.clear()
    branch.initializers.clear()
    branch.remove(nodes)
    for value in initializers:
        graph.register_initializer(value)
    for index, result in enumerate(results):
        if result.producer() not in nodes or result in results[:index]:  # It needs a name of its own.
            nodes.append(ir.node("Identity", [result]))
            results[index] = nodes[-1].outputs[0]
    node.prepend(nodes)
    for output, result in zip(node.outputs, results, strict=True):
        replace_value(output, result)
