"""A quantized file beside its float original: the error of each output, the size and the time."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxshift.errors import OnnxShiftError
from onnxshift.graph.load import load_model
from onnxshift.measure.error import relative_error
from onnxshift.measure.runtime import open_session, quiet_options, runtime_errors
from onnxshift.measure.timing import take_turns
from onnxshift.quantization._standard import Progress
from onnxshift.samples import Sample
from onnxshift.session import InferenceSession

_TIMED_SECONDS = 0.5


@dataclass(frozen=True)
class OutputError:
    """`error` is the root mean square of each sample's relative error, and infinite where a shape differs.

    `same_top_class` is for an output of scores, `[batch, classes]`.
    """

    name: str
    error: float
    same_top_class: float | None


@dataclass(frozen=True)
class Comparison:
    outputs: list[OutputError]
    bytes: int
    float_bytes: int
    seconds: float
    float_seconds: float
    speedup: float


def compare(original: Path, quantized: Path, samples: Sequence[Sample], progress: Progress) -> Comparison:
    """Both run in our session, since stock may not open the original."""
    paths = {"float": original, "int8": quantized}
    sessions = {
        name: open_session(str(path), quiet_options(), create=InferenceSession)
        for name, path in paths.items()
    }
    names = [output.name for output in sessions["float"].get_outputs()]
    errors: list[list[float]] = [[] for _ in names]
    agreements: list[list[bool]] = [[] for _ in names]
    for done, sample in enumerate(samples, 1):
        with runtime_errors(f"it fails on {sample.name}"):
            expected, found = (session.run(None, sample.feeds()) for session in sessions.values())
        for index, (got, wanted) in enumerate(zip(found, expected, strict=True)):
            if _is_finite(wanted) and not _is_finite(got):
                raise OnnxShiftError(f"on {sample.name}, its output {names[index]!r} is not finite")
            errors[index].append(relative_error(got, wanted))
            if _holds_scores(wanted) and got.shape == wanted.shape:
                agreements[index] += list(got.argmax(1) == wanted.argmax(1))
        progress(done, len(samples))
    outputs = [
        OutputError(name, math.sqrt(np.mean(np.square(each))), float(np.mean(same)) if same else None)
        for name, each, same in zip(names, errors, agreements, strict=True)
    ]
    feeds = samples[0].feeds()
    runs = {name: functools.partial(session.run, None, feeds) for name, session in sessions.items()}
    times = take_turns(runs, _TIMED_SECONDS, rounds=3)
    speedup = times["float"] / times["int8"]
    return Comparison(outputs, _bytes(quantized), _bytes(original), times["int8"], times["float"], speedup)


def _is_finite(output: Any) -> bool:
    return not isinstance(output, np.ndarray) or output.dtype.kind != "f" or bool(np.isfinite(output).all())


def _holds_scores(output: Any) -> bool:
    return (
        isinstance(output, np.ndarray)
        and output.dtype.kind == "f"
        and output.ndim == 2
        and output.shape[1] > 1
    )


def _bytes(path: Path) -> int:
    """With the weights that other files hold."""
    tensors = (value.const_value for value in load_model(path).graph.initializers.values())
    return path.stat().st_size + sum(each.nbytes for each in tensors if isinstance(each, ir.ExternalTensor))
