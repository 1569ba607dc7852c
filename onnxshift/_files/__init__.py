"""Reads and writes model files. Every refusal is one line that names the file and the cause."""

from onnxshift._files.atomic import atomic_write, check_writable
from onnxshift._files.load import ModelSource, load_model
from onnxshift._files.save import runnable, save_model, staged_model, to_proto

__all__ = [
    "ModelSource",
    "atomic_write",
    "check_writable",
    "load_model",
    "runnable",
    "save_model",
    "staged_model",
    "to_proto",
]
