"""Brings a model to the form that the families expect, with its meaning unchanged."""

import contextlib

import onnx_ir as ir

from onnxshift import opset
from onnxshift.errors import OnnxShiftError
from onnxshift.graph.branches import take_known_branches
from onnxshift.graph.edit import set_attributes, set_input
from onnxshift.graph.read import input_at, is_op
from onnxshift.graph.upgrade import PLAIN_OPSET, raise_opset
from onnxshift.rewrite import attention_nodes, dialects, openmmlab
from onnxshift.rewrite.cpu.undo import undo
from onnxshift.spec.dialects import is_known

_LOST_LAYERS = "onnxshift.lost_layers"


def prepare(model: ir.Model) -> None:
    """Sorts the nodes, inlines functions and known branches, infers shapes, and leaves the oldest opsets."""
    opset.normalize(model)
    rules = dialects.describe, openmmlab.describe, attention_nodes.describe
    opset.infer_shapes(model, *rules)
    if undo(model):
        opset.infer_shapes(model, *rules)
    layers = _foreign_layers(model)
    while take_known_branches(model):
        opset.infer_shapes(model, *rules)
    model.meta[_LOST_LAYERS] = _foreign_layers(model) < layers
    if "" in model.opset_imports:
        with contextlib.suppress(OnnxShiftError):  # Whatever needs a later opset will ask again, and say why.
            raise_opset(model, PLAIN_OPSET)
    # A CastLike counts as a reader of the tensor whose type it takes, which would keep that tensor.
    for node in [node for node in model.graph.all_nodes() if is_op(node, "CastLike")]:
        if node.graph is not None and (like := input_at(node, 1)) is not None and like.dtype is not None:
            node.op_type = "Cast"
            set_attributes(node, to=like.dtype.value)
            set_input(node, 1, None)
            node.resize_inputs(1)


def lost_layers(model: ir.Model) -> bool:
    """Tells that a branch which never runs held a layer for which the runtime may refuse the original."""
    return bool(model.meta.get(_LOST_LAYERS))


def _foreign_layers(model: ir.Model) -> int:
    return sum(is_known(n.domain, n.op_type) or is_op(n, "DeformConv") for n in model.graph.all_nodes())
