"""Decides whether each of our routes gives a case's right results."""

import dataclasses
import functools
import re
from collections import Counter
from collections.abc import Callable

import numpy as np

from onnxshift.rewrite import optimize_with_report
from tests.graphs import attention, dialects, routes
from tests.graphs.bounds import Bounded
from tests.graphs.case import Case, meaning, opset_of
from tests.graphs.evaluate import evaluate

# Every output of every run, or what was raised.
Outcome = list[np.ndarray] | Exception

_PERMUTED_PADS = re.compile(r"Gather node. Name:'\w*Gather(_token_\d+)?' .* out of data bounds")


@dataclasses.dataclass(frozen=True)
class Finding:
    """`kind` is `shape`, `value`, `crash` or an exception's type. On the route `stock`, a rule is wrong."""

    route: str
    kind: str
    detail: str = dataclasses.field(default="", compare=False)

    def __str__(self) -> str:
        return f"{self.route}: {self.kind}: {self.detail}"


@dataclasses.dataclass
class Verdict:
    """`excused` holds the faults that the runtime's optimizer makes on the original graph too."""

    findings: list[Finding] = dataclasses.field(default_factory=list)
    excused: list[Finding] = dataclasses.field(default_factory=list)
    tally: Counter = dataclasses.field(default_factory=Counter)


def judge(
    case: Case, turn: int, our_routes: Callable = routes.our_routes, only: str | None = None
) -> Verdict:
    """Stock with its optimizations off must meet the same bounds, so a route that passes equals it."""
    verdict, model = Verdict(), case.model.SerializeToString()
    names = [info.name for info in case.model.graph.output]

    @functools.cache
    def expected(leaks: bool) -> list[Bounded]:
        runs = [evaluate(case.model, feed, leaks) for feed in case.feeds]
        return [values[name] for values in runs for name in names]

    def compare(route: str, outcome: Outcome, departures: Outcome | None = None) -> Finding | None:
        labels = names * len(case.feeds)
        fault = _compare(labels, expected(False), outcome, departures)
        if fault and route in routes.BUILT_IN_DEFORM_CONV:
            fault = _compare(labels, expected(True), outcome, departures)
        return fault and Finding(route, *fault)

    has_stock, departures = stock_has_the_ops(case), None
    if has_stock:
        plain = _run(lambda: routes.stock(model, optimizes=False), case)
        if isinstance(plain, Exception):
            return Verdict(tally=Counter(["refused by stock"]))
        if finding := compare("stock", plain):
            if finding.kind != "value" or not _has_gather_form(case):
                return Verdict([finding])
            departures = plain
    verdict.tally["judged by stock" if has_stock and not departures else "judged by the reference"] = 1
    verdict.tally["elements"] = sum(x.value.size for x in expected(False))
    verdict.tally["elements unbounded"] = sum(int(np.isinf(x.finite().error).sum()) for x in expected(False))

    optimized_stock = functools.cache(lambda: _run(lambda: routes.stock(model), case))
    for route, start in our_routes(case, turn, verdict.tally).items():
        if only in (None, route) and (finding := compare(route, outcome := _run(start, case), departures)):
            is_the_runtimes = _is_transposed_pad(case, outcome) or (
                _fails_alike(outcome, optimized_stock(), expected(True))
                if has_stock
                else _samples_at_nan(case, outcome)
            )
            (verdict.excused if is_the_runtimes else verdict.findings).append(finding)
    return verdict


def _run(start: routes.Route, case: Case) -> Outcome:
    try:
        session = start()
        return [output for feed in case.feeds for output in session.run(None, feed)]
    except Exception as error:
        return error


def stock_has_the_ops(case: Case) -> bool:
    return all(
        node.domain in ("", "com.microsoft", "local")
        and node.op_type not in (*dialects.RULES, *attention.CUSTOM_RULES)
        and (
            node.op_type != "DeformConv"
            or (
                routes.HAS_DEFORM_CONV
                and opset_of(case.model) >= 19
                and any(a.name == "offset_group" for a in node.attribute)
            )
        )
        for node in case.nodes()
    )


def _has_gather_form(case: Case) -> bool:
    """It differs from the reference on what is not finite, and in float16 positions."""
    return any(meaning(node) is None for node in case.nodes())


def _is_transposed_pad(case: Case, outcome: Outcome) -> bool:
    """The runtime fails where it moves a Transpose past a Pad with `axes`. Any edit can make it do that."""
    has_axes = any(node.op_type == "Pad" and len(node.input) == 4 for node in case.nodes())
    return has_axes and isinstance(outcome, Exception) and bool(_PERMUTED_PADS.search(str(outcome)))


def _samples_at_nan(case: Case, outcome: Outcome) -> bool:
    """A declined layer's own nodes refuse a NaN offset or sample elsewhere. Only stock could judge that."""
    if not _has_gather_form(case) or all(np.isfinite(x).all() for feed in case.feeds for x in feed.values()):
        return False
    if isinstance(outcome, Exception):
        return "GatherElements op: Out of range" in str(outcome)
    return any(refusal.op_type == "GridSample" for refusal in optimize_with_report(case.model)[1].declined)


def _compare(
    names: list[str], expected: list[Bounded], outcome: Outcome, departures: Outcome | None = None
) -> tuple[str, str] | None:
    """Returns the first fault's kind and detail. A layer that stays standard keeps stock's `departures`."""
    if isinstance(outcome, Exception):
        return type(outcome).__name__, str(outcome)[:400]
    if len(outcome) != len(expected):
        return "shape", f"{len(outcome)} outputs, not {len(expected)}"
    for index, (name, right, result) in enumerate(zip(names, expected, outcome, strict=True)):
        if (result.shape, result.dtype) != (right.shape, right.dtype):
            return "shape", f"{name} is {result.dtype}{result.shape}, not {right.dtype}{right.shape}"
        wrong = ~right.admits(result)
        if departures:
            wrong &= ~_agree(result, departures[index], 2 * right.error)
        if wrong.any():
            at = tuple(np.argwhere(wrong)[0].tolist())
            example = f"{result[at]:.9g}, not {right.value[at]:.9g} within {right.error[at]:.2g}"
            return "value", f"{wrong.sum()} of {wrong.size} elements; {name}{list(at)} is {example}"
    return None


def _agree(a: np.ndarray, b: np.ndarray, allowed: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return (np.abs(a.astype(np.float64) - b) <= allowed) | ~(np.isfinite(a) | np.isfinite(b))


def _fails_alike(ours: Outcome, theirs: Outcome, expected: list[Bounded]) -> bool:
    """Tells whether the runtime's optimizer makes each of our mistakes on the original graph too."""
    if isinstance(ours, Exception) or isinstance(theirs, Exception):
        return type(ours) is type(theirs)
    if len(ours) != len(theirs):
        return False
    for result, other, right in zip(ours, theirs, expected, strict=True):
        fits = result.shape == right.shape
        if result.dtype != right.dtype or (not fits and result.shape != other.shape):
            return False
        if fits and (wrong := ~right.admits(result)).any():
            if other.shape != right.shape or right.admits(other).all():
                return False
            # The bounds are those of the right values, and say little about the rounding of wrong ones.
            allowed = 2 * right.error + np.sqrt(np.finfo(right.dtype).eps) * np.abs(other)
            if not _agree(result, other, allowed)[wrong].all():
                return False
    return True
