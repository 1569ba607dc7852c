"""Says in a sentence what a benchmark means."""

from onnxshift.measure.benchmark import Benchmark
from onnxshift.measure.runtime import CPU
from onnxshift.session.runtime import HAS_DEFORM_CONV
from onnxshift.spec import SPECS

# A form that needs more from its user must be this much faster, which is also more than timing noise.
_WORTHWHILE = 1.07
_ROUNDING = 1e-2  # float16 alone gives errors below this.


def best_form(result: Benchmark) -> str:
    """The simplest form that is about as fast as the fastest. `engines` lists the simplest first."""
    times = {name: engine.seconds for name, engine in result.engines.items()}
    return next(name for name, seconds in times.items() if seconds <= _WORTHWHILE * min(times.values()))


def advice(result: Benchmark) -> str:
    best, engines = best_form(result), result.engines

    def gain(name: str) -> str:
        return f" ({result.stock.seconds / engines[name].seconds:.2f}x)" if result.stock else ""

    saved = f"the file from `onnxshift optimize{' --target cpu' * (result.provider == CPU)}` with the library"
    if best == "stock":
        return "Deploy the file as it is: no other form is clearly faster."
    if best == "lowered":
        option = "" if HAS_DEFORM_CONV else " --no-deform-conv"
        line = f"Deploy the file from `onnxshift lower{option}`{gain(best)}, which needs no library."
    elif best == "saved":
        line = f"Deploy {saved}{gain(best)}, from Python or any other language."
    else:
        others = f"; from other languages, {saved}{gain('saved')}" if result.saved else ""
        line = f"Deploy onnxshift.InferenceSession in Python{gain(best)}{others}."
    if (engines[best].error or 0) > _ROUNDING:
        line += (
            " Its output differs by more than rounding, so first run `onnxshift optimize`, which checks why."
        )
    return line


def explanation(result: Benchmark) -> str | None:
    """What limits the session's gain."""
    if not (ops := result.ours.ops):
        return None
    others = {op: share for op, share in ops.items() if op not in SPECS}
    if len(others) == len(ops):
        if declined := result.report.declined:
            return (
                f"The session runs none of our kernels. It declined {declined[0].name}: {declined[0].reason}."
            )
        return "The session runs none of our kernels: the model has no layer that they speed up."
    line = f"Our kernels take {1 - sum(others.values()):.0%} of the session's time."
    if (largest := next(iter(others), None)) and others[largest] >= 0.01:
        line += (
            f" The rest is ONNX Runtime's own ops, of which {largest} takes the most ({others[largest]:.0%})."
        )
    return line
