"""Finds the part of a graph that works on a list of picked candidates."""

import onnx_ir as ir

from onnxshift.graph.read import is_op, reads

_SELECTIONS = ("NonMaxSuppression", "NonZero", "TopK")


def after_selection(graph: ir.Graph) -> set[ir.Node]:
    """The nodes that pick candidates, as a detector does, and all that follow from their choice.

    A tiny change reorders such a list, so its rows cannot be compared between two runs.
    """
    found: set[ir.Node] = set()
    varying = {value for value in graph.inputs if not value.is_initializer()}
    for node in graph:
        if node.op_type != "Shape" and not varying.isdisjoint(reads(node)):
            varying.update(node.outputs)
            if is_op(node, *_SELECTIONS) or any(value.producer() in found for value in reads(node)):
                found.add(node)
    return found
