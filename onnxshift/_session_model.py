"""Chooses the graph that a session loads: our nodes where its providers have kernels, else standard ones."""

import contextlib
import gc
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir
import onnxruntime

from onnxshift import opset
from onnxshift._errors import OnnxShiftError
from onnxshift._files import load_model, runnable, save_model
from onnxshift._files.load import OutsideFolderError
from onnxshift._files.save import SINGLE_FILE_BYTES
from onnxshift._library import build_info, register
from onnxshift._session_options import (
    DATA_FOLDER,
    config_entry,
    first_provider,
    may_tune,
    replaced_weights,
    uses_blocked_layout,
)
from onnxshift.opset._nodes import has_our_nodes, set_ir_version
from onnxshift.rewrite import cpu, lower_ir, optimize_ir
from onnxshift.rewrite.graph import weight_bytes
from onnxshift.rewrite.lowering.blur_pool import split_convolutions

_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_FIRST_WITH_DEFORM_CONV = (1, 25)
_LARGE_BYTES = 16 << 20


@contextlib.contextmanager
def session_model(
    source: str | bytes, options: onnxruntime.SessionOptions, providers: Sequence[Any], tune: bool = True
) -> Iterator[str | bytes]:
    """Yields the path or bytes to create the session from, and registers the library if that is needed."""
    data_folder = config_entry(options, DATA_FOLDER)
    try:
        model = load_model(source, data_folder)
    except OutsideFolderError:  # Older runtimes would read it.
        raise
    except OnnxShiftError as refusal:
        # The runtime also takes .ort files, and weights that only the options hold.
        register(options)
        try:
            yield source
        except Exception as error:
            raise refusal from error
        return

    shared, supplied = replaced_weights(options, list(model.graph.initializers))
    provider, saved = first_provider(providers, options), options.optimized_model_filepath
    # Supplied weights fit only the file's own external data, and a data folder would hide our own files.
    must_stay = supplied or (data_folder and weight_bytes(model) > SINGLE_FILE_BYTES)
    tune = tune and provider == _CPU and not saved and not shared and may_tune(options, model)
    keeps_reorders = provider == _CPU and uses_blocked_layout(options) and not tune
    changed = not must_stay and _rewrite(model, provider, shared, keeps_reorders, will_be_saved=bool(saved))
    with contextlib.ExitStack() as files:
        untuned = model
        if changed and tune:
            model = cpu.specialize(model, files)
        if needs_library := any(node.domain.startswith(opset.DOMAIN) for node in model.graph.all_nodes()):
            register(options)
        is_large = weight_bytes(model) > _LARGE_BYTES
        # A tuned model's weights are on disk already, and through bytes they would be copied five times.
        in_file = is_large and model is not untuned and not data_folder
        loadable = runnable(model, in_file) if changed else contextlib.nullcontext(source)
        del model, untuned
        with loadable as content:
            files.close()
            if is_large:
                gc.collect()  # The IR has cycles, which would hold a copy of the weights during the load.
            yield content
    if saved and needs_library:
        _make_portable(Path(saved), options)


def _rewrite(
    model: ir.Model, provider: str, shared: list[str], keeps_reorders: bool, will_be_saved: bool
) -> bool:
    """Returns False where the original is as good. The options replace the initializers in `shared`."""
    on_cpu = provider == _CPU
    has_kernels = on_cpu or (provider == _CUDA and build_info()["cuda"] is not None)
    if not has_kernels and all(n.domain == "" and n.op_type != "DeformConv" for n in model.graph.all_nodes()):
        return False
    with _overridable(model, shared):
        report = optimize_ir(model, fuse_blocked=not keeps_reorders, fuse_convs=on_cpu)
        if not report.fused and not has_our_nodes(model):
            return False
        if not has_kernels:
            # Asking the runtime for its kernels crashes where the library of any provider cannot load.
            version = tuple(map(int, onnxruntime.__version__.split(".")[:2]))
            lower_ir(model, deform_conv=provider == _CUDA and version >= _FIRST_WITH_DEFORM_CONV)
            return True
    if not on_cpu:
        split_convolutions(model)
    if will_be_saved:
        opset.embed(model)  # Raises the opset now, before the runtime adds nodes of its own.
    else:
        opset.complete(model)
    return True


@contextlib.contextmanager
def _overridable(model: ir.Model, names: list[str]) -> Iterator[None]:
    """Lists these initializers as inputs for a while, so that no rewrite relies on their values."""
    set_ir_version(model, 4)
    count = len(model.graph.inputs)
    values = (model.graph.initializers[name] for name in names)
    model.graph.inputs.extend([value for value in values if not value.is_graph_input()])
    yield
    model.graph.inputs[:] = model.graph.inputs[:count]


def _make_portable(saved: Path, options: onnxruntime.SessionOptions) -> None:
    """The runtime saves our nodes without their bodies. This puts them back, where the format has room."""
    if (config_entry(options, "session.save_model_format") or saved.suffix[1:]).upper() == "ORT":
        warnings.warn(f"{saved} holds ai.onnxshift nodes, so it loads only with the library", stacklevel=2)
        return
    model = load_model(saved)
    opset.embed(model)
    save_model(model, saved)
