"""Runs a build of fuzzer.cc. ONNXSHIFT_FUZZ_RUNS sets the length of the run."""

import os
import re
from pathlib import Path

from tests.native.build import run

# The choices are single bytes, so tracing comparisons would cost time and find nothing. The checks that
# are left out make unrolled kernels five times slower to compile, and a bad pointer still faults when used.
FLAGS = (
    "-O1 -gline-tables-only -fsanitize=address,undefined,fuzzer-no-link -fno-sanitize-recover=all"
    " -fno-sanitize-coverage=trace-cmp,stack-depth,indirect-calls"
    " -fno-sanitize=null,object-size,pointer-overflow -fno-sanitize-address-use-after-scope"
    " -fsanitize-address-outline-instrumentation"
)


def fuzz(program: Path, folder: Path, runs: int) -> None:
    """A failing input is saved in `folder`. Give it to the program to run it again."""
    runs = int(os.environ.get("ONNXSHIFT_FUZZ_RUNS", runs))
    options = {"runs": runs, "seed": 1, "max_len": 200, "len_control": 0, "entropic": 0, "timeout": 120}
    # The peak that libFuzzer reads starts from that of the test process, so only allocations are limited.
    options |= {"rss_limit_mb": 0, "malloc_limit_mb": 2048}
    output = run(
        program, "-verbosity=0", *(f"-{name}={value}" for name, value in options.items()), cwd=folder
    )
    (tally,) = re.findall(r"jobs: (\d+) compared, (\d+) refused", output)
    assert int(tally[0]) > runs / 2
    assert int(tally[1]) > runs / 100
