"""Where a session's time goes, from ONNX Runtime's own profiler."""

import json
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
        # The runtime writes node names as they are, control characters included.
        events = json.loads(Path(session.end_profiling()).read_text("utf-8", "replace"), strict=False)
    return shares_of(events)


def shares_of(events: list[dict[str, Any]]) -> dict[str, float]:
    """An If or a Loop is not charged for the nodes inside it."""
    best = min((event for event in events if event["name"] == "model_run"), key=lambda event: event["dur"])
    times: dict[str, float] = defaultdict(float)
    finished: list[dict[str, Any]] = []
    for event in events:  # Each is written when it ends, so a node follows those inside it.
        if event["name"].endswith("_kernel_time") and 0 <= event["ts"] - best["ts"] < best["dur"]:
            own = event["dur"]
            while finished and finished[-1]["ts"] >= event["ts"]:
                own -= finished.pop()["dur"]
            finished.append(event)
            times[event["args"]["op_name"]] += max(own, 0)
    total = sum(times.values()) or 1
    return {op: times[op] / total for op in sorted(times, key=lambda op: -times[op])}
