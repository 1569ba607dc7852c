"""One model in each form that can be deployed, beside stock ONNX Runtime."""

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxshift.errors import OnnxShiftError
from onnxshift.graph.load import load_model
from onnxshift.graph.save import save_model
from onnxshift.graph.temporary import temporary_folder
from onnxshift.measure.compare import first_that_runs, run
from onnxshift.measure.error import relative_error
from onnxshift.measure.forms import Form
from onnxshift.measure.inputs import Sizes, describe
from onnxshift.measure.memory import peak_of
from onnxshift.measure.profile import op_shares
from onnxshift.measure.runtime import CPU, RuntimeFailure, quiet_options, runtime_errors
from onnxshift.measure.timing import take_turns
from onnxshift.opset import has_our_nodes
from onnxshift.report import Report
from onnxshift.rewrite import load_lowered, optimize_with_report
from onnxshift.samples import Data, Feeds, Preprocessing, Sample, read_samples
from onnxshift.session.runtime import HAS_DEFORM_CONV

_SIDES = (224, 256, 64, 32)
_FAILURES = {
    "stock": "Stock ONNX Runtime cannot run this model",
    "saved": "The optimized file does not run",
    "lowered": "The model does not run in standard ops",
}


@dataclass(frozen=True)
class Engine:
    """`error` is against the baseline, on the worst sample. `ops` has each op type's share of the time."""

    seconds: float
    load_seconds: float
    peak_bytes: int | None
    error: float | None
    ops: dict[str, float] | None


@dataclass(frozen=True)
class Benchmark:
    """A form that cannot run is None, and a note says why. `speedup` and `error` are the session's."""

    inputs: str
    samples: list[str]
    provider: str
    threads: int
    stock: Engine | None
    ours: Engine
    saved: Engine | None
    lowered: Engine | None
    speedup: float | None
    error: float | None
    report: Report
    notes: list[str]

    @property
    def engines(self) -> dict[str, Engine]:
        """Those that ran. The first is the baseline."""
        return {name: each for name in ("stock", "lowered", "ours", "saved") if (each := getattr(self, name))}


def benchmark(
    path: Path,
    sizes: Sizes,
    provider: str = CPU,
    threads: int = 0,
    seconds: float = 2,
    memory: bool = True,
    *,
    data: Data | None = None,
    preprocessing: Preprocessing | None = None,
    limit: int | None = None,
    brief: bool = False,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> Benchmark:
    """Times the first sample of `data`, or random input. `brief` compares only stock and the session."""
    model = load_model(path)
    sizes = sizes.checked(model)
    samples = [] if data is None else read_samples(sizes.pinned(model), data, preprocessing, limit=limit)
    trial = _Trial(threads)
    try:
        session = trial.open("ours", Form(path, "session", provider))
        feeds = samples[0].feeds() if samples else first_that_runs(session, model, sizes, _SIDES)[1]
        run(session, feeds)
    except RuntimeFailure as failure:
        raise OnnxShiftError(f"cannot run {path}: {failure}") from failure
    report, is_optimized = session.report, has_our_nodes(model)
    del session, model
    with temporary_folder() as folder:
        makers = {"stock": lambda: Form(path, "stock", provider)}
        if not brief:
            makers["lowered"] = lambda: _lowered(path, folder / "lowered.onnx", provider)
            makers["saved"] = lambda: _saved(path, folder / "saved.onnx", provider)
        steps = 2 * len(makers) + 3
        for done, (name, make) in enumerate(makers.items(), 1):
            progress(done, steps)
            trial.add(name, make, feeds)
        errors = trial.errors(samples or [Sample("random input", lambda: feeds)])
        progress(len(makers) + 1, steps)
        times = trial.time(feeds, seconds)
        profiled = () if brief or provider != CPU else (trial.baseline, "ours")
        engines = {}
        for done, (name, form) in enumerate(trial.forms.items(), len(makers) + 2):
            progress(done, steps)
            peak = peak_of(form, feeds, threads) if memory else None
            ops = op_shares(form.open, feeds, threads) if name in profiled else None
            engines[name] = Engine(times[name], trial.load_seconds[name], peak, errors.get(name), ops)
    notes, stock = trial.notes, engines.get("stock")
    if stock and is_optimized:
        notes.append(
            "This file is optimized, so stock ran its function bodies. The original is the fair baseline."
        )
    if provider != CPU:
        notes.append("Times include the copies to and from the device. Memory is the host's.")
    return Benchmark(
        inputs=describe(feeds),
        samples=[sample.name for sample in samples],
        provider=provider,
        threads=threads,
        stock=stock,
        ours=engines["ours"],
        saved=engines.get("saved"),
        lowered=engines.get("lowered"),
        speedup=stock.seconds / times["ours"] if stock else None,
        error=errors["ours"] if stock else None,
        report=report,
        notes=notes,
    )


def _saved(path: Path, target: Path, provider: str) -> Form:
    save_model(optimize_with_report(path, "cpu" if provider == CPU else None)[0], target)
    return Form(target, "library", provider)


def _lowered(path: Path, target: Path, provider: str) -> Form:
    save_model(load_lowered(path, HAS_DEFORM_CONV), target)
    return Form(target, "stock", provider)


class _Trial:
    """The forms that run, with their open sessions."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._sessions: dict[str, Any] = {}
        self.forms: dict[str, Form] = {}
        self.load_seconds: dict[str, float] = {}
        self.notes: list[str] = []

    @property
    def baseline(self) -> str:
        return next(name for name in ("stock", "lowered", "ours") if name in self.forms)

    def open(self, name: str, form: Form) -> Any:
        began = time.perf_counter()
        self._sessions[name] = form.open(quiet_options(self._threads))
        self.forms[name], self.load_seconds[name] = form, time.perf_counter() - began
        return self._sessions[name]

    def add(self, name: str, make: Callable[[], Form], feeds: Feeds) -> None:
        try:
            run(self.open(name, make()), feeds)
        except OnnxShiftError as failure:
            self.forms.pop(name, None)
            self._sessions.pop(name, None)
            self.notes.append(f"{_FAILURES[name]}: {failure}")

    def errors(self, samples: list[Sample]) -> dict[str, float]:
        worst = {name: 0.0 for name in self.forms if name != self.baseline}
        for sample in samples:
            with runtime_errors(f"the model cannot run on {sample.name}"):
                expected = self._sessions[self.baseline].run(None, feeds := sample.feeds())
                for name, error in worst.items():
                    worst[name] = max(error, relative_error(self._sessions[name].run(None, feeds), expected))
        return worst

    def time(self, feeds: Feeds, seconds: float) -> dict[str, float]:
        """Closes the sessions afterwards, so that the measurements that follow have their memory."""
        sessions, self._sessions = self._sessions, {}
        return take_turns(
            {name: functools.partial(each.run, None, feeds) for name, each in sessions.items()}, seconds
        )
