"""Tunes an optimized model for one CPU session. The result fits this machine only, so it is never saved."""

from contextlib import ExitStack

import onnx_ir as ir

from onnxshift.opset import DOMAIN
from onnxshift.opset._nodes import fix_names
from onnxshift.rewrite.cpu import blocked, fields, runtime, winograd
from onnxshift.rewrite.graph import is_op


def specialize(model: ir.Model, files: ExitStack) -> ir.Model:
    """Takes a model whose nodes are complete, and may change it. The one returned computes the same.

    It may keep its weights in temporary files, which last until `files` closes.
    """
    tuned = _tune(model, files)
    for node in tuned.graph:
        if node.domain == DOMAIN and any(name.startswith("session_") for name in node.attributes):
            node.domain = winograd.SESSION_DOMAIN
            tuned.opset_imports[node.domain] = 1
    return tuned


def _tune(model: ir.Model, files: ExitStack) -> ir.Model:
    if not any(is_op(node, "Conv") and node.outputs[0].dtype == ir.DataType.FLOAT for node in model.graph):
        return model
    fields.merge(model)
    fix_names(model)
    if (block := runtime.block_size()) is None:
        return model
    blocked.mark_outputs(model)
    fix_names(model)
    optimized = runtime.optimize(model, files)
    if optimized is None:
        blocked.remove_marks(model)
        return model
    blocked.remove_reorders(optimized, block)
    winograd.replace_convolutions(optimized, block, model)
    fix_names(optimized)
    return optimized
