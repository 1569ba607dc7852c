"""Gets a graph as ONNX Runtime would run it, with its convolutions in the channel-blocked layout."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime

from onnxshift.graph import maps
from onnxshift.graph.build import Builder
from onnxshift.graph.constants import constant
from onnxshift.graph.load import load_model
from onnxshift.graph.read import is_op
from onnxshift.graph.save import to_proto
from onnxshift.library import register
from onnxshift.session.handover import scratch_file
from onnxshift.session.runtime import CPU, StockSession

BLOCKED_DOMAIN = "com.microsoft.nchwc"
_Route = Callable[[str | bytes, onnxruntime.SessionOptions], ir.Model]
_HELD_BYTES = 4096
_chosen: list[tuple[_Route, int | None]] = []  # Found once a process.


class Failure(Exception):
    """Says why a model was not tuned."""


def block_size(options: onnxruntime.SessionOptions) -> int | None:
    """Returns the runtime's block on this machine, or None where it has no layout that we know."""
    if not _chosen:
        with _as_helper(options):
            _chosen.append(_choose_route(options))
    return _chosen[0][1]


def optimize(source: str | bytes, options: onnxruntime.SessionOptions) -> ir.Model:
    """Returns the runtime's own optimization of a model, once `block_size` has found one."""
    with _as_helper(options):
        return _chosen[0][0](source, register(options))


@contextlib.contextmanager
def _as_helper(options: onnxruntime.SessionOptions) -> Iterator[None]:
    options.log_severity_level, options.enable_profiling = 4, False
    try:
        yield
    except OSError as error:
        raise Failure(f"this ONNX Runtime needs a temporary file for it: {error.strerror}") from error
    except Exception as error:  # The real session has the caller's own ops, and reports what is really wrong.
        raise Failure(
            f"the runtime could not optimize it beforehand: {' '.join(str(error).split())}"
        ) from error


def _choose_route(options: onnxruntime.SessionOptions) -> tuple[_Route, int | None]:
    """1.20 has no ModelCompiler, and that of some later versions leaves the layout alone."""
    filters = np.arange(64 * 9, dtype=np.float32).reshape(1, 64, 3, 3)
    x = ir.val("x", ir.DataType.FLOAT, ir.Shape([1, 64, 8, 8]))
    graph = ir.Graph([x], [], nodes=[], opset_imports={"": 13}, name="probe")
    graph.outputs.append(Builder(graph).op("Conv", x, filters))
    graph.outputs[0].dtype = ir.DataType.FLOAT
    probe = to_proto(ir.Model(graph, ir_version=8)).SerializeToString()

    def block_through(route: _Route) -> int | None:
        for node in route(probe, options).graph:
            # One filter is padded to a whole block, stored as [C/block][h][w][block of C][block of M].
            padded = constant(node.inputs[1]) if is_op(node, "Conv", domain=BLOCKED_DOMAIN) else None
            if padded is not None and (block := len(padded)):
                first = padded.reshape(-1, 9, block, block)[..., 0].swapaxes(1, 2)
                return block if np.array_equal(first.ravel(), filters.ravel()) else None
        return None

    with contextlib.suppress(Exception):
        if block := block_through(_in_memory):
            return _in_memory, block
    return _through_file, block_through(_through_file)


def _in_memory(source: str | bytes, options: onnxruntime.SessionOptions) -> ir.Model:
    """The weights come out one by one. Inside the serialized model they would be copied four times."""
    held: list[np.ndarray] = []

    def hold(_name: str, value: onnxruntime.OrtValue, _origin: Any) -> Any:
        if value.element_type() != onnx.TensorProto.FLOAT or value.tensor_size_in_bytes() < _HELD_BYTES:
            return None
        held.append(value.numpy().copy())
        return onnxruntime.OrtExternalInitializerInfo(str(len(held) - 1), 0, held[-1].nbytes)

    if sys.platform == "win32" and isinstance(source, str) and not source.isascii():
        source = Path(source).read_bytes()  # There, ModelCompiler does not find such a path.
    level = options.graph_optimization_level
    content = onnxruntime.ModelCompiler(
        options, source, graph_optimization_level=level, get_initializer_location_func=hold
    ).compile_to_bytes()
    model = maps.deserialize(onnx.ModelProto.FromString(content))
    values = [value for graph in model.graphs() for value in graph.initializers.values()]
    if any(value.dtype == ir.DataType.STRING for value in values):  # ModelCompiler drops their text.
        held.clear()
        return _through_file(source, options)
    for value in values:
        if isinstance(value.const_value, ir.ExternalTensor):
            value.const_value = ir.Tensor(held[int(str(value.const_value.location))], name=value.name)
    held.clear()
    return model


def _through_file(source: str | bytes, options: onnxruntime.SessionOptions) -> ir.Model:
    with scratch_file() as path:
        options.optimized_model_filepath = path
        StockSession(source, options, [CPU], enable_fallback=0)
        with Path(path).open("rb") as file:
            file.seek(0)  # On macOS, every opening of a descriptor's path shares its position.
            return load_model(file.read())
