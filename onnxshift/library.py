"""Finds the compiled library and registers it with ONNX Runtime."""

import contextlib
import ctypes
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnxshift.errors import OnnxShiftError

if TYPE_CHECKING:
    import onnxruntime

_NAMES = {"win32": "onnxshift.dll", "darwin": "libonnxshift.dylib"}
_IN_PACKAGE = Path("lib", _NAMES.get(sys.platform, "libonnxshift.so"))
# The library marks the options that it registers with, and skips those with an odd number of marks.
_MARK = "onnxshift.registered.{}"
_PROBE = """<ir_version: 8, opset_import: ["ai.onnxshift": 1]>
    probe (float[1, 1, 1] x) => (float[1, 1, 1] y) { y = ai.onnxshift.BlurPool<kernel_shape=[1]>(x) }"""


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
    import onnxshift.runtime_check  # noqa: F401

    marks = _count_marks(session_options)
    if marks % 2 and _lacks_our_ops(session_options):
        session_options.add_session_config_entry(_MARK.format(marks), "1")
    session_options.register_custom_ops_library(get_library_path())
    return session_options


def load_only(options: "onnxruntime.SessionOptions", model_bytes: bytes) -> Any:
    """Returns the runtime's inner session. It is never initialized, so it optimizes and saves nothing."""
    from onnxruntime.capi import onnxruntime_pybind11_state

    with without_files(options):
        return onnxruntime_pybind11_state.InferenceSession(options, model_bytes, False, False)


@contextlib.contextmanager
def without_files(options: "onnxruntime.SessionOptions") -> Iterator[None]:
    """Keeps a helper session from writing the caller's profile or optimized model."""
    off = {"enable_profiling": False, "optimized_model_filepath": ""}
    # Threads may share the options, so only the one that turned a setting off writes it.
    settings = {name: value for name in off if (value := getattr(options, name))}
    for name in settings:
        setattr(options, name, off[name])
    try:
        yield
    finally:
        for name, value in settings.items():
            setattr(options, name, value)


def _count_marks(options: "onnxruntime.SessionOptions") -> int:
    count = 0
    with contextlib.suppress(RuntimeError):  # Raised for a key that is not set.
        while options.get_session_config_entry(_MARK.format(count)):
            count += 1
    return count


def _lacks_our_ops(options: "onnxruntime.SessionOptions") -> bool:
    """The copy that `get_session_options` returns keeps the marks, but no library's ops."""
    import onnx

    try:
        load_only(options, onnx.parser.parse_model(_PROBE).SerializeToString())
    except Exception as error:  # The real session reports whatever else is wrong with the options.
        return "BlurPool" in str(error)
    return False


def build_info() -> dict[str, Any]:
    """Returns the instruction set in use (`isa`), those available (`isas`), the `cuda` build and `ops`."""
    describe = ctypes.CDLL(get_library_path()).OnnxShiftBuildInfo
    describe.restype = ctypes.c_char_p
    text = describe().decode(errors="replace")
    if not text.startswith("{"):
        raise OnnxShiftError(text)
    return json.loads(text)
