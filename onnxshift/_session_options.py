"""Reads what the caller's SessionOptions ask for."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
from onnxruntime.capi import onnxruntime_pybind11_state

DATA_FOLDER = "session.model_external_initializers_file_folder_path"
# The CPU wheel lists this one first, but it runs no standard op.
_AZURE = "AzureExecutionProvider"


def config_entry(options: onnxruntime.SessionOptions, key: str) -> str | None:
    with contextlib.suppress(RuntimeError):  # Raised for a key that is not set.
        return options.get_session_config_entry(key)
    return None


def uses_blocked_layout(options: onnxruntime.SessionOptions) -> bool:
    return options.graph_optimization_level == onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL


def may_tune(options: onnxruntime.SessionOptions, model: ir.Model) -> bool:
    """Tuning runs the runtime's optimizers at their defaults.

    So the caller must not have turned any off. A quantized graph depends on more settings still.
    """
    return (
        uses_blocked_layout(options)
        and not config_entry(options, "optimization.disable_specified_optimizers")
        and all(node.op_type != "DequantizeLinear" for node in model.graph.all_nodes())
    )


def first_provider(providers: Sequence[Any], options: onnxruntime.SessionOptions) -> str:
    """Returns the provider that has the first pick of the nodes."""
    names = [provider[0] if isinstance(provider, tuple) else provider for provider in providers]
    if not names and hasattr(options, "has_providers") and options.has_providers():
        return "a provider in the options"
    available = onnxruntime.get_available_providers()
    return next((name for name in names if name in available and name != _AZURE), "CPUExecutionProvider")


def replaced_weights(options: onnxruntime.SessionOptions, names: list[str]) -> tuple[list[str], list[str]]:
    """Returns the names that were given to `add_initializer`, and those given to `add_external_initializers`.

    The options cannot list them, but they refuse a name that they have. So each is tried on a copy.
    """
    copy, weight = _copy(options), onnxruntime.OrtValue.ortvalue_from_numpy(np.zeros(1, np.float32))
    return (
        [name for name in names if _is_refused(copy.add_initializer, name, weight)],
        [name for name in names if _is_refused(copy.add_external_initializers, [name], [weight])],
    )


def _is_refused(add: Callable[..., None], *arguments: Any) -> bool:
    with contextlib.suppress(RuntimeError):
        add(*arguments)
        return False
    return True


def _copy(options: onnxruntime.SessionOptions) -> onnxruntime.SessionOptions:
    """Only a session copies options. This one is never initialized, so it optimizes and saves nothing."""
    empty = onnx.parser.parse_model('<ir_version: 8, opset_import: ["": 13]> g (float x) => (float x) {}')
    if profiles := options.enable_profiling:  # It would leave a file.
        options.enable_profiling = False
    try:
        session = onnxruntime_pybind11_state.InferenceSession(
            options, empty.SerializeToString(), False, False
        )
    finally:
        if profiles:  # Threads may share the options, so only the one that turned it off writes it.
            options.enable_profiling = True
    return session.session_options
