"""Chooses the graph that a session loads: our nodes where its providers have kernels, else standard ones."""

import contextlib
import gc
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir
import onnxruntime
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_opkernel_def

from onnxshift import opset
from onnxshift._errors import OnnxShiftError
from onnxshift._files import load_model, runnable, save_model
from onnxshift._library import build_info, register
from onnxshift.rewrite import conv_blur_pool, cpu, lower_ir, optimize_ir
from onnxshift.rewrite.pipeline import has_our_nodes

_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
# The CPU wheel lists this one first, but it runs no standard op.
_AZURE = "AzureExecutionProvider"
_DATA_FOLDER = "session.model_external_initializers_file_folder_path"
_COLLECT_BYTES = 16 << 20


@contextlib.contextmanager
def session_model(
    source: str | bytes, options: onnxruntime.SessionOptions, providers: Sequence[Any], tune: bool = True
) -> Iterator[str | bytes]:
    """Yields the path or bytes to create the session from, and registers the library if that is needed."""
    try:
        model = load_model(source, _config_entry(options, _DATA_FOLDER))
    except OnnxShiftError as refusal:
        # The runtime also takes .ort files, and weights that only the options hold.
        register(options)
        try:
            yield source
        except Exception as error:
            raise refusal from error
        return

    saved = options.optimized_model_filepath
    rewritten = _rewrite(model, _provider(providers, options), bool(saved), tune and _may_tune(options))
    del model
    if rewritten is None:
        yield source
        return
    if needs_library := has_our_nodes(rewritten):
        register(options)
    with runnable(rewritten) as loadable:
        del rewritten
        if len(loadable) > _COLLECT_BYTES or isinstance(loadable, str):
            gc.collect()  # The IR has cycles, which would hold a copy of the weights during the load.
        yield loadable
    if saved and needs_library:
        _make_portable(Path(saved), options)


def _rewrite(model: ir.Model, provider: str, will_be_saved: bool, tune: bool) -> ir.Model | None:
    """Returns the model to load, or None where the original is as good."""
    on_cpu = provider == _CPU
    has_kernels = on_cpu or (provider == _CUDA and build_info()["cuda"] is not None)
    if not has_kernels and all(n.domain == "" and n.op_type != "DeformConv" for n in model.graph.all_nodes()):
        return None
    report = optimize_ir(model, fuse_between_convs=not (on_cpu and will_be_saved), fuse_convs=on_cpu)
    if not report.fused and not has_our_nodes(model):
        return None
    if not has_kernels:
        served = any((op.op_name, op.provider) == ("DeformConv", provider) for op in get_all_opkernel_def())
        lower_ir(model, deform_conv=served)
        return model
    if not on_cpu:
        conv_blur_pool.split(model)
    if will_be_saved:
        opset.embed(model)  # Raises the opset now, before the runtime adds nodes of its own.
        return model
    opset.complete(model)
    return cpu.specialize(model) if on_cpu and tune else model


def _may_tune(options: onnxruntime.SessionOptions) -> bool:
    """Tuning runs all of the runtime's own optimizers, so the caller must not have turned any off."""
    everything = options.graph_optimization_level == onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    return everything and not _config_entry(options, "optimization.disable_specified_optimizers")


def _provider(providers: Sequence[Any], options: onnxruntime.SessionOptions) -> str:
    """Returns the provider that has the first pick of the nodes."""
    names = [provider[0] if isinstance(provider, tuple) else provider for provider in providers]
    if not names and hasattr(options, "has_providers") and options.has_providers():
        return "a provider in the options"
    available = onnxruntime.get_available_providers()
    return next((name for name in names if name in available and name != _AZURE), _CPU)


def _make_portable(saved: Path, options: onnxruntime.SessionOptions) -> None:
    """The runtime saves our nodes without their bodies. This puts them back, where the format has room."""
    if (_config_entry(options, "session.save_model_format") or saved.suffix[1:]).upper() == "ORT":
        warnings.warn(f"{saved} holds ai.onnxshift nodes, so it loads only with the library", stacklevel=2)
        return
    model = load_model(saved)
    opset.embed(model)
    save_model(model, saved)


def _config_entry(options: onnxruntime.SessionOptions, key: str) -> str | None:
    with contextlib.suppress(RuntimeError):  # Raised for a key that is not set.
        return options.get_session_config_entry(key)
    return None
