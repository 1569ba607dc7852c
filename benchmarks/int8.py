"""Times quantized networks, and measures their error: `python -m benchmarks.int8 [--only TEXT]`.

The peers run the file from the runtime's `quantize_static`. `--folder` keeps the files for the next run.
"""

import logging
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
import openvino
import typer
from onnxruntime import quantization

import onnxshift
from benchmarks.engines import OPENVINO, STOCK, Engine, Feeds, in_openvino, in_session
from benchmarks.tables import milliseconds, print_header, print_row
from models import NETWORKS, random_feeds
from onnxshift.measure.error import relative_error
from onnxshift.measure.runtime import open_session, quiet_options
from onnxshift.measure.timing import take_turns

_NETWORKS = (
    "resnetblur18",
    "resnetblur50",
    "MobileNetV2 with blurs",
    "ResNet-50, deformable c3 to c5",
    "CenterNet-style neck",
    "BiRefNet-style pyramid",
)
_FLOAT, _SESSION, _SAVED, _THEIRS = "Float32 session", "Session", "Saved file", "Their file in a session"
_CALIBRATION_SAMPLES = 4


class _Reader(quantization.CalibrationDataReader):
    def __init__(self, samples: Sequence[Feeds]) -> None:
        self._left = iter(samples)

    def get_next(self) -> Feeds | None:
        return next(self._left, None)


def quantize_for_peers(model: onnx.ModelProto, samples: Sequence[Feeds]) -> onnx.ModelProto:
    """Per-channel int8 weights and uint8 activations, in the QDQ form."""
    logging.disable(logging.WARNING)  # It advises a preprocessing that these models do not need.
    with tempfile.TemporaryDirectory() as folder:
        source, result = Path(folder, "float.onnx"), Path(folder, "int8.onnx")
        onnx.save(model, source)
        quantization.quantize_static(
            source, result, _Reader(samples), per_channel=True, activation_type=quantization.QuantType.QUInt8
        )
        return onnx.load(result)


def _models(name: str, folder: Path) -> list[onnx.ModelProto]:
    """The float model, ours and the peers'."""
    paths = [folder / f"{name}.{kind}.onnx" for kind in ("float", "ours", "peers")]
    model = onnx.load(paths[0]) if paths[0].exists() else NETWORKS[name].build()
    shape, rng = random_feeds(model)["input"].shape, np.random.default_rng(1)
    samples = [{"input": rng.standard_normal(shape, np.float32)} for _ in range(_CALIBRATION_SAMPLES)]
    for path, make in zip(paths, (lambda same, _: same, onnxshift.quantize, quantize_for_peers), strict=True):
        if not path.exists():
            onnx.save(make(model, samples), path)
    return [onnx.load(path) for path in paths]


def _engines(
    model: onnx.ModelProto, ours: onnx.ModelProto, peers: onnx.ModelProto, threads: int
) -> dict[str, Engine]:
    feeds = random_feeds(model)
    saved = open_session(ours.SerializeToString(), onnxshift.register(quiet_options(threads)))
    converted = openvino.Core().read_model(peers.SerializeToString())
    return {
        _FLOAT: in_session(model, feeds, threads, ours=True),
        _SESSION: in_session(ours, feeds, threads, ours=True),
        _SAVED: lambda: saved.run(None, feeds)[0],
        _THEIRS: in_session(peers, feeds, threads, ours=True),
        STOCK: in_session(peers, feeds, threads),
        OPENVINO: in_openvino(converted, list(feeds.values()), threads),
    }


def main(threads: int = 2, only: str = "", seconds: float = 1.0, folder: Path | None = None) -> None:
    timed, judged = (_FLOAT, _SESSION, _SAVED, _THEIRS, STOCK, OPENVINO), (_SESSION, STOCK, OPENVINO)
    speedups = f"Speed-up on {STOCK}", f"on {OPENVINO}"
    print_header("Network", f"{_FLOAT} (ms)", *timed[1:], *speedups, "Error: ours", *judged[1:])
    with tempfile.TemporaryDirectory() as scratch:
        for name in [name for name in _NETWORKS if only in name]:
            engines = _engines(*_models(name, folder or Path(scratch)), threads)
            errors = [relative_error(engines[engine](), engines[_FLOAT]()) for engine in judged]
            times = take_turns(engines, seconds, rounds=4)
            print_row(
                name,
                *(milliseconds(times[engine]) for engine in timed),
                *(f"{times[peer] / times[_SESSION]:.2f}" for peer in (STOCK, OPENVINO)),
                *(f"{error:.1%}" for error in errors),
            )


if __name__ == "__main__":
    typer.run(main)
