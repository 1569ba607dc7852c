"""Graph rewrites: into our ops, and back out of them. One file holds one family of graphs."""

from onnxshift.rewrite.antialiasing import antialias
from onnxshift.rewrite.lowering import load_lowered, lower, lower_ir
from onnxshift.rewrite.pipeline import optimize, optimize_ir, optimize_with_report
from onnxshift.rewrite.report import Fusion, Refusal, Report

__all__ = [
    "Fusion",
    "Refusal",
    "Report",
    "antialias",
    "load_lowered",
    "lower",
    "lower_ir",
    "optimize",
    "optimize_ir",
    "optimize_with_report",
]
