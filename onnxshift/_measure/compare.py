"""Checks that a rewritten model gives its original's results on random input."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxshift._errors import OnnxShiftError
from onnxshift._measure.error import relative_error
from onnxshift._measure.inputs import Feeds, Sizes, describe, random_inputs
from onnxshift._measure.runtime import RuntimeFailure, runtime_errors

_TOLERANCE = 1e-4
_HALF_TOLERANCE = 1e-2
# An output may differ by this many times what a like error in its input does to the original.
_NOISE_FACTOR = 10


@dataclass(frozen=True)
class Comparison:
    """`errors` has the worst output's error for each input tried. `doubts` names what it could not judge."""

    errors: dict[str, float]
    doubts: list[str]


def run(session: Any, feeds: Feeds) -> list[Any]:
    with runtime_errors():
        return session.run(None, feeds)


def first_that_runs(
    session: Any, model: ir.Model, sizes: Sizes, sides: tuple[int, ...] = (64, 224, 256, 32)
) -> tuple[int, Feeds, Any]:
    """Tries each side for the dynamic axes. Returns the first that works, its input and its outputs."""
    failures: dict[str, RuntimeFailure] = {}
    for side in sides:
        feeds = random_inputs(model, sizes, 1, side)
        if describe(feeds) not in failures:
            try:
                return side, feeds, run(session, feeds)
            except RuntimeFailure as failure:
                failures[describe(feeds)] = failure
    shapes, cause = next(iter(failures.items()))
    advice = " (--shape or --dim sets other sizes)" if len(failures) > 1 else ""
    raise RuntimeFailure(f"it fails on random {shapes}{advice}: {cause}")


def baselines(session: Any, model: ir.Model, sizes: Sizes) -> list[tuple[Feeds, Any]]:
    """Inputs with the original's outputs: a plain one, and a batch of odd or oblong ones if it takes that."""
    side, feeds, outputs = first_that_runs(session, model, sizes)
    for batch, other_side, skew in ((2, side + 1, 2), (1, side + 1, 2), (2, side - 32, 32), (2, side, 0)):
        other = random_inputs(model, sizes, batch, other_side, skew)
        if describe(other) != describe(feeds):
            try:
                return [(feeds, outputs), (other, run(session, other))]
            except RuntimeFailure:
                continue
    return [(feeds, outputs)]


def compare(original: Any, changed: Any, model: ir.Model, cases: list[tuple[Feeds, Any]]) -> Comparison:
    """Raises if `changed` fails, or if an output differs by more than rounding explains."""
    tolerance = _HALF_TOLERANCE if _uses_half(model) else _TOLERANCE
    errors, doubts = {}, {}
    for feeds, expected in cases:
        names = [output.name for output in original.get_outputs()]
        found = list(map(relative_error, run(changed, feeds), expected))
        noise = _noise(original, feeds, expected, tolerance) if max(found) > tolerance else found
        for name, error, floor, result in zip(names, found, noise, expected, strict=True):
            if error > max(tolerance, _NOISE_FACTOR * floor):
                raise OnnxShiftError(
                    f"the output {name!r} differs from the original's on random {describe(feeds)}: "
                    f"relative error {error:.1e}, where {tolerance:.0e} is allowed (--no-check skips this)"
                )
            if error > tolerance:
                doubts[name] = f"{name!r} differs, but a tiny change of the input moves the original's too"
            elif (
                isinstance(result, np.ndarray) and result.dtype.kind == "f" and not np.isfinite(result).any()
            ):
                doubts[name] = f"{name!r} has no finite value on this input, in the original too"
        errors[describe(feeds)] = max(found)
    return Comparison(errors, list(doubts.values()))


def _uses_half(model: ir.Model) -> bool:
    values = (value for node in model.graph.all_nodes() for value in (*node.inputs, *node.outputs) if value)
    return any(value.dtype in (ir.DataType.FLOAT16, ir.DataType.BFLOAT16) for value in values)


def _noise(original: Any, feeds: Feeds, expected: Any, tolerance: float) -> list[float]:
    """How far each output moves when the input is off in its last bits: far, after a top-k or a quantizer."""
    rng, step = np.random.default_rng(1), tolerance / _NOISE_FACTOR
    nudged = {
        name: np.asarray(x * (1 + step * rng.standard_normal(x.shape)), x.dtype)
        if isinstance(x, np.ndarray) and x.dtype.kind == "f"
        else x
        for name, x in feeds.items()
    }
    return list(map(relative_error, run(original, nudged), expected))
