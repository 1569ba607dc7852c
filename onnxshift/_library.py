"""Finds the compiled library and registers it with ONNX Runtime."""

import ctypes
import json
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnxshift._errors import OnnxShiftError

if TYPE_CHECKING:
    import onnxruntime

_IN_PACKAGE = Path("lib", "libonnxshift.so")


def get_library_path() -> str:
    """Returns the path of the custom-op library. `ONNXSHIFT_LIBRARY` names another build."""
    if chosen := os.environ.get("ONNXSHIFT_LIBRARY"):
        return chosen
    # In a checkout the source folder shadows the installed package, which holds the library.
    for package in (Path(__file__).parent, *(Path(entry, "onnxshift") for entry in sys.path)):
        if (package / _IN_PACKAGE).is_file():
            return str((package / _IN_PACKAGE).resolve())
    raise OnnxShiftError("the compiled library is not installed: run `pip install .` in the checkout")


def register(session_options: "onnxruntime.SessionOptions") -> "onnxruntime.SessionOptions":
    """Adds the `ai.onnxshift` kernels to the options, and returns them."""
    session_options.register_custom_ops_library(get_library_path())
    return session_options


def build_info() -> dict[str, Any]:
    """Returns the instruction set in use (`isa`), those available (`isas`), and the CUDA build (`cuda`)."""
    describe = ctypes.CDLL(get_library_path()).OnnxShiftBuildInfo
    describe.restype = ctypes.c_char_p
    text = describe().decode(errors="replace")
    if not text.startswith("{"):
        raise OnnxShiftError(text)
    return json.loads(text)
