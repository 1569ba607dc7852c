"""Runs the case table, bare and under compute-sanitizer. The driver also captures each case in a graph."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from onnxshift.cases import TF32_TOLERANCE, Case
from tests.native.driver import run_cases

# The tool, and the step through the cases that keeps it quick.
_SANITIZERS = {"memcheck": 1, "racecheck": 7, "synccheck": 3}
_SANITIZER_SECONDS = 100


def check_table(driver: Path, cases: Sequence[Case], prefix: Sequence[str] = ()) -> list[str]:
    """Returns what failed."""
    failures = []
    for target, chosen in (("strict", cases), ("tf32", [case for case in cases if case.may_use_tf32])):
        try:
            results = run_cases([*prefix, driver, target], chosen)
        except RuntimeError as crash:
            failures.append(f"{target}: {crash}")
            continue
        for case, got in zip(chosen, results, strict=True):
            tolerance = TF32_TOLERANCE if target == "tf32" else case.tolerance
            if isinstance(got, str) or not case.error(got) <= tolerance:
                failures.append(f"{target}: {case.name}: {got if isinstance(got, str) else case.error(got)}")
    return failures


def sanitize(driver: Path, cases: Sequence[Case]) -> dict[str, list[str]]:
    """Returns what failed under each tool. Its own report goes to a file, since results use the pipe."""
    if not shutil.which("compute-sanitizer"):
        return {"compute-sanitizer": ["it is not on the PATH"]}
    failures = {}
    for tool, step in _SANITIZERS.items():
        prefix = [
            "timeout",
            str(_SANITIZER_SECONDS),
            "compute-sanitizer",
            f"--tool={tool}",
            "--error-exitcode=1",
        ]
        logs = driver.with_name(f"{tool}-%p.log")
        for old in driver.parent.glob(f"{tool}-*.log"):
            old.unlink()
        if found := check_table(driver, cases[::step], [*prefix, f"--log-file={logs}"]):
            found += [log.read_text(errors="replace")[:4000] for log in driver.parent.glob(f"{tool}-*.log")]
        failures[tool] = found
    return failures
