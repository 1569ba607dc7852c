"""What quantizing costs trained networks: `python -m benchmarks.int8_accuracy PHOTOGRAPHS [--only TEXT]`.

PHOTOGRAPHS is a folder. A quarter of it calibrates, and the rest judges. timm downloads its weights.
"""

import functools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
import timm
import torch
import typer

import onnxshift
from benchmarks.engines import Feeds
from benchmarks.int8 import quantize_for_peers
from benchmarks.tables import print_header, print_row
from models import digits
from onnxshift.measure.error import relative_error
from onnxshift.measure.runtime import quiet_options
from onnxshift.samples import Preprocessing
from onnxshift.samples.images import Images

_PRETRAINED = ("resnet18.a1_in1k", "resnet50.a1_in1k")
_DIGITS = "Deformable digit reader"
_SIDE, _TEST_DIGITS, _CALIBRATION_DIGITS = 224, 5000, 100
_QUANTIZERS = {
    "`quantize`": onnxshift.quantize,
    "`quantize`, percentile": functools.partial(onnxshift.quantize, method="percentile"),
    "`quantize`, reduced range": functools.partial(onnxshift.quantize, reduce_range=True),
    "`quantize_static`": quantize_for_peers,
}


def _photographs(folder: Path) -> list[np.ndarray]:
    pixels = (picture.cover(_SIDE, _SIDE)[0] for picture in Images(folder).read(_SIDE))
    return [Preprocessing().apply(each, 3, np.dtype(np.float32)).transpose(2, 0, 1) for each in pixels]


def _feeds(images: Sequence[np.ndarray]) -> list[Feeds]:
    return [{"input": np.ascontiguousarray(image[None])} for image in images]


def _export(network: torch.nn.Module, side: int) -> onnx.ModelProto:
    example = (torch.zeros(1, 3, side, side),)
    return onnxshift.torch.export(network, example, dynamic=False, input_names=["input"])


def _scores(model: onnx.ModelProto, samples: Sequence[Feeds]) -> np.ndarray:
    session = onnxshift.InferenceSession(model.SerializeToString(), quiet_options(threads=1))
    return np.concatenate([session.run(None, feeds)[0] for feeds in samples])


def _study(
    name: str, model: onnx.ModelProto, calibration: list[Feeds], test: list[Feeds], labels: np.ndarray | None
) -> None:
    standard, exact = onnxshift.lower(model), _scores(model, test)
    for title, quantize in {"float32": lambda same, _: same, **_QUANTIZERS}.items():
        scores = _scores(quantize(standard, calibration), test)
        top, five = scores.argmax(1), np.argsort(scores, 1)[:, -5:]
        print_row(
            name,
            title,
            f"{relative_error(scores, exact):.1%}",
            f"{np.mean(top == exact.argmax(1)):.1%}",
            f"{np.mean((five == exact.argmax(1)[:, None]).any(1)):.1%}",
            "" if labels is None else f"{np.mean(top == labels):.1%}",
        )


def main(photographs: Path, only: str = "") -> None:
    images = _photographs(photographs)
    first, rest = images[::4], [image for index, image in enumerate(images) if index % 4]
    print(f"{len(first)} photographs calibrate, and {len(rest)} judge.\n")
    print_header("Network", "Form", "Error", "Same top class", "That class in the top 5", "Accuracy")
    for name in [name for name in _PRETRAINED if only in name]:
        plain = _export(timm.create_model(name, pretrained=True), _SIDE)
        _study(f"{name}, anti-aliased", onnxshift.antialias(plain), _feeds(first), _feeds(rest), None)
    if only in _DIGITS:
        model = _export(digits.train(first), digits.SIDE)
        calibration, _ = digits.draw(first, _CALIBRATION_DIGITS, seed=0)
        test, labels = digits.draw(rest, _TEST_DIGITS, seed=10**6)
        _study(_DIGITS, model, _feeds(calibration.numpy()), _feeds(test.numpy()), labels.numpy())


if __name__ == "__main__":
    typer.run(main)
