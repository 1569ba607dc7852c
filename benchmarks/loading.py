"""Times a process's first session and measures its peak memory: `python -m benchmarks.loading [--only TEXT]`.

The limits are 2.5 times stock's time plus 0.7 s, and 1.6 times its memory plus 100 MB.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import onnx
import typer

from benchmarks.tables import print_header, print_row
from models import HEAVY, NETWORKS, random_feeds
from onnxshift.measure.memory import peak_memory

_FIRST_SESSION = """import importlib, sys, time, onnxruntime
start = time.perf_counter()
importlib.import_module(sys.argv[1]).InferenceSession(sys.argv[2])
print(time.perf_counter() - start)"""


def first_session_seconds(path: Path, package: str, turns: int) -> float:
    """Includes every import but the runtime's own."""
    command = [sys.executable, "-c", _FIRST_SESSION, package, path]
    return min(float(subprocess.check_output(command)) for _ in range(turns))


def measure(name: str, model: onnx.ModelProto, path: Path, external: bool, turns: int) -> None:
    feeds = random_feeds(model)
    onnx.save(model, path, save_as_external_data=external)
    ours, stock = (first_session_seconds(path, package, turns) for package in ("onnxshift", "onnxruntime"))
    peak, stock_peak = (peak_memory(str(path), feeds, stock=stock) / 1e6 for stock in (False, True))
    print_row(
        name + ", external data" * external,
        *(f"{seconds:.2f}" for seconds in (ours, stock, 2.5 * stock + 0.7)),
        *(f"{size:.0f}" for size in (peak, stock_peak, 1.6 * stock_peak + 100)),
    )


def main(only: str = "", external: bool = False, turns: int = 3) -> None:
    print_header("Network", "First session (s)", "Stock", "Limit", "Peak memory (MB)", "Stock", "Limit")
    for name, entry in (NETWORKS | HEAVY).items():
        if only in name:
            with tempfile.TemporaryDirectory() as folder:
                measure(name, entry.build(), Path(folder, "model.onnx"), external, turns)


if __name__ == "__main__":
    typer.run(main)
