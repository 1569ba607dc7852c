"""Times single layers beside their peers: `python -m benchmarks.layers deform|blur|other|random`."""

import statistics
from typing import Literal

import numpy as np
import onnx
import typer

from benchmarks.engines import OPENVINO, OURS, STOCK, Engine, engines, in_session
from benchmarks.tables import milliseconds, print_header, print_row
from benchmarks.workloads import TABLES, Layer, random_layers
from onnxshift import models
from onnxshift.measure.timing import take_turns


def build(layer: Layer) -> onnx.ModelProto:
    if layer.filters:
        return models.deform_conv(layer.shape, layer.filters, layer.size, **layer.settings)
    return models.blur_pool(layer.shape, layer.size, **layer.settings)


def plain_conv(layer: Layer, x: np.ndarray, threads: int) -> Engine:
    """The same layer with no offsets, in stock ONNX Runtime: float32 and channels first."""
    x = np.moveaxis(x, -1, 1) if layer.settings.get("channels_last") else x
    settings = {
        name: layer.settings[name] for name in ("strides", "dilations", "group") if name in layer.settings
    }
    model = models.deform_conv(x.shape, layer.filters, layer.size, mask=False, fused=True, **settings)
    (node,) = (node for node in model.graph.node if node.op_type == "DeformConv")
    kept = [attribute for attribute in node.attribute if attribute.name in ("pads", *settings)]
    conv = onnx.helper.make_node("Conv", [node.input[index] for index in (0, 1, 3)], node.output)
    conv.attribute.extend(kept)
    node.CopyFrom(conv)
    del model.graph.input[1:], model.functions[:]
    return in_session(model, {"input": np.ascontiguousarray(x, np.float32)}, threads)


def main(
    table: Literal["deform", "blur", "other", "random"],
    threads: int = 1,
    seconds: float = 0.6,
    sigma: float = 2.0,
    seed: int = 0,
    count: int = 40,
) -> None:
    print_header("Layer", f"{OURS} (ms)", STOCK, OPENVINO, "Speed-up", "Floor (ms)", "Over the floor")
    ratios = []
    for layer in random_layers(seed, count) if table == "random" else TABLES[table]:
        model = build(layer)
        feeds = models.example_inputs(model, sigma=sigma)
        # The peers add offsets to coordinates in float32, which costs them more than 1e-5 on wide images.
        found = engines(model, feeds, threads, 5e-3 if feeds["input"].dtype == np.float16 else 2e-4)
        x = feeds["input"]
        floor = plain_conv(layer, x, threads) if layer.filters else x.view(f"i{x.itemsize}").max
        times = take_turns({**found, "floor": floor}, seconds)
        fastest_peer = min((times[peer] for peer in (STOCK, OPENVINO) if peer in times), default=None)
        if fastest_peer:
            ratios.append(fastest_peer / times[OURS])
        print_row(
            layer,
            *(milliseconds(times.get(name)) for name in (OURS, STOCK, OPENVINO)),
            f"{ratios[-1]:.2f}" if fastest_peer else "",
            milliseconds(times["floor"]),
            f"{times[OURS] / times['floor']:.2f}",
        )
    print(f"\nSpeed-up: geometric mean {statistics.geometric_mean(ratios):.2f}, lowest {min(ratios):.2f}.")


if __name__ == "__main__":
    typer.run(main)
