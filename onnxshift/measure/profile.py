"""Where a session's time goes, from ONNX Runtime's own profiler."""

import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnxruntime

from onnxshift.graph.temporary import temporary_folder
from onnxshift.measure.compare import run
from onnxshift.measure.runtime import quiet_options
from onnxshift.samples import Feeds

_RUNS = 3
# A run or a kernel. The file looks like JSON, but older runtimes do not escape the names in it.
_EVENT = re.compile(
    r'"dur" ?: ?(?P<length>\d+), ?"ts" ?: ?(?P<start>\d+),.*?'
    r'"name" ?: ?"(model_run"|.*_kernel_time".*"op_name" ?: ?"(?P<op>[^"]+)")',
    re.DOTALL,
)


def op_shares(
    start: Callable[[onnxruntime.SessionOptions], Any], feeds: Feeds, threads: int
) -> dict[str, float]:
    """Each op type's share of the quickest of a few runs, largest first. `start` makes the session."""
    with temporary_folder() as folder:
        options = quiet_options(threads)
        options.enable_profiling, options.profile_file_prefix = True, str(folder / "profile")
        session = start(options)
        for _ in range(_RUNS):
            run(session, feeds)
        return shares_of(Path(session.end_profiling()).read_text("utf-8", "replace"))


def shares_of(profile: str) -> dict[str, float]:
    """An If or a Loop is not charged for the nodes inside it."""
    events = [
        (int(match["start"]), int(match["length"]), match["op"])
        for text in re.split(r'^{"cat"', profile, flags=re.MULTILINE)
        if (match := _EVENT.search(text))
    ]
    best, began = min((length, start) for start, length, op in events if op is None)
    times: dict[str, float] = defaultdict(float)
    finished: list[tuple[int, int]] = []
    for start, length, op in events:  # Each is written when it ends, so a node follows those inside it.
        if op and 0 <= start - began <= best:
            own = length
            while finished and finished[-1][0] >= start:
                own -= finished.pop()[1]
            finished.append((start, length))
            times[op] += max(own, 0)
    total = sum(times.values()) or 1
    return {op: times[op] / total for op in sorted(times, key=lambda op: -times[op])}
