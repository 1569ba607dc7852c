"""The peak memory of loading and running a model."""

import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import onnxruntime

import onnxshift
from onnxshift._measure.runtime import CPU, open_session, quiet_options


def peak_memory(
    path: str, feeds: dict[str, Any], *, stock: bool, provider: str = CPU, threads: int = 0
) -> int:
    """The peak resident bytes of a fresh process that imports an engine, loads the model and runs it."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_measure, path, feeds, stock, provider, threads).result()


def _measure(path: str, feeds: dict[str, Any], stock: bool, provider: str, threads: int) -> int:
    engine: Any = onnxruntime if stock else onnxshift
    session = open_session(path, quiet_options(threads), provider, engine.InferenceSession)
    for _ in range(2):  # The runtime plans its memory from the first run.
        session.run(None, feeds)
    # Unlike getrusage's figure, this one does not start from the parent's peak.
    (kilobytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kilobytes) * 1024
