"""Tunes an optimized model for one CPU session. The result fits this machine only, so it is never saved.

It hands the weights over and drops them before the runtime loads its own, so memory holds them once.
"""

from contextlib import ExitStack

import onnx_ir as ir
import onnxruntime

from onnxshift.graph.read import is_op, static_shape
from onnxshift.graph.save import data_home
from onnxshift.rewrite import cpu
from onnxshift.rewrite.cpu import fields, neighbours
from onnxshift.session.handover import discard, hand_over
from onnxshift.session.keys import DATA_FOLDER
from onnxshift.session.runtime import FOLDER_BEATS_PATH, config_entry
from onnxshift.session.tuning import blocked, compiler, masks, modulated, winograd
from onnxshift.session.tuning.compiler import Failure

__all__ = ["MAX_WEIGHT_BYTES", "Failure", "has_convolutions", "tune"]

MAX_WEIGHT_BYTES = 1 << 30


def has_convolutions(model: ir.Model) -> bool:
    """Tuning gains only where the runtime has convolutions of its own to block."""
    return any(is_op(node, "Conv") and node.outputs[0].dtype == ir.DataType.FLOAT for node in model.graph)


def tune(model: ir.Model, options: onnxruntime.SessionOptions) -> ir.Model:
    """Uses up a model whose nodes are complete, and `options`. Returns an equal one, or raises `Failure`."""
    block = compiler.block_size(options)
    fields.merge(model)
    modulated.apply(model)
    neighbours.apply(model)
    model.opset_imports[blocked.SESSION_DOMAIN] = 1
    if block is None:
        cpu.redo(model)
        return model
    blocked.mark_outputs(model)
    # External data need not be copied, unless the options name a folder already, which cannot be changed.
    folder = data_home(model) if FOLDER_BEATS_PATH and not config_entry(options, DATA_FOLDER) else None
    if folder:
        options.add_session_config_entry(DATA_FOLDER, str(folder))
    with ExitStack() as files:
        source = hand_over(model, files, folder)
        shapes = {str(y.name): static_shape(y) for node in model.graph for y in node.outputs}
        discard(model, source)
        model = compiler.optimize(source, options)
    masks.remove_idle(model, shapes)
    blocked.remove_reorders(model, block)
    winograd.replace_convolutions(model, block, shapes)
    model.opset_imports[blocked.SESSION_DOMAIN] = 1
    return model
