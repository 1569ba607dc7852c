"""Times deformable attention beside its peers: `python -m benchmarks.attention [--threads 1] [--only TEXT]`.

Each engine opens the same file: PyTorch's export of the layer, from the offsets and the logits to the sum.
"""

import io
import warnings

import onnx
import torch
import typer

from benchmarks.attention_layers import LAYERS, Attention, TorchLayer
from benchmarks.engines import OPENVINO, OURS, STOCK, Feeds, engines
from benchmarks.tables import milliseconds, print_header, print_row
from onnxshift.measure.timing import take_turns


def exported(layer: Attention, feeds: Feeds) -> onnx.ModelProto:
    file, inputs = io.BytesIO(), tuple(map(torch.from_numpy, feeds.values()))
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(TorchLayer(layer.levels), inputs, file, input_names=list(feeds), dynamo=False)
    return onnx.load_from_string(file.getvalue())


def main(threads: int = 1, only: str = "", seconds: float = 1.0) -> None:
    print_header("Layer", OURS, STOCK, OPENVINO, "Ratio")
    for layer in (layer for layer in LAYERS if only in str(layer)):
        feeds = layer.case().feeds()
        times = take_turns(engines(exported(layer, feeds), feeds, threads, 1e-4), seconds, 3)
        cells = (milliseconds(times.get(engine)) for engine in (OURS, STOCK, OPENVINO))
        print_row(layer, *cells, f"{min(times[peer] for peer in times if peer != OURS) / times[OURS]:.1f}")


if __name__ == "__main__":
    typer.run(main)
