"""Measures how time and memory grow at ten times each op's usual size: `python -m benchmarks.growth`.

Memory is the peak of a fresh process, less that of one that runs a tiny layer. Inputs and outputs count.
"""

import tempfile
from collections.abc import Callable
from pathlib import Path

import onnx
import typer

from benchmarks.engines import in_session
from benchmarks.tables import print_header, print_row
from onnxshift import models
from onnxshift.measure.memory import peak_memory
from onnxshift.measure.timing import take_turns

# Each takes the factor, and the builder's options. An op that waits for memory starts past the caches.
ROWS: dict[str, Callable[..., onnx.ModelProto]] = {
    "BlurPool, width": lambda k, **o: models.blur_pool((16, 64, 112, 112 * k), **o),
    "BlurPool, batch": lambda k, **o: models.blur_pool((64 * k, 1024, 14, 14), **o),
    "MaxBlurPool, height": lambda k, **o: models.max_blur_pool((16, 64, 112 * k, 112), **o),
    "DeformConv, width": lambda k, **o: models.deform_conv((1, 64, 128, 128 * k), 64, **o),
    "DeformConv, channels": lambda k, **o: models.deform_conv((1, 256 * k, 50, 84), 256, **o),
    "DeformConv, groups": lambda k, **o: models.deform_conv(
        (4, 512 * k, 50, 84), 512 * k, group=512 * k, **o
    ),
    "ConvBlurPool, width": lambda k, **o: models.conv_blur_pool((2, 128, 56, 56 * k), 128, **o),
    "DeformAttention, width": lambda k, **o: models.deformable_attention((1, 256, 64, 64 * k), **o),
    "BlurUpsample, width": lambda k, **o: models.blur_upsample((4, 64, 112, 112 * k), **o),
    "AliasFreeActivation, length": lambda k, **o: models.alias_free_activation((1, 64, 24000 * k), **o),
    "DeformRoIPool, boxes": lambda k, **o: models.deform_roi_pool(boxes=1000 * k, sampling_ratio=2, **o),
    "DeformPSRoIPool, boxes": lambda k, **o: models.deform_ps_roi_pool(boxes=1000 * k, **o),
}


def peak_of(model: onnx.ModelProto) -> int:
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder, "model.onnx"))
        onnx.save(model, path)
        return peak_memory(path, models.example_inputs(model), stock=False, threads=1)


def main(only: str = "", seconds: float = 1.0) -> None:
    floor = peak_of(models.blur_pool((1, 1, 4, 4), fused=True))
    print_header("Op, and what grows", "Time (ms)", "Memory (MB)")
    for name in (name for name in ROWS if only in name):
        pair = {size: ROWS[name](factor, fused=True) for size, factor in (("usual", 1), ("large", 10))}
        runs = {size: in_session(m, models.example_inputs(m), 1, ours=True) for size, m in pair.items()}
        times = take_turns(runs, seconds)
        series = [1000 * time for time in times.values()], [(peak_of(m) - floor) / 1e6 for m in pair.values()]
        cells = [f"{usual:.1f} to {large:.0f} ({large / usual:.1f}x)" for usual, large in series]
        print_row(name, *cells)


if __name__ == "__main__":
    typer.run(main)
