"""Times upsampling and alias-free activations beside their peers: `python -m benchmarks.resampling`."""

import statistics
from typing import Literal

import typer

from benchmarks.engines import OPENVINO, OURS, STOCK, engines
from benchmarks.tables import milliseconds, print_header, print_row
from benchmarks.workloads import RESAMPLING
from onnxshift import models
from onnxshift.measure.timing import take_turns

BUILDERS = {"upsample": models.blur_upsample, "activation": models.alias_free_activation}


def main(table: Literal["upsample", "activation"], threads: int = 1, seconds: float = 0.6) -> None:
    print_header("Layer", f"{OURS} (ms)", STOCK, OPENVINO, "Speed-up")
    ratios = []
    for layer in RESAMPLING[table]:
        model = BUILDERS[table](layer.shape, layer.size, **layer.settings)
        times = take_turns(engines(model, models.example_inputs(model), threads, 1e-5), seconds, rounds=3)
        ratios.append(min(times[peer] for peer in (STOCK, OPENVINO) if peer in times) / times[OURS])
        print_row(
            layer, *(milliseconds(times.get(name)) for name in (OURS, STOCK, OPENVINO)), f"{ratios[-1]:.1f}"
        )
    print(f"\nSpeed-up: geometric mean {statistics.geometric_mean(ratios):.1f}, lowest {min(ratios):.1f}.")


if __name__ == "__main__":
    typer.run(main)
