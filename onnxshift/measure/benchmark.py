"""Stock ONNX Runtime beside onnxshift, on one file."""

import functools
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxshift.errors import OnnxShiftError
from onnxshift.graph.load import load_model
from onnxshift.measure.compare import first_that_runs, run
from onnxshift.measure.error import relative_error
from onnxshift.measure.inputs import Sizes, describe
from onnxshift.measure.memory import peak_memory
from onnxshift.measure.runtime import CPU, RuntimeFailure, open_session, quiet_options
from onnxshift.measure.timing import take_turns
from onnxshift.opset import has_our_nodes
from onnxshift.session import InferenceSession
from onnxshift.session.runtime import StockSession

_SIDES = (224, 256, 64, 32)


@dataclass(frozen=True)
class Engine:
    seconds: float
    load_seconds: float
    peak_bytes: int | None


@dataclass(frozen=True)
class Benchmark:
    """Where stock cannot run the model, its figures are None and a note says why."""

    inputs: str
    provider: str
    threads: int
    stock: Engine | None
    ours: Engine
    speedup: float | None
    error: float | None
    notes: list[str]


def benchmark(
    path: Path, sizes: Sizes, provider: str = CPU, threads: int = 0, seconds: float = 2, memory: bool = True
) -> Benchmark:
    model = load_model(path)
    sizes = sizes.checked(model)
    sessions, load_seconds, notes = {}, {}, []

    def start(name: str, create: Any) -> Any:
        began = time.perf_counter()
        sessions[name] = open_session(str(path), quiet_options(threads), provider, create)
        load_seconds[name] = time.perf_counter() - began
        return sessions[name]

    try:
        _, feeds, outputs = first_that_runs(start("ours", InferenceSession), model, sizes, _SIDES)
    except RuntimeFailure as failure:
        raise OnnxShiftError(f"cannot run {path}: {failure}") from failure
    try:
        error = relative_error(outputs, run(start("stock", StockSession), feeds))
    except RuntimeFailure as failure:
        sessions.pop("stock", None)
        error = None
        notes.append(f"Stock ONNX Runtime cannot run this model: {failure}")
    if "stock" in sessions and has_our_nodes(model):
        notes.append(
            "This file is optimized, so stock ran its function bodies. The original is the fair baseline."
        )
    if provider != CPU:
        notes.append("Times include the copies to and from the device. Memory is the host's.")

    times = take_turns(
        {name: functools.partial(each.run, None, feeds) for name, each in sessions.items()}, seconds
    )
    sessions.clear()
    peak = functools.partial(peak_memory, str(path), feeds, provider=provider, threads=threads)
    engines = {
        name: Engine(best, load_seconds[name], peak(stock=name == "stock") if memory else None)
        for name, best in times.items()
    }
    speedup = times["stock"] / times["ours"] if "stock" in times else None
    return Benchmark(
        describe(feeds), provider, threads, engines.get("stock"), engines["ours"], speedup, error, notes
    )
