"""Checks that a rewritten model gives its original's results on random input."""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxshift.errors import OnnxShiftError
from onnxshift.graph.read import reads, subgraphs
from onnxshift.measure.error import relative_error
from onnxshift.measure.inputs import Feeds, Sizes, describe, random_inputs
from onnxshift.measure.runtime import RuntimeFailure, runtime_errors

_TOLERANCE = 1e-4
_HALF_TOLERANCE = 1e-2
# For an output that was rounded to 8 bits never, once, or more often. Rounded once, a few elements flip by
# a step. After that, each flip changes how every later layer rounds.
_INTEGER_TOLERANCES = (0, 0.005, 0.05)
_ROUNDING_OPS = ("DynamicQuantize", "QLinear", "Quantize")
# An element may differ by this many times what an input that is off by a tenth of the tolerance does to it.
_NOISE_FACTOR = 10
_NUDGES = 4
_FLOOR_SHARE = 0.05  # The quantile of an output's sizes below which rounding is not held to an element's own.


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


def compare(
    original: Any, changed: Any, model: ir.Model, cases: list[tuple[Feeds, Any]], is_lowered: bool = False
) -> Comparison:
    """Raises if `changed` fails, or if any element differs by more than rounding explains."""
    tolerance = _HALF_TOLERANCE if _uses_half(model) else _TOLERANCE
    model.graph.sort()
    errors, doubts, allowances = {}, {}, _rounding_allowances(model)
    resampled = _after_rounded_samples(model) if is_lowered else set()
    for feeds, expected in cases:
        found = run(changed, feeds)
        share = _FLOOR_SHARE if any(map(_is_float, feeds.values())) else 0.9  # Integers cannot be nudged.
        nudged = functools.cache(
            functools.partial(_nudged_outputs, original, feeds, tolerance / _NOISE_FACTOR)
        )
        for index, output in enumerate(original.get_outputs()):
            name, got, wanted = output.name, found[index], expected[index]
            others = (nudged(turn)[index] for turn in range(2 * _NUDGES))
            difference, error = (
                _difference(got, wanted, others, tolerance, share),
                relative_error(got, wanted),
            )
            if difference and _has_few_flips(got, wanted, tolerance * _NOISE_FACTOR):
                doubts[name] = f"{name!r} holds whole numbers, and a few differ, as rounding can make them"
                continue
            if difference and error < allowances.get(name, 0):
                doubts[name] = f"{name!r} differs a little, as rounding to 8 bits in another way can make it"
                continue
            if difference and name in resampled and error < math.inf:
                doubts[name] = f"{name!r} differs, as standard ops do not round a deformable layer's samples"
                continue
            if difference:
                # After a top-k or a quantizer, rounding moves some elements far, and each time other ones.
                noise = max(relative_error(nudged(turn)[index], wanted) for turn in range(2 * _NUDGES))
                if noise <= tolerance * _NOISE_FACTOR or error > _NOISE_FACTOR * noise:
                    raise OnnxShiftError(
                        f"the output {name!r} differs from the original's on random {describe(feeds)}: "
                        f"{difference} (--no-check skips this)"
                    )
            if difference or error > tolerance:
                doubts[name] = f"{name!r} differs, but a tiny change of the input moves the original's too"
            elif _is_float(wanted) and wanted.size and not np.isfinite(wanted).any():
                doubts[name] = f"{name!r} has no finite value on this input, in the original too"
        errors[describe(feeds)] = relative_error(found, expected)
    return Comparison(errors, list(doubts.values()))


