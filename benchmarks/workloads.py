"""The layers that the benchmarks time. The GPU command reads this too, so it needs no other package."""

import dataclasses
import math
import random
from collections.abc import Iterator
from typing import Any


@dataclasses.dataclass
class Layer:
    shape: tuple[int, ...]
    size: int = 3
    filters: int = 0  # none for a blur
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)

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

RESAMPLING = {
    "upsample": [
        blur((1, 512, 8, 8), 4),
        blur((1, 512, 16, 16), 4),
        blur((1, 256, 28, 28), 3, border="reflect"),
        blur((1, 256, 64, 64), 4),
        blur((1, 64, 128, 128), 4, border="zero"),
        blur((1, 3, 256, 256), 4, border="zero"),
        blur((2, 20, 37, 53), 6, strides=[3, 3]),
        blur((1, 32, 36, 36), 12, border="zero"),
        blur((1, 128, 2000), 12),
        blur((1, 64, 1000), 24, strides=[4]),
    ],
    "activation": [
        blur((1, 768, 100), 12),
        blur((1, 256, 500), 12),
        blur((1, 128, 1500), 12),
        blur((1, 32, 6000), 12),
        blur((1, 24, 24000), 12),
        blur((4, 96, 777), 12),
        blur((1, 128, 1500), 12, activation="leaky_relu", alpha=0.1),
        blur((1, 64, 2000), 24, ratio=4),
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
