"""Times layers that are spelled out in standard ops against stock: `python -m benchmarks.forms`."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import kornia
import numpy as np
import onnx
import onnxruntime
import torch
import typer
from onnxruntime.quantization import quantize_dynamic

from benchmarks.engines import OURS, STOCK, in_session
from benchmarks.tables import milliseconds, print_header, print_row
from models import exporting
from models import spelled_out as forms
from onnxshift import models
from onnxshift.measure.error import relative_error
from onnxshift.measure.timing import take_turns

_BINOMIAL, _SINC = [1.0, 3, 3, 1], (np.sinc(np.arange(-5.5, 6) / 2) * np.kaiser(12, 5)).tolist()


def exported(module: torch.nn.Module, *shapes: tuple[int, ...]) -> onnx.ModelProto:
    return exporting.export(module, *map(torch.zeros, shapes))


def dcnv3(groups: int, side: int) -> onnx.ModelProto:
    return exported(forms.DCNv3(groups), *((1, side, side, groups * depth) for depth in (16, 18, 9)))


def four_gathers(channels: int, side: int) -> onnx.ModelProto:
    shapes = ((1, depth, side, side) for depth in (channels, 18, 9))
    return exported(forms.FourGathers(channels, channels), *shapes)


def gather_form(tool: Callable[[Path, Path], object] | None = None) -> onnx.ModelProto:
    model = models.gather_form(models.deform_conv((1, 64, 56, 56), 64))
    y = model.graph.output[0].name
    model.graph.node[-1].output[0] = "before_relu"
    model.graph.node.append(onnx.helper.make_node("Relu", ["before_relu"], [y]))
    if tool is None:
        return model
    with tempfile.TemporaryDirectory() as folder:
        before, after = Path(folder, "before.onnx"), Path(folder, "after.onnx")
        onnx.save(model, before)
        tool(before, after)
        return onnx.load(after)


def save_in_runtime(source: Path, target: Path) -> None:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(target)
    onnxruntime.InferenceSession(source, options)


def between_convolutions(blur: torch.nn.Module, channels: int, side: int) -> onnx.ModelProto:
    before, after = (torch.nn.Conv2d(channels, channels, 1) for _ in range(2))
    return exported(torch.nn.Sequential(before, torch.nn.ReLU(), blur, after), (1, channels, side, side))


def zero_border(channels: int, side: int) -> onnx.ModelProto:
    return between_convolutions(kornia.filters.BlurPool2D(3), channels, side)


def sinc_pair(shape: tuple[int, ...]) -> onnx.ModelProto:
    return exported(forms.BlurThenSlice(shape[1], _SINC, (5, 5), pair=True), shape)


_MAPS, _PICTURE = (1, 128, 64, 64), (1, 3, 512, 512)
_BOX, _GAUSSIAN = (
    kornia.filters.BoxBlur((3, 3), separable=False),
    kornia.filters.GaussianBlur2d(5, (1.5, 1.5)),
)
ROWS: dict[str, Callable[[], onnx.ModelProto]] = {
    "DCNv3, 64 channels, 56x56": lambda: dcnv3(4, 56),
    "DCNv3, 256 channels, 14x14": lambda: dcnv3(16, 14),
    "Four gathers, 64 to 64, 56x56": lambda: four_gathers(64, 56),
    "Four gathers, 32 to 32, 28x28": lambda: four_gathers(32, 28),
    "Gather form, 64 to 64, 56x56": gather_form,
    "The same, saved by the runtime": lambda: gather_form(save_in_runtime),
    "The same, quantized": lambda: gather_form(quantize_dynamic),
    "`upfirdn2d`, stride 2": lambda: exported(forms.ChannelsInBatch(_BINOMIAL, (1, 1)), _MAPS),
    "`upfirdn2d`, stride 1": lambda: exported(forms.ChannelsInBatch(_BINOMIAL, (2, 2), 1, True), _MAPS),
    "A blur, then Slices": lambda: exported(forms.BlurThenSlice(128, _BINOMIAL, (1, 1)), _MAPS),
    "A 12-tap pair, then Slices": lambda: sinc_pair(_MAPS),
    "The same on 3x512x512": lambda: sinc_pair(_PICTURE),
    "`filter2d`, 3x3": lambda: exported(_BOX, _MAPS),
    "`filter2d`, 3x3, on 3x512x512": lambda: exported(_BOX, _PICTURE),
    "`filter2d`, a 5-tap pair": lambda: exported(_GAUSSIAN, _MAPS),
    "A zero-border blur between two Convs, 32x64x64": lambda: zero_border(32, 64),
}


def main(threads: int = 1, seconds: float = 0.4, only: str = "") -> None:
    print_header("Form", f"{OURS} (ms)", STOCK, "Speed-up")
    generator = np.random.default_rng(0)
    for name, build in ROWS.items():
        if only not in name:
            continue
        model, feeds = build(), {}
        for value in model.graph.input:
            shape = [dim.dim_value for dim in value.type.tensor_type.shape.dim]
            feeds[value.name] = generator.standard_normal(shape, np.float32) * (1 + (value.name == "offset"))
        found = {OURS: in_session(model, feeds, threads, ours=True), STOCK: in_session(model, feeds, threads)}
        if (error := relative_error(found[OURS](), found[STOCK]())) > 2e-5:
            raise SystemExit(f"{name}: {STOCK} differs from onnxshift by {error:.1e}")
        times = take_turns(found, seconds)
        print_row(name, *map(milliseconds, times.values()), f"{times[STOCK] / times[OURS]:.2f}")


if __name__ == "__main__":
    typer.run(main)
