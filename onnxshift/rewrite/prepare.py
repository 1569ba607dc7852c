"""Brings a model to the form that the families expect, with its meaning unchanged."""

import onnx_ir as ir

from onnxshift import opset
from onnxshift.graph.branches import take_known_branches
from onnxshift.graph.edit import set_attributes, set_input
from onnxshift.graph.read import input_at, is_op
from onnxshift.rewrite import openmmlab


def prepare(model: ir.Model) -> None:
    """Sorts the nodes, inlines the model's own functions and its known branches, and infers shapes."""
    opset.normalize(model)
    opset.infer_shapes(model, openmmlab.describe)
    while take_known_branches(model):
        opset.infer_shapes(model, openmmlab.describe)
    # A CastLike counts as a reader of the tensor whose type it takes, which would keep that tensor.
    for node in [node for node in model.graph.all_nodes() if is_op(node, "CastLike")]:
        if node.graph is not None and (like := input_at(node, 1)) is not None and like.dtype is not None:
            node.op_type = "Cast"
            set_attributes(node, to=like.dtype.value)
            set_input(node, 1, None)
            node.resize_inputs(1)
