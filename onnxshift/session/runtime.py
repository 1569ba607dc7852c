"""The installed ONNX Runtime."""

import contextlib

import onnxruntime

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
VERSION = tuple(map(int, onnxruntime.__version__.split(".")[:2]))
HAS_DEFORM_CONV = VERSION >= (1, 25)
FOLDER_BEATS_PATH = VERSION >= (1, 28)  # Before, a folder for external data applied to bytes alone.
# Taken before `patch` can run, so that our own helpers and baselines always get the runtime's class.
StockSession = onnxruntime.InferenceSession


def config_entry(options: onnxruntime.SessionOptions, key: str) -> str | None:
    with contextlib.suppress(RuntimeError):  # Raised for a key that is not set.
        return options.get_session_config_entry(key)
    return None
