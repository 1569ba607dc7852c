"""An ONNX Runtime session that optimizes its model in memory and runs it on our kernels."""

from collections.abc import Sequence
from typing import Any

import onnxruntime

from onnxshift._errors import OnnxShiftError
from onnxshift._screen import may_hold_ours


class InferenceSession(onnxruntime.InferenceSession):
    """Takes what `onnxruntime.InferenceSession` takes, and is one. The model and its file stay as they are.

    Where the model has a layer of ours, the library is registered with `sess_options`.
    """

    _model_path: str | None
    _model_bytes: bytes | None
    _sess_options: onnxruntime.SessionOptions | None

    # The base class calls this at creation, from `set_providers` and when it falls back to another provider.
    # So each set of providers gets the graph that suits it, and no rewritten copy stays in memory.
    def _create_inference_session(
        self, providers: Sequence[Any] | None, provider_options: Any, disabled_optimizers: Any = None
    ) -> None:
        arguments = provider_options, disabled_optimizers
        path, content = self._model_path, self._model_bytes
        source = path or content or b""
        if not may_hold_ours(source):
            super()._create_inference_session(providers, *arguments)
            return

        from onnxshift._session_model import session_model  # Importing the IR takes longer than many loads.

        self._sess_options = options = self._sess_options or onnxruntime.SessionOptions()
        try:
            with session_model(source, options, providers or (), tune=not disabled_optimizers) as model:
                self._model_path = model if isinstance(model, str) else None
                self._model_bytes = model if isinstance(model, bytes) else None
                super()._create_inference_session(providers, *arguments)
        except OnnxShiftError:
            self.disable_fallback()  # No other provider would do better, and the retry prints a banner.
            raise
        finally:
            self._model_path, self._model_bytes = path, content
