"""The forms in which a model can be deployed."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import onnxruntime

import onnxshift
from onnxshift.measure.runtime import open_session

Runtime = Literal["stock", "library", "session"]


@dataclass(frozen=True)
class Form:
    """A file, and what runs it: stock ONNX Runtime, stock with our library registered, or our session."""

    path: Path
    runtime: Runtime
    provider: str

    def open(self, options: onnxruntime.SessionOptions) -> Any:
        if self.runtime == "session":
            return open_session(str(self.path), options, self.provider, onnxshift.InferenceSession)
        if self.runtime == "library":
            options = onnxshift.register(options)
        return open_session(str(self.path), options, self.provider)
