"""Reads what the caller asks for."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnxruntime

from onnxshift.graph.parse import Parsed
from onnxshift.library import load_only, without_files
from onnxshift.session import keys
from onnxshift.session.runtime import FOLDER_BEATS_PATH, StockSession, config_entry

NO_LAYERS = "the model has none of our layers; tune=True tunes it all the same"
_LEVELS = onnxruntime.GraphOptimizationLevel


@dataclass(frozen=True)
class Request:
    """The arguments of a session, apart from its providers. `keywords` go on to the runtime."""

    source: str | bytes
    options: onnxruntime.SessionOptions
    tune: bool | None
    keywords: dict[str, Any]

    @functools.cached_property
    def parsed(self) -> Parsed:
        return Parsed(self.source)

    @property
    def data_folder(self) -> str | None:
        """Where the runtime would look for external data, if not beside the model."""
        applies = isinstance(self.source, bytes) or FOLDER_BEATS_PATH
        return (applies and config_entry(self.options, keys.DATA_FOLDER)) or None

    @property
    def saves(self) -> bool:
        return bool(self.options.optimized_model_filepath)

    @property
    def optimizes(self) -> bool:
        return self.options.graph_optimization_level != _LEVELS.ORT_DISABLE_ALL

    @property
    def changes_layouts(self) -> bool:
        return int(self.options.graph_optimization_level) > int(_LEVELS.ORT_ENABLE_EXTENDED)

    def why_not_rewrite(self) -> str | None:
        key = self._first_set(keys.STOP_REWRITING)
        return key and f"the options set {key}, which refers to the file's own nodes"

    def why_not_tune(self) -> str | None:
        from_model = self.keywords.get("read_config_from_model", os.environ.get("ORT_LOAD_CONFIG_FROM_MODEL"))
        key = self._first_set(keys.STOP_TUNING)
        causes = {
            "tune=False was given": self.tune is False,
            "the options save the optimized model, and a tuned one fits this machine only": self.saves,
            "the runtime's layout optimizations are off": not self.changes_layouts,
            "some of the runtime's optimizers are disabled": self.keywords.get("disabled_optimizers"),
            "the options come from the model": from_model in (1, "1"),
            f"the options set {key}": key,
        }
        return first_cause(causes)

    def copy_options(self) -> onnxruntime.SessionOptions:
        """The copy has the caller's settings and weights, but not their providers or libraries."""
        return load_only(self.options, empty_model()).session_options

    def providers_in_options(self) -> dict[str, dict[str, Any]]:
        """The options cannot list those that they hold. A session of an empty model tells which start."""
        if not (hasattr(self.options, "has_providers") and self.options.has_providers()):  # Not in 1.20.
            return {}
        with without_files(self.options):
            session = StockSession(empty_model(), self.options)
        return {name: session.get_provider_options().get(name, {}) for name in session.get_providers()}

    def replaced_weights(self, names: Iterable[str], files: Iterable[str]) -> tuple[list[str], list[str]]:
        """Returns the names given to `add_initializer`, and the names and files given as external data.

        The options cannot list them, but they refuse one that they have. So each is tried on a copy.
        """
        copy, weight = self.copy_options(), onnxruntime.OrtValue.ortvalue_from_numpy(np.zeros(1, np.float32))
        add_files = getattr(copy, "add_external_initializers_from_files_in_memory", None)  # Not in 1.20.
        names = list(dict.fromkeys(names))
        return [name for name in names if _is_refused(copy.add_initializer, name, weight)], [
            *(name for name in names if _is_refused(copy.add_external_initializers, [name], [weight])),
            *(file for file in set(files) if add_files and _is_refused(add_files, [file], [b"0"], [1])),
        ]

    def _first_set(self, candidates: Iterable[str]) -> str | None:
        return next(
            (key for key in candidates if config_entry(self.options, key) not in (None, "", "0")), None
        )


def first_cause(causes: Mapping[str, object]) -> str | None:
    """Returns the first of these reasons that holds."""
    return next((cause for cause, holds in causes.items() if holds), None)


@functools.cache
def empty_model() -> bytes:
    text = '<ir_version: 8, opset_import: ["": 13]> empty (float x) => (float x) {}'
    return onnx.parser.parse_model(text).SerializeToString()


def _is_refused(add: Callable[..., None], *arguments: Any) -> bool:
    with contextlib.suppress(RuntimeError):
        add(*arguments)
        return False
    return True
