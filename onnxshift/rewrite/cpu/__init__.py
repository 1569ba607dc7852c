"""The rewrites that pay only on a CPU. Their result is portable, and holds for any processor."""

import onnx_ir as ir

from onnxshift.rewrite.cpu import channels_last, conv3x3, fields, neighbours
from onnxshift.rewrite.cpu.undo import WAS_FOR_CPU
from onnxshift.rewrite.journal import Journal


def apply(model: ir.Model, journal: Journal) -> None:
    """Follows the other families. Each step makes the nodes that the next one works on."""
    neighbours.apply(model)
    fields.merge(model, journal)
    conv3x3.apply(model, journal)
    channels_last.apply(model)


def redo(model: ir.Model) -> None:
    """Gives a file that was made for the CPU its forms again, in a session that has no better ones."""
    if model.meta.get(WAS_FOR_CPU):
        apply(model, Journal())
