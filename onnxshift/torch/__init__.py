"""Exports PyTorch models straight to our ops. It needs the `torch` extra."""

from onnxshift.torch._deform_conv import register, translation_table
from onnxshift.torch._export import export

__all__ = ["export", "register", "translation_table"]
