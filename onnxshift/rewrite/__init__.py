"""Graph rewrites: into our ops, and back out of them. One file holds one family of graphs."""

from onnxshift.report import Fusion, Refusal, Report
from onnxshift.rewrite.lowering import lower_ir
from onnxshift.rewrite.pipeline import load_lowered, lower, optimize, optimize_ir, optimize_with_report

__all__ = [
    "Fusion",
    "Refusal",
    "Report",
    "load_lowered",
    "lower",
    "lower_ir",
    "optimize",
    "optimize_ir",
    "optimize_with_report",
]
