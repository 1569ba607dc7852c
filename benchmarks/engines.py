"""Runs one standard model on onnxshift and on its peers: results are compared, and then timed in turns."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx
import openvino

import onnxshift
from onnxshift.measure.error import relative_error
from onnxshift.measure.runtime import RuntimeFailure, open_session, quiet_options, runtime_errors

Engine = Callable[[], Any]
Feeds = Mapping[str, np.ndarray]
OURS, STOCK, OPENVINO = "onnxshift", "ONNX Runtime", "OpenVINO"


def read_in_openvino(model: onnx.ModelProto) -> openvino.Model:
    return openvino.Core().read_model(model.SerializeToString())


def in_openvino(
    model: openvino.Model, inputs: list[np.ndarray], threads: int, float32: bool = True
) -> Engine:
    """Left to itself, OpenVINO takes bfloat16 on a processor that has it."""
    settings: dict[str, Any] = {"INFERENCE_NUM_THREADS": threads, "ENABLE_CPU_PINNING": False}
    if float32:
        settings["INFERENCE_PRECISION_HINT"] = "f32"
    request = openvino.compile_model(model, "CPU", settings).create_infer_request()
    return lambda: request.infer(inputs, share_inputs=True, share_outputs=True)[0]


def in_session(model: onnx.ModelProto, feeds: Feeds, threads: int, ours: bool = False) -> Engine:
    opener = functools.partial(open_session, create=onnxshift.InferenceSession) if ours else open_session
    session = opener(model.SerializeToString(), quiet_options(threads))
    return lambda: session.run(None, feeds)[0]


def engines(model: onnx.ModelProto, feeds: Feeds, threads: int, tolerance: float) -> dict[str, Engine]:
    """A peer that cannot run the model is left out. One that disagrees with onnxshift ends the benchmark."""
    found = {OURS: in_session(model, feeds, threads, ours=True)}
    ours = found[OURS]()
    openers = {
        STOCK: lambda: in_session(model, feeds, threads),
        OPENVINO: lambda: in_openvino(read_in_openvino(model), list(feeds.values()), threads),
    }
    for name, opener in openers.items():
        with contextlib.suppress(RuntimeFailure), runtime_errors():
            engine = opener()
            if (error := relative_error(ours, engine())) > tolerance:
                raise SystemExit(f"{model.graph.name}: {name} differs from onnxshift by {error:.1e}")
            found[name] = engine
    return found
