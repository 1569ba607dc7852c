"""The peak memory of loading and running a model."""

import pickle
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

from onnxshift.errors import OnnxShiftError
from onnxshift.measure.forms import Form
from onnxshift.measure.runtime import CPU, quiet_options


def peak_memory(
    path: str, feeds: dict[str, Any], *, stock: bool, provider: str = CPU, threads: int = 0
) -> int:
    """The peak resident bytes of a fresh process that imports an engine, loads the model and runs it."""
    return peak_of(Form(Path(path), "stock" if stock else "session", provider), feeds, threads)


def peak_of(form: Form, feeds: dict[str, Any], threads: int = 0) -> int:
    """`peak_memory`, for any form."""
    script = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import _child; _child()"
    child = subprocess.run(
        [sys.executable, "-c", script, *sys.path],
        input=pickle.dumps((form, feeds, threads)),
        capture_output=True,
    )
    if child.returncode:
        cause = child.stderr.decode(errors="replace").splitlines()[-1:] or [f"status {child.returncode}"]
        raise OnnxShiftError(f"the process that measures the memory of {form.path} failed: {cause[0]}")
    return int(child.stdout.split()[-1])


def _child() -> None:
    form, feeds, threads = pickle.load(sys.stdin.buffer)
    session = form.open(quiet_options(threads))
    for _ in range(2):  # The runtime plans its memory from the first run.
        session.run(None, feeds)
    print(_own_peak())


def _own_peak() -> int:
    if sys.platform == "win32":
        import psutil

        return psutil.Process().memory_info().peak_wset
    if sys.platform == "darwin":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # On Linux, getrusage's figure starts from the parent's peak.
    (kilobytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kilobytes) * 1024
