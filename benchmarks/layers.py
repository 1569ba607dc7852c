"""Times single layers beside their peers: `python benchmarks/layers.py deform|blur|other|random`."""

import dataclasses
import math
import random
import statistics
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
import onnx
import typer
from engines import OPENVINO, OURS, STOCK, Engine, engines, in_session, milliseconds, print_header, print_row

from onnxshift import models
from onnxshift._measure.timing import take_turns


@dataclasses.dataclass
class Layer:
    shape: tuple[int, ...]
    size: int = 3
    filters: int = 0  # none for a blur
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)

    def model(self) -> onnx.ModelProto:
        if self.filters:
            return models.deform_conv(self.shape, self.filters, self.size, **self.settings)
        return models.blur_pool(self.shape, self.size, **self.settings)

    def __str__(self) -> str:
        kind = f" to {self.filters}, kernel" if self.filters else ", taps"
        settings = "".join(f", {name}={value}" for name, value in self.settings.items())
        return f"{'x'.join(map(str, self.shape))}{kind} {self.size}{settings}"


def deform(shape: tuple[int, ...], filters: int, size: int = 3, **settings: Any) -> Layer:
    return Layer(shape, size, filters, settings)


def blur(shape: tuple[int, ...], size: int = 3, **settings: Any) -> Layer:
    return Layer(shape, size, 0, settings)


TABLES = {
    "deform": [
        deform((1, 128, 100, 168), 128),
        deform((1, 256, 50, 84), 256),
        deform((1, 512, 25, 42), 512),
        deform((1, 64, 128, 128), 64),
        deform((1, 128, 64, 64), 64),
        deform((1, 64, 180, 320), 64, offset_group=8),
        deform((1, 128, 90, 160), 64, offset_group=16),
        deform((1, 64, 64, 64), 256, 7),
        deform((1, 64, 128, 128), 256, 1),
        deform((1, 512, 50, 84), 512, group=32),
        deform((1, 128, 56, 56), 128, group=128, offset_group=8),
        deform((8, 64, 28, 28), 64, strides=[2, 2]),
        deform((1, 16, 16, 16), 16),
    ],
    "blur": [
        blur((1, 64, 112, 112), max_kernel_shape=[2, 2]),
        blur((1, 64, 111, 111), 4),
        blur((1, 128, 56, 56)),
        blur((1, 256, 28, 28)),
        blur((1, 1024, 14, 14), 4),
        blur((1, 128, 112, 112), border="zero"),
        blur((16, 64, 112, 112)),
        blur((1, 3, 1024, 1024), 5),
    ],
    "other": [
        deform((1, 3, 224, 224), 16),
        deform((1, 20, 13, 17), 37),
        deform((1, 64, 56, 56), 64, offset_group=16),
        deform((1, 64, 56, 56), 64, offset_group=64),
        deform((1, 64, 57, 61), 64, dilations=[3, 3]),
        deform((1, 128, 64, 64), 64, dtype="float16"),
        deform((1, 128, 64, 64), 64, dtype="float64"),
        deform((1, 64, 64, 128), 64, channels_last=1),
        deform((1, 128, 4096), 64),
        deform((1, 64, 16, 28, 28), 64),
        blur((1, 100, 13, 17)),
        blur((1, 64, 112, 112), 7),
        blur((1, 64, 112, 112), strides=[1, 1]),
        blur((1, 64, 112, 112), strides=[3, 3]),
        blur((1, 64, 112, 112), border="wrap"),
        blur((1, 64, 112, 112), dtype="float16"),
        blur((1, 112, 112, 64), channels_last=1),
        blur((1, 112, 112, 64), channels_last=1, max_kernel_shape=[2, 2]),
        blur((1, 512, 512, 3), channels_last=1),
        blur((1, 64, 16000)),
        blur((1, 32, 16, 56, 56)),
    ],
}


def random_layers(seed: int, count: int) -> Iterator[Layer]:
    draw = random.Random(seed)

    def between(low: int, high: int) -> int:
        return round(math.exp(draw.uniform(math.log(low), math.log(high))))

    for index in range(count):
        batch, size, stride = (
            draw.choice([1, 1, 1, 3]),
            (between(7, 160), between(7, 160)),
            draw.choice([1, 1, 2]),
        )
        if index % 2:
            settings: dict[str, Any] = {"border": draw.choice(["reflect", "reflect", "edge", "zero"])}
            if draw.random() < 0.3:
                settings["max_kernel_shape"] = [draw.choice([2, 3])] * 2
            yield blur((batch, between(3, 512), *size), draw.randint(2, 7), **settings)
            continue
        group, offset_group = draw.choice([1, 1, 1, 2, 8]), draw.choice([1, 1, 2, 4, 8])
        unit = math.lcm(group, offset_group)
        yield deform(
            (batch, -(-between(3, 256) // unit) * unit, *size),
            -(-between(3, 256) // group) * group,
            draw.choice([1, 3, 3, 3, 5]),
            strides=[stride] * 2,
            dilations=[draw.choice([1, 1, 2])] * 2,
            group=group,
            offset_group=offset_group,
        )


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
        model = layer.model()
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
