"""Tunes an optimized model for one CPU session. The result fits this machine only, so it is never saved.

The runtime optimizes the model between `mark` and `finish`. The caller drops its graph there, to save memory.
"""

from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir
import onnxruntime

from onnxshift.graph.read import is_op, static_shape
from onnxshift.graph.save import data_home
from onnxshift.session.handover import free_graphs, hand_over
from onnxshift.session.keys import DATA_FOLDER
from onnxshift.session.runtime import FOLDER_BEATS_PATH
from onnxshift.session.tuning import blocked, compiler, fields, winograd
from onnxshift.session.tuning.compiler import Failure
from onnxshift.spec.op import Shape

__all__ = ["MAX_WEIGHT_BYTES", "Failure", "Marked", "finish", "has_convolutions", "mark"]

MAX_WEIGHT_BYTES = 1 << 30


@dataclass(frozen=True)
class Marked:
    """A model for the runtime to optimize, and its values' shapes, which the runtime does not keep."""

    source: str | bytes
    data_folder: Path | None
    shapes: dict[str, Shape | None]


def has_convolutions(model: ir.Model) -> bool:
    """Tuning gains only where the runtime has convolutions of its own to block."""
    return any(is_op(node, "Conv") and node.outputs[0].dtype == ir.DataType.FLOAT for node in model.graph)


def mark(model: ir.Model, files: ExitStack, may_name_folder: bool) -> Marked:
    """Uses up a model whose nodes are complete. Options that name a data folder cannot be given another."""
    fields.merge(model)
    blocked.mark_outputs(model)
    model.opset_imports[blocked.SESSION_DOMAIN] = 1
    folder = data_home(model) if FOLDER_BEATS_PATH and may_name_folder else None
    source = hand_over(model, files, folder)
    return Marked(
        source, folder, {str(y.name): static_shape(y) for node in model.graph for y in node.outputs}
    )


def finish(marked: Marked, options: onnxruntime.SessionOptions) -> ir.Model:
    """Returns a model that computes the same, or raises `Failure`. It changes `options`."""
    free_graphs(marked.source)
    if marked.data_folder:
        options.add_session_config_entry(DATA_FOLDER, str(marked.data_folder))
    model, block = compiler.optimize(marked.source, options)
    blocked.remove_marks(model)
    if block is not None:
        blocked.remove_reorders(model, block)
        winograd.replace_convolutions(model, block, marked.shapes)
    model.opset_imports[blocked.SESSION_DOMAIN] = 1
    return model
