"""Times small random models of odd shapes against stock: `python -m benchmarks.never_slower [--seed N]`.

A session may take 1.05 times stock's time, plus 20 microseconds.
"""

import dataclasses
import functools
import itertools
import math
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import onnx
import typer

from benchmarks.engines import OURS, STOCK, in_session
from benchmarks.tables import milliseconds, print_header, print_row
from onnxshift import models
from onnxshift.cases.case import pick
from onnxshift.measure.error import relative_error
from onnxshift.measure.timing import take_turns
from onnxshift.models import Feature, Net

FACTOR, SLACK_SECONDS = 1.05, 20e-6
Rng = np.random.Generator
Shape = tuple[int, int, int, int]
Drawn = tuple[str, onnx.ModelProto]
Layer = tuple[str, Callable[[Net, Feature], Feature]]


@dataclasses.dataclass(frozen=True)
class Result:
    kind: str
    name: str
    ours: float
    stock: float

    @property
    def share_of_bound(self) -> float:
        return self.ours / (FACTOR * self.stock + SLACK_SECONDS)


def between(rng: Rng, low: int, high: int) -> int:
    """Each order of magnitude is as likely as another."""
    return int(math.exp(rng.uniform(math.log(low), math.log(high + 1))))


def channel_count(rng: Rng, most: int = 512) -> int:
    return pick(rng, between(rng, 3, most // 2), 16 * between(rng, 1, most // 16))


def odd_shape(rng: Rng) -> Shape:
    few = functools.partial(between, rng, 1, 3)
    batch, height, width = pick(
        rng,
        (few(), few(), between(rng, 40, 900)),
        (few(), between(rng, 40, 900), few()),
        (between(rng, 1, 128), few(), few()),
        (between(rng, 1, 16), between(rng, 3, 9), between(rng, 3, 9)),
        (1, between(rng, 6, 48), between(rng, 6, 48)),
    )
    return batch, channel_count(rng), height, width


def blur(rng: Rng, shape: Shape, with_max: bool = False) -> Layer:
    taps = between(rng, 2, 5)
    border = pick(rng, "zero", "edge", "reflect" if min(shape[2:]) > taps else "zero")
    attributes: dict[str, Any] = {"kernel_shape": [taps] * 2, "strides": [pick(rng, 1, 2, 2)] * 2}
    if with_max:
        attributes |= {"max_kernel_shape": [3, 3], "max_pads": [1] * 4}
    name = f"{'max and ' * with_max}blur of {taps} taps, stride {attributes['strides'][0]}, {border}"
    return name, lambda net, x: net.blur(x, border=border, **attributes)


def convolutions_and_blur(rng: Rng, shape: Shape) -> Layer:
    filters = [channel_count(rng, 256) for _ in range(between(rng, 1, 3))]
    name, last = blur(rng, shape)

    def apply(net: Net, x: Feature) -> Feature:
        return last(net, functools.reduce(lambda y, count: net.conv(y, count, 3, 1, "relu"), filters, x))

    return f"3x3 Convs to {filters}, {name}", apply


def deformable(rng: Rng, shape: Shape) -> Layer:
    """The offsets come from a convolution, or else from outside, which leaves the layer on its own."""
    filters, size, stride = channel_count(rng, 256), pick(rng, 1, 1, 3), pick(rng, 1, 1, 2)

    def alone(net: Net, x: Feature) -> Feature:
        offset = net.input("offset", (shape[0], 2 * size * size, *(-(-n // stride) for n in shape[2:])))
        w = net.weights(filters, x.channels, size, size)
        return net.deform(x, w, offset, net.bias(filters), None, strides=[stride] * 2, pads=[size // 2] * 4)

    name = f"to {filters}, kernel {size}, stride {stride}"
    block = f"deformable block {name}", lambda net, x: net.deform_block(x, filters, size, stride)
    return pick(rng, block, (f"DeformConv {name}", alone))


def one_layer(draw: Callable[[Rng, Shape], Layer], rng: Rng, dynamic: bool) -> Drawn:
    """Between two 1x1 convolutions, a layer meets the runtime's blocked layout."""
    shape, enclosed = odd_shape(rng), rng.random() < 0.5
    name, apply = draw(rng, shape)
    net = Net("layer", dynamic=dynamic)
    x = net.input("input", shape)
    y = net.conv(apply(net, net.conv(x, shape[1])), 16) if enclosed else apply(net, x)
    return f"{'x'.join(map(str, shape))}, {name}{', between 1x1 Convs' * enclosed}", net.finish(y)


def network(rng: Rng, dynamic: bool) -> Drawn:
    shape = (between(rng, 1, 4), 3, between(rng, 33, 72), between(rng, 33, 72))
    depth, width = pick(rng, 10, 18, 50), pick(rng, 8, 16, 24, 32, 64)
    resnet = functools.partial(models.resnet, depth=depth, width=width)
    name, build = pick(
        rng,
        (f"resnetblur{depth} of width {width}", resnet),
        (f"deformable ResNet-{depth} of width {width}", functools.partial(resnet, blur=0, deformable=True)),
        ("MobileNetV2 with blurs", functools.partial(models.mobilenet_v2, blur=3)),
    )
    return f"{'x'.join(map(str, shape))}, {name}", build(shape, classes=10, dynamic=dynamic)


KINDS: dict[str, Callable[[Rng, bool], Drawn]] = {
    "BlurPool": functools.partial(one_layer, blur),
    "MaxBlurPool": functools.partial(one_layer, functools.partial(blur, with_max=True)),
    "3x3 Convs": functools.partial(one_layer, convolutions_and_blur),
    "DeformConv": functools.partial(one_layer, deformable),
    "Networks": network,
}


def draws(kind: str, seed: int) -> Iterator[Drawn]:
    for index in itertools.count():
        dynamic = index % 2 == 1
        name, model = KINDS[kind](np.random.default_rng([seed, list(KINDS).index(kind), index]), dynamic)
        yield name + ", dynamic" * dynamic, model


def measure(kind: str, name: str, model: onnx.ModelProto, threads: int, seconds: float) -> Result:
    feeds = models.example_inputs(model)
    found = {engine: in_session(model, feeds, threads, ours=engine == OURS) for engine in (OURS, STOCK)}
    if (error := relative_error(found[OURS](), found[STOCK]())) > 1e-4:
        raise SystemExit(f"{name}: {STOCK} differs from {OURS} by {error:.1e}")
    times = take_turns(found, seconds, rounds=3)
    return Result(kind, name, times[OURS], times[STOCK])


def main(
    seed: int = 0, count: int = 20, threads: int = 2, only: str = "", seconds: float = 0.1, worst: int = 8
) -> None:
    """Draws `count` models of each kind."""
    results = []
    print_header("Kind", "Models", "Over the bound", "Speed-up: geometric mean", "Lowest")
    for kind in (kind for kind in KINDS if only in kind):
        rows = [
            measure(kind, *drawn, threads, seconds) for drawn in itertools.islice(draws(kind, seed), count)
        ]
        gains = [row.stock / row.ours for row in rows]
        over = sum(row.share_of_bound > 1 for row in rows)
        print_row(kind, count, over, f"{statistics.geometric_mean(gains):.2f}", f"{min(gains):.2f}")
        results += rows
    print()
    print_header("Model", f"{OURS} (ms)", STOCK, "Time over the bound")
    for row in sorted(results, key=lambda row: -row.share_of_bound)[:worst]:
        print_row(row.name, milliseconds(row.ours), milliseconds(row.stock), f"{row.share_of_bound:.2f}")


if __name__ == "__main__":
    typer.run(main)
