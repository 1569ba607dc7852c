"""Fast BlurPool and deformable ops for ONNX Runtime.

Names load on first use, so that a program that only calls `register` never imports onnx or onnxscript.
"""

import importlib
from typing import TYPE_CHECKING, Any

from onnxshift.errors import OnnxShiftError
from onnxshift.library import get_library_path, register

if TYPE_CHECKING:
    from onnxshift import models, opset, reference
    from onnxshift.calibration import antialias
    from onnxshift.quantization import quantize
    from onnxshift.rewrite import lower, optimize
    from onnxshift.session import InferenceSession, patch, unpatch

__all__ = [
    "InferenceSession",
    "OnnxShiftError",
    "antialias",
    "get_library_path",
    "lower",
    "models",
    "opset",
    "optimize",
    "patch",
    "quantize",
    "reference",
    "register",
    "unpatch",
]

_HOMES = {
    "InferenceSession": "session",
    "patch": "session",
    "unpatch": "session",
    "antialias": "calibration",
    "lower": "rewrite",
    "optimize": "rewrite",
    "quantize": "quantization",
}
_SUBMODULES = ("analysis", "models", "opset", "reference", "torch")


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"{__name__}.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    """Tab completion and `help` read every listed name, so the optional and slow `torch` is left out."""
    return sorted({*__all__, "analysis"})
