"""The drop-in session: the only code that knows how ONNX Runtime behaves.

It screens the file, reads the options, chooses a target from the providers, rewrites, tunes and loads.
"""

import onnxshift.runtime_check  # noqa: F401
from onnxshift.session.inference import InferenceSession, patch, unpatch

__all__ = ["InferenceSession", "patch", "unpatch"]
