"""Quantizes a model to 8 bits. `onnxruntime.quantization` does the standard ops, and we do the rest."""

from onnxshift.quantization._comparison import Comparison, compare
from onnxshift.quantization._losses import Loss, layer_losses
from onnxshift.quantization._pipeline import Rounded, finish, quantize, round_model

__all__ = ["Comparison", "Loss", "Rounded", "compare", "finish", "layer_losses", "quantize", "round_model"]