def _difference(got: Any, wanted: Any, nudged: Iterable[Any], tolerance: float, share: float) -> str | None:
    """Says how two outputs differ. Each element is held to its own size and its own sensitivity."""
    if isinstance(wanted, list) and len(got) == len(wanted):
        runs = [each for each in nudged if len(each) == len(wanted)]
        parts = zip(got, wanted, *runs, strict=True)
        return next(filter(None, (_difference(a, b, rest, tolerance, share) for a, b, *rest in parts)), None)
    error = relative_error(got, wanted)
    if not _is_float(wanted) or error in (0, math.inf):
        return f"relative error {error:.1e}" if error > tolerance * isinstance(wanted, dict) else None
    finite = np.isfinite(wanted)
    ours, theirs = (array[finite].astype(np.float64) for array in (got, wanted))
    sizes = np.abs(theirs)
    # A sum that cancels keeps the rounding of its terms, for which the output's small values stand in.
    allowed = tolerance * (sizes + (np.quantile(sizes[sizes > 0], share) if sizes.any() else 0))
    allowed += np.finfo(wanted.dtype).tiny
    wrong = np.abs(ours - theirs) > allowed
    for other in nudged if wrong.any() else ():
        if np.shape(other) == wanted.shape:
            wrong &= ~(np.abs(ours - theirs) <= allowed + _NOISE_FACTOR * np.abs(other[finite] - theirs))
        if not wrong.any():
            break
    if not wrong.any():
        return None
    worst = np.argmax(np.abs(ours - theirs) / allowed * wrong)
    place = np.argwhere(finite)[worst].tolist()
    example = f"{ours[worst]:.6g} for {theirs[worst]:.6g} at {place}"
    return f"{wrong.sum()} of {wanted.size} elements, such as {example}"


def _has_few_flips(got: Any, wanted: Any, share: float) -> bool:
    """Labels and 8-bit pixels are whole, so rounding flips the few that lie at a threshold."""
    if not isinstance(wanted, np.ndarray) or relative_error(got, wanted) == math.inf:
        return False
    is_whole = not _is_float(wanted) or np.array_equal(wanted, wanted.round())
    return is_whole and bool(np.count_nonzero(got != wanted) <= share * wanted.size)


def _is_float(output: Any) -> bool:
    return isinstance(output, np.ndarray) and output.dtype.kind == "f"


def _rounding_allowances(model: ir.Model) -> dict[str | None, float]:
    """What rounding to 8 bits explains in each output. Only roundings on its way from an input count."""
    graph, most = model.graph, len(_INTEGER_TOLERANCES) - 1
    counts = {value: 0 for value in graph.inputs if not value.is_initializer()}
    for node in graph:
        before = [counts[value] for value in reads(node) if value in counts]
        if before and node.op_type != "Shape":
            inner = (each for scope in subgraphs(node) for each in scope.all_nodes())
            own = sum(each.op_type.startswith(_ROUNDING_OPS) for each in (node, *inner))
            counts.update(dict.fromkeys(node.outputs, min(max(before) + own, most)))
    return {value.name: _INTEGER_TOLERANCES[counts.get(value, 0)] for value in graph.outputs}


def _after_rounded_samples(model: ir.Model) -> set[str | None]:
    """Random input may fill few steps of the samples' range, or leave it, so no limit holds for these."""
    found: set[ir.Value] = set()
    for node in model.graph:
        if node.op_type == "QuantizedDeformConv" or not found.isdisjoint(reads(node)):
            found.update(node.outputs)
    return {value.name for value in found}


def _uses_half(model: ir.Model) -> bool:
    values = (value for node in model.graph.all_nodes() for value in (*node.inputs, *node.outputs) if value)
    return any(value.dtype in (ir.DataType.FLOAT16, ir.DataType.BFLOAT16) for value in values)


def _nudged_outputs(original: Any, feeds: Feeds, step: float, turn: int) -> list[Any]:
    """The outputs when the input is off in its last bits. Each odd turn goes the other way."""
    rng, step = np.random.default_rng(turn // 2), step * (-1) ** turn
    nudged = {
        name: np.asarray(x * (1 + step * rng.standard_normal(x.shape)), x.dtype) if _is_float(x) else x
        for name, x in feeds.items()
    }
    return run(original, nudged)
