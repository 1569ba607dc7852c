"""What `antialias` does to pretrained classifiers: `python -m benchmarks.calibration FOLDER [--only TEXT]`.

`benchmarks.photographs` fills the folder. timm downloads the weights.
"""

import tempfile
from pathlib import Path

import numpy as np
import onnx
import timm
import torch
import typer

import onnxshift
from benchmarks.tables import print_header, print_row
from models.exporting import export
from onnxshift import analysis
from onnxshift.graph.load import load_model
from onnxshift.measure.runtime import quiet_options
from onnxshift.samples import read_samples

MODELS = (
    "resnet18.a1_in1k",
    "resnet50.a1_in1k",
    "mobilenetv2_100.ra_in1k",
    "mobilenetv3_large_100.ra_in1k",
    "efficientnet_b0.ra_in1k",
    "convnext_atto.d2_in1k",
)
_CONFIDENT = 0.5
_SHIFTED_EVERY, _MAX_SHIFT = 10, 8


def logits(model: Path | bytes, images: list[np.ndarray]) -> np.ndarray:
    session = onnxshift.InferenceSession(model, quiet_options())
    return np.concatenate([session.run(None, {"input": image})[0] for image in images])


def study(name: str, path: Path, photographs: Path) -> None:
    network = timm.create_model(name, pretrained=True).eval()
    onnx.save(export(network, torch.zeros(1, 3, 224, 224)), path)
    files = sorted((photographs / "gcompris").iterdir())
    images = [sample.feeds()["input"] for sample in read_samples(load_model(path), files)]
    expected = logits(path, images)
    is_sure = torch.from_numpy(expected).softmax(1).numpy().max(1) > _CONFIDENT

    def agreement(found: np.ndarray) -> str:
        is_same = found.argmax(1) == expected.argmax(1)
        return f"{is_same[is_sure].mean():.1%} ({is_same.mean():.0%})"

    def jitter(model: Path | bytes) -> float:
        return analysis.shift(model, files[::_SHIFTED_EVERY], max_shift=_MAX_SHIFT).jitter

    edge = [(0, 0), (0, 0), (0, _MAX_SHIFT), (0, _MAX_SHIFT)]
    moved = [np.pad(image, edge, "reflect")[..., _MAX_SHIFT:, _MAX_SHIFT:].copy() for image in images]
    # ConvNeXt subsamples only with convolutions whose kernel is their stride.
    blurred, calibrated = (
        onnxshift.antialias(path, patch_embeddings="convnext" in name, data=data).SerializeToString()
        for data in (None, photographs / "calibration")
    )
    baseline = jitter(path)
    print_row(
        f"`{name}`",
        f"{is_sure.sum()} of {len(images)}",
        agreement(logits(path, moved)),
        *(agreement(logits(model, images)) for model in (blurred, calibrated)),
        *(f"{jitter(model) / baseline:.2f}x" for model in (blurred, calibrated)),
    )


def main(photographs: Path, only: str = "") -> None:
    same = f"Original, moved {_MAX_SHIFT} px", "Blurred", "Calibrated"
    print_header("Model", "Confident", *same, "Jitter, blurred", "Jitter, calibrated")
    for name in MODELS:
        if only in name:
            with tempfile.TemporaryDirectory() as folder:
                study(name, Path(folder, "model.onnx"), photographs)


if __name__ == "__main__":
    typer.run(main)
