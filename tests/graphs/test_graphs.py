"""A quick run of the fuzzer, and planted faults that its judge and shrinker must handle."""

import os
import signal
from collections import Counter
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

from tests.graphs import routes
from tests.graphs.__main__ import main
from tests.graphs.bounds import exact
from tests.graphs.campaign import Campaign
from tests.graphs.case import Case
from tests.graphs.generate import generate
from tests.graphs.judge import Finding, judge
from tests.graphs.routes import stock
from tests.graphs.rules import RULES

QUICK_SEEDS = range(200)


def test_random_graphs_equal_stock():
    tally, findings = Counter(), []
    for seed, verdict in Campaign().run(QUICK_SEEDS, jobs=1):
        tally.update(verdict.tally)
        findings += [f"python -m tests.graphs --seed {seed} --count 1: {found}" for found in verdict.findings]
    assert not findings, "\n".join(findings)
    # A clean run means something only if it reached the rewrites, and held them to a bound.
    for name in ("BlurPool", "MaxBlurPool", "ConvBlurPool", "BlurUpsample", "DeformConv"):
        assert tally[f"fused {name}"] >= 5
    assert tally["saved Conv3x3"] >= 5
    assert tally["fused QuantizedBlurPool"] >= 3
    assert tally["declined"] >= 10 and tally["tuned"] >= 10
    assert tally["elements unbounded"] < 0.05 * tally["elements"]
    assert tally["refused by stock"] + tally["wrong in the runtime's own optimizer"] < 0.1 * len(QUICK_SEEDS)


def test_a_seed_gives_one_case():
    first, second = generate(7), generate(7)
    assert first.model == second.model != generate(8).model
    np.testing.assert_equal(first.feeds, second.feeds)


def test_the_command_prints_its_counts(tmp_path, capsys):
    assert main(["--seed", "1", "--count", "3", "--jobs", "2", "--keep", str(tmp_path)]) == 0
    printed = capsys.readouterr().out
    assert "3 of 3 graphs, 0 failed" in printed and "judged by" in printed


def blur_case() -> Case:
    """The image has a huge pixel at its start and zeros at its end."""
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 17]>
        blur (float[1, 1, 9] x) => (float[1, 1, 7] y) <float[1, 1, 3] f = {0.25, 0.5, 0.25}> {
            y = Conv(x, f)
        }""")
    return Case(model, [{"x": np.float32([[[1e30, 1, 2, 3, 4, 5, 0, 0, 0]]])}])


def changing(change):
    """A stand-in for a session, which applies `change` to stock's output."""

    def start(model, optimizes=True):
        session = stock(model, optimizes)
        return SimpleNamespace(
            run=lambda *given: [change(y) if optimizes else y for y in session.run(*given)]
        )

    return start


def only_route(start):
    return lambda case, turn, tally: {"planted": lambda: start(case.model.SerializeToString())}


def plus(index, amount):
    return lambda y: y + np.where(np.arange(7) == index, amount, 0).astype(np.float32)


@pytest.mark.parametrize(
    ("change", "kind"),
    [
        pytest.param(lambda y: y * np.float32(1 + 2**-22), None, id="rounding"),
        pytest.param(plus(1, 1e-5), "value", id="beside a huge value"),
        pytest.param(plus(6, 1e-20), "value", id="an exact zero"),
        pytest.param(plus(3, np.nan), "value", id="NaN"),
        pytest.param(lambda y: y[..., 1:], "shape", id="shape"),
        pytest.param(lambda y: y.astype(np.float64), "shape", id="type"),
        pytest.param(lambda y: y.reshape(5), "ValueError", id="exception"),
    ],
)
def test_the_judge_allows_rounding_and_no_more(change, kind):
    verdict = judge(blur_case(), 0, only_route(changing(change)))
    assert verdict.findings == ([Finding("planted", kind)] if kind else [])


def test_the_runtimes_own_mistake_is_counted_and_ours_beside_it_is_found(monkeypatch):
    monkeypatch.setattr(routes, "stock", changing(plus(2, 1)))
    alike = judge(blur_case(), 0, only_route(changing(plus(2, 1))))
    assert not alike.findings and alike.excused == [Finding("planted", "value")]
    for other in (plus(2, 2), plus(3, 1)):
        assert judge(blur_case(), 0, only_route(changing(other))).findings


def test_a_rule_that_differs_from_stock_is_found(monkeypatch):
    monkeypatch.setitem(RULES, "Conv", lambda x, w: x.moved(lambda part: part[..., 1:-1]))
    assert judge(blur_case(), 0).findings == [Finding("stock", "value")]


def winograd(x, w, points):
    """One tile of a 3x3 convolution in float32, interpolated at `points` and infinity."""
    size = len(points) + 1

    def powers(count):
        return np.vstack([np.vander(points, count, increasing=True), np.eye(count)[-1]])

    spread, gather, mix = (
        m.astype(np.float32) for m in (powers(3), powers(size - 2).T, np.linalg.inv(powers(size)).T)
    )
    return gather @ ((spread @ w @ spread.T) * (mix @ x[:, :, :size, :size] @ mix.T)).sum(1) @ gather.T


@pytest.mark.parametrize("outlier", [0, 1e6])
@pytest.mark.parametrize(("points", "is_local"), [([0, 1, -1], True), ([0, 1, -1, 2, -2], False)])
def test_the_bound_tells_a_winograd_form_that_leaks_from_one_that_does_not(points, is_local, outlier):
    random, size = np.random.default_rng(0), len(points) + 1
    x, w = (random.standard_normal(shape, np.float32) for shape in ((1, 16, size, size), (16, 16, 3, 3)))
    right = RULES["Conv"](exact(x), exact(w))
    assert right.admits(winograd(x, w, points)).all()
    if outlier:
        x[0, 0, size - 2, size - 2] = outlier
    else:
        x[..., :3, :3] = 0
    assert RULES["Conv"](exact(x), exact(w)).admits(winograd(x, w, points)).all() == is_local


def reflects_as_edge(model: bytes):
    case = Case(onnx.load_from_string(model), [])
    for attribute in (attribute for node in case.nodes() for attribute in node.attribute):
        if attribute.s == b"reflect":
            attribute.s = b"edge"
    return stock(case.model.SerializeToString(), optimizes=False)


def test_a_planted_fault_is_shrunk_to_a_file_that_shows_it(tmp_path):
    planted, wrong_value = only_route(reflects_as_edge), [Finding("planted", "value")]
    large = (seed for seed in QUICK_SEEDS if len(generate(seed).nodes()) > 15)
    seed = next(seed for seed in large if judge(generate(seed), seed, planted).findings == wrong_value)
    campaign = Campaign(tmp_path, planted)
    campaign.try_seed(seed)
    small = Case.load(campaign.path(seed))
    assert judge(small, seed, planted).findings == wrong_value
    assert len(small.nodes()) <= 5 and "Pad" in [node.op_type for node in small.nodes()]


def dies_on_turn_two(case, turn, tally):
    if turn == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    return {}


def test_a_crash_is_reported_with_its_seed_and_the_run_goes_on(tmp_path):
    verdicts = dict(Campaign(tmp_path, dies_on_turn_two).run([1, 2, 3], jobs=1))
    found = {seed: list(map(str, verdict.findings)) for seed, verdict in verdicts.items()}
    assert found == {1: [], 2: ["process: crash: SIGKILL"], 3: []}
    assert Case.load(tmp_path / "2.onnx").model == generate(2).model
