"""Judges many seeds in worker processes, so that a crash is reported and the run goes on."""

import dataclasses
import gc
import itertools
import multiprocessing
import signal
import time
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection, wait
from pathlib import Path

from tests.graphs import routes
from tests.graphs.case import Case
from tests.graphs.generate import generate
from tests.graphs.judge import Finding, Verdict, judge, stock_has_the_ops
from tests.graphs.shrink import shrink

# A worker that spends this much processor time on one seed is ended, and reported like a crash.
_HANG_SECONDS = 300


@dataclasses.dataclass(frozen=True)
class Campaign:
    """With a folder to `keep` them in, each failing case is shrunk and saved there."""

    keep: Path | None = None
    our_routes: Callable = routes.our_routes

    def path(self, seed: int) -> Path | None:
        return self.keep and self.keep / f"{seed}.onnx"

    def try_seed(self, seed: int) -> Verdict:
        case = generate(seed)
        verdict = judge(case, seed, self.our_routes)
        if verdict.findings and (self.keep or not stock_has_the_ops(case)):
            self._narrow(seed, case, verdict)
        verdict.tally["wrong in the runtime's own optimizer"] = int(bool(verdict.excused))
        return verdict

    def _narrow(self, seed: int, case: Case, verdict: Verdict) -> None:
        """Where stock lacks an op, only a smaller graph without it can show that the runtime is at fault."""
        first, may_excuse = verdict.findings[0], not stock_has_the_ops(case)

        def fails(smaller: Case) -> bool:
            gc.collect(0)
            again = judge(smaller, seed, self.our_routes, first.route)
            return first in again.findings or (may_excuse and first in again.excused)

        # The runtime may crash on a smaller graph, which would hide the finding.
        print(f"seed {seed}: shrinking for {first.route}: {first.kind}", flush=True)
        case = shrink(case, fails)
        excused = judge(case, seed, self.our_routes).excused if may_excuse else []
        if first in excused:
            verdict.excused, verdict.findings = verdict.findings, []
        elif path := self.path(seed):
            case.save(path)

    def run(self, seeds: Iterable[int], jobs: int) -> Iterator[tuple[int, Verdict]]:
        context, seeds = multiprocessing.get_context("spawn"), iter(seeds)
        busy: dict[Connection, tuple[multiprocessing.process.BaseProcess, int]] = {}

        def hire(seed: int) -> None:
            ours, theirs = context.Pipe()
            worker = context.Process(target=self._work, args=(theirs,), daemon=True)
            worker.start()
            theirs.close()
            ours.send(seed)
            busy[ours] = worker, seed

        for seed in itertools.islice(seeds, jobs):
            hire(seed)
        while busy:
            for pipe in wait(list(busy)):
                (worker, seed), following = busy.pop(pipe), next(seeds, None)
                try:
                    verdict = pipe.recv()
                except (EOFError, ConnectionError):
                    worker.join()
                    verdict = self._crashed(seed, worker.exitcode)
                    if following is not None:
                        hire(following)
                else:
                    pipe.send(following)
                    if following is None:
                        worker.join()
                    else:
                        busy[pipe] = worker, following
                yield seed, verdict

    def _work(self, pipe: Connection) -> None:
        gc.disable()  # It would take a fifth of the time. One pass over each seed's new objects is enough.
        while (seed := pipe.recv()) is not None:
            signal.setitimer(signal.ITIMER_PROF, _HANG_SECONDS)
            start = time.process_time()
            verdict = self.try_seed(seed)
            gc.collect(0)
            verdict.tally["microseconds"] = round((time.process_time() - start) * 1e6)
            pipe.send(verdict)

    def _crashed(self, seed: int, status: int) -> Verdict:
        if status > 0:  # The fuzzer itself raised, and the worker has printed where.
            return Verdict([Finding("process", "crash", f"exit status {status}")])
        if path := self.path(seed):
            generate(seed).save(path)
        return Verdict([Finding("process", "crash", signal.Signals(-status).name)])
