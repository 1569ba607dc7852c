"""Times the headline models beside the peers: `python -m benchmarks.networks [--only TEXT]`."""

import contextlib
from pathlib import Path

import onnx
import typer

from benchmarks.engines import OPENVINO, OURS, STOCK, engines, in_openvino, read_in_openvino
from benchmarks.tables import milliseconds, print_header, print_row
from models import FOLDER, HEADLINE, headline_file, random_feeds
from onnxshift.measure.error import relative_error
from onnxshift.measure.runtime import RuntimeFailure, runtime_errors
from onnxshift.measure.timing import take_turns

DEFAULT = "OpenVINO's default precision"
# Rounding grows through a hundred layers with random weights.
TOLERANCE = 1e-3


def main(threads: int = 2, only: str = "", seconds: float = 1.5, folder: Path = FOLDER) -> None:
    print_header("Model", f"{OURS} (ms)", STOCK, OPENVINO, "Speed-up", "Error", DEFAULT, "Its error", "From")
    for name, entry in HEADLINE.items():
        if only not in name:
            continue
        model = onnx.load(headline_file(name, folder))
        feeds = random_feeds(model)
        found = engines(model, feeds, threads, TOLERANCE)
        with contextlib.suppress(RuntimeFailure), runtime_errors():
            default = in_openvino(read_in_openvino(model), list(feeds.values()), threads, float32=False)
            default()
            found[DEFAULT] = default
        expected = found[STOCK]()
        errors = {each: f"{relative_error(run(), expected):.0e}" for each, run in found.items()}
        times = take_turns(found, seconds)
        print_row(
            name,
            *(milliseconds(times.get(engine)) for engine in (OURS, STOCK, OPENVINO)),
            f"{min(times[peer] for peer in (STOCK, OPENVINO) if peer in times) / times[OURS]:.2f}",
            errors[OURS],
            milliseconds(times.get(DEFAULT)),
            errors.get(DEFAULT, ""),
            entry.source,
        )


if __name__ == "__main__":
    typer.run(main)
