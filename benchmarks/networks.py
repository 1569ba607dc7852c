"""Times the headline models beside the peers: `python -m benchmarks.networks [--only TEXT]`."""

import contextlib
import math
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
# Only stock judges, since OpenVINO differs from it on RF-DETR. Rounding grows through a hundred layers.
TOLERANCE = 1e-3


def main(threads: int = 2, only: str = "", seconds: float = 1.5, folder: Path = FOLDER) -> None:
    print_header("Model", f"{OURS} (ms)", STOCK, OPENVINO, "Speed-up", "Error", DEFAULT, "Its error", "From")
    for name, entry in HEADLINE.items():
        if only not in name:
            continue
        model = onnx.load(headline_file(name, folder))
        feeds = random_feeds(model)
        found = engines(model, feeds, threads, math.inf)
        with contextlib.suppress(RuntimeFailure), runtime_errors():
            default = in_openvino(read_in_openvino(model), list(feeds.values()), threads, float32=False)
            default()
            found[DEFAULT] = default
        expected = found[STOCK]()
        errors = {each: relative_error(run(), expected) for each, run in found.items()}
        if not errors[OURS] <= TOLERANCE:
            raise SystemExit(f"{name}: onnxshift differs from {STOCK} by {errors[OURS]:.1e}")
        times = take_turns(found, seconds)
        print_row(
            name,
            *(milliseconds(times.get(engine)) for engine in (OURS, STOCK, OPENVINO)),
            f"{min(times[peer] for peer in (STOCK, OPENVINO) if peer in times) / times[OURS]:.2f}",
            f"{errors[OURS]:.0e}",
            milliseconds(times.get(DEFAULT)),
            f"{errors[DEFAULT]:.0e}" if DEFAULT in errors else "",
            entry.source,
        )


if __name__ == "__main__":
    typer.run(main)
