"""Times the integer ops beside our own float32 layers: `python -m benchmarks.integers deform|blur|random`."""

import statistics
from typing import Literal

import numpy as np
import onnx
import typer

from benchmarks.engines import Engine, in_session
from benchmarks.layers import build
from benchmarks.tables import milliseconds, print_header, print_row
from benchmarks.workloads import TABLES, Layer, random_layers
from onnxshift import models
from onnxshift.measure.error import relative_error
from onnxshift.measure.timing import take_turns

_WORST_ERROR = 0.1  # of rounding, on white noise


def build_quantized(layer: Layer) -> onnx.ModelProto:
    shape = (layer.shape[0], *layer.shape[2:], layer.shape[1])
    if layer.filters:
        return models.quantized_deform_conv(shape, layer.filters, layer.size, fused=True, **layer.settings)
    return models.quantized_blur_pool(shape, layer.size, fused=True, **layer.settings)


def both_forms(layer: Layer, threads: int, sigma: float) -> tuple[dict[str, Engine], float]:
    """The two layers on the same values, and the error of the integer one."""
    model = build_quantized(layer)
    feeds = models.example_inputs(model, sigma=sigma)

    def real(array: np.ndarray) -> np.ndarray:
        if array.dtype == np.uint8:
            array = (array - np.float32(models.EXAMPLE_ROUNDING["zero_point"])) * models.EXAMPLE_ROUNDING[
                "scale"
            ]
        return np.ascontiguousarray(np.moveaxis(array, -1, 1), np.float32)

    found = {
        "int8": in_session(model, feeds, threads, ours=True),
        "float32": in_session(build(layer), {name: real(x) for name, x in feeds.items()}, threads, ours=True),
    }
    return found, relative_error(real(found["int8"]()), found["float32"]())


def main(
    table: Literal["deform", "blur", "random"],
    threads: int = 2,
    seconds: float = 0.3,
    sigma: float = 2.0,
    seed: int = 0,
    count: int = 40,
) -> None:
    print_header("Layer", "int8 (ms)", "float32 (ms)", "Speed-up", "Error")
    ratios = []
    for layer in random_layers(seed, count) if table == "random" else TABLES[table]:
        found, error = both_forms(layer, threads, sigma)
        if error > _WORST_ERROR:
            raise SystemExit(f"{layer}: int8 differs from float32 by {error:.1e}")
        times = take_turns(found, seconds, rounds=3)
        ratio = times["float32"] / times["int8"]
        if layer.settings.get("group", 1) == 1:
            ratios.append(ratio)
        print_row(layer, *map(milliseconds, times.values()), f"{ratio:.2f}", f"{error:.3f}")
    mean = statistics.geometric_mean(ratios)
    print(f"\nSpeed-up without the grouped layers: geometric mean {mean:.2f}, lowest {min(ratios):.2f}.")


if __name__ == "__main__":
    typer.run(main)
