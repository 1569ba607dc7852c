"""The ways to run a model: stock's, and each of ours."""

import functools
import warnings
from collections import Counter
from collections.abc import Callable

import onnxruntime

import onnxshift
from tests.graphs.case import Case, opset_of
from tests.rewriting import every_conv3x3_pays

_VERSION = tuple(map(int, onnxruntime.__version__.split(".")[:2]))
HAS_DEFORM_CONV = _VERSION >= (1, 25)
NEWEST_OPSET = 23 if _VERSION >= (1, 23) else 21
# These may run the runtime's own DeformConv.
BUILT_IN_DEFORM_CONV = (
    "stock",
    "optimize, without the library",
    "optimize for the CPU, without the library",
    "lower",
)

Route = Callable[[], onnxruntime.InferenceSession]


def stock(model: bytes, optimizes: bool = True) -> onnxruntime.InferenceSession:
    options = _options()
    if not optimizes:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return _start(onnxruntime.InferenceSession, model, options)


def our_routes(case: Case, turn: int, tally: Counter) -> dict[str, Route]:
    """Each runs with the default optimizations. `optimize` and `lower` take their options in turn."""
    model = case.model.SerializeToString()

    for_cpu = turn % 3 == 2
    optimize = "optimize for the CPU" if for_cpu else "optimize"

    @functools.cache
    def optimized() -> bytes:
        if not for_cpu:
            return onnxshift.optimize(model).SerializeToString()
        with every_conv3x3_pays():
            result = onnxshift.optimize(model, target="cpu")
        tally.update(f"saved {node.op_type}" for node in result.graph.node if node.domain == "ai.onnxshift")
        # Every other time, the file is made from such a file.
        return (onnxshift.optimize(result, target="cpu") if turn % 6 == 5 else result).SerializeToString()

    def session() -> onnxruntime.InferenceSession:
        with warnings.catch_warnings():
            # A session that falls back to the original model gives right results, and would hide the fault.
            warnings.filterwarnings("error", "The model runs as it is")
            started = _start(onnxshift.InferenceSession, model, _options())
        tally.update(f"fused {fusion.op_type}" for fusion in started.report.fused)
        tally.update({"declined": len(started.report.declined), "tuned": int(started.report.tuned)})
        return started

    deform_conv = HAS_DEFORM_CONV and turn % 2 == 1

    def lowered() -> onnxruntime.InferenceSession:
        try:
            result = onnxshift.lower(model, deform_conv, slice_pads=turn % 4 > 1)
        except onnxshift.OnnxShiftError as refusal:
            if "its axes are not known" not in str(refusal):
                raise
            tally["Pads whose axes only a run tells, which cannot be sliced"] += 1
            result = onnxshift.lower(model, deform_conv)
        return stock(result.SerializeToString())

    routes = {
        "session": session,
        f"{optimize}, with the library": lambda: _start(
            onnxruntime.InferenceSession, optimized(), onnxshift.register(_options())
        ),
        f"{optimize}, without the library": lambda: stock(optimized()),
        "lower" if deform_conv else "lower, without DeformConv": lowered,
    }
    # Where the original needs the runtime's DeformConv, the function body may too.
    needs_built_in = opset_of(case.model) >= 19 and any(node.op_type == "DeformConv" for node in case.nodes())
    if needs_built_in and not HAS_DEFORM_CONV:
        del routes[f"{optimize}, without the library"]
    return routes


def _options() -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    return options


def _start(kind: type, model: bytes, options: onnxruntime.SessionOptions) -> onnxruntime.InferenceSession:
    return kind(model, options, ["CPUExecutionProvider"], enable_fallback=0)
