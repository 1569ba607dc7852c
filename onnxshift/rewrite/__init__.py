"""Graph rewrites: into our ops, and back out of them. One file holds one family of graphs."""

from onnxshift.rewrite.pipeline import optimize, optimize_ir, optimize_with_report
from onnxshift.rewrite.report import Fusion, Refusal, Report

__all__ = [
    "Fusion",
    "Refusal",
    "Report",
    "optimize",
    "optimize_ir",
    "optimize_with_report",
]
