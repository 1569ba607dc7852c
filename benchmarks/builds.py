"""Times builds of the library in turns: `python -m benchmarks.builds FIRST.so SECOND.so [--only REGEX]`."""

import functools
import os
import re
import statistics

import typer

from benchmarks.engines import in_session
from benchmarks.layers import build
from benchmarks.tables import milliseconds, print_header, print_row
from benchmarks.workloads import TABLES
from models import NETWORKS
from onnxshift import models
from onnxshift.measure.timing import take_turns

MODELS = {
    **{f"{table} {layer}": functools.partial(build, layer) for table in TABLES for layer in TABLES[table]},
    **{f"network {name}": NETWORKS[name].build for name in ("resnetblur18", "CenterNet-style neck")},
}


def main(
    libraries: list[str], only: str = "", threads: int = 1, seconds: float = 0.6, rounds: int = 5
) -> None:
    first, *others = libraries
    print_header("Model", f"{first} (ms)", *(f"{library}, over the first" for library in others))
    rows = []
    for name in filter(re.compile(only).search, MODELS):
        model, found = MODELS[name](), {}
        feeds = models.example_inputs(model)
        for library in libraries:
            os.environ["ONNXSHIFT_LIBRARY"] = library
            found[library] = in_session(model, feeds, threads, ours=True)
        times = take_turns(found, seconds, rounds)
        rows.append([times[library] / times[first] for library in others])
        print_row(name, milliseconds(times[first]), *(f"{ratio:.2f}" for ratio in rows[-1]))
    for title, summary in (("Geometric mean", statistics.geometric_mean), ("Highest", max)):
        print_row(title, "", *(f"{summary(column):.2f}" for column in zip(*rows, strict=True)))


if __name__ == "__main__":
    typer.run(main)
