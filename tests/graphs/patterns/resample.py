"""Blurs that upsample, and the alias-free activation around one."""

import numpy as np

from tests.graphs.builder import Builder
from tests.graphs.patterns.blur import blur_weights, circular, filtered, padded
from tests.graphs.patterns.layers import epilogue, require, to_first, to_last
from tests.graphs.patterns.spelled_blur import reshape, sizes_of, slices


def transposed_blur(g: Builder, x: str) -> str:
    if g.chance(0.15):  # As tf2onnx writes it.
        y = to_last(g, _upsampled(g, to_first(g, g.op("Abs", to_last(g, x)))))
        return to_first(g, g.op("Tanh", y))
    return epilogue(g, _upsampled(g, x))


def inserted_zeros(g: Builder, x: str) -> str:
    """`upfirdn2d`. The zeros may come first, hold another value, or have another border around them."""
    _require_small(g, x)
    kernel, factors = g.per_axis(2, 3, 4, 4, 5), g.per_axis(2, 2, 2, 3, 1)
    x = padded(g, x, [3] * g.rank) if g.chance(0.15) else x
    sizes, before = sizes_of(g, x, 2), [g.pick(0, 0, 0, factor - 1) for factor in factors]
    y = reshape(g, x, 0, 0, *(n for size in sizes for n in g.pick(*[(size, 1)] * 15, (1, size))))
    pads = np.zeros((2, 2 + 2 * g.rank), np.int64)
    pads[:, 3::2] = before, np.subtract(factors, before) - 1
    y = g.op("Pad", y, pads.ravel(), *g.pick(*[()] * 6, (0.0,), (0.5,)), mode=g.pick(*[None] * 12, "edge"))
    grown = (
        g.op("Mul", n, [by]) if isinstance(n, str) else n * by for n, by in zip(sizes, factors, strict=True)
    )
    y = reshape(g, y, 0, 0, *grown)
    if g.chance(0.8):
        y = g.op("Pad", y, np.pad(g.arrays.integers(4, size=(2, g.rank)), [(0, 0), (2, 0)]).ravel())
    y = padded(g, y, kernel) if g.chance(0.15) else y
    y = slices(g, y, 2, steps=1) if g.chance(0.25) else y
    pair = [[size if a == at else 1 for a, size in enumerate(kernel)] for at in range(g.rank)]
    for part in pair if g.chance(0.3) else [kernel]:
        y = g.op(
            "Conv",
            y,
            *blur_weights(g, y, part, g.chance(0.7)),
            group=g.channels(y),
            strides=g.per_axis(*[1] * 9, 2),
        )
    return epilogue(g, slices(g, y, 2, steps=g.pick(1, 1, 2)) if g.chance(0.3) else y)


def alias_free(g: Builder, x: str) -> str:
    """Any other rank goes through a signal. One upsampling may serve two activations."""
    channels, sizes = g.channels(x), sizes_of(g, x, 2)
    rank, g.rank = g.rank, 1
    try:
        signal = g.op("Reshape", x, [0, 0, -1])
        u = _upsampled(g, signal, keeps_length=rank > 1)
        kernel = [g.pick(12, 4, 3)]
        results = [_blurred(g, _activated(g, u), kernel, rank > 1) for _ in range(g.pick(1, 1, 1, 2))]
    finally:
        g.rank = rank
    require(len({tuple(g.shapes(y)) for y in results}) == 1)
    y = results[0] if len(results) == 1 else g.op("Add", *results)
    return epilogue(g, y if rank == 1 else reshape(g, y, 0, channels, *sizes))


def _require_small(g: Builder, x: str) -> None:
    require(max(np.prod(shape[2:]) for shape in g.shapes(x)) <= 600 // 2**g.rank)


def _upsampled(g: Builder, x: str, keeps_length: bool = False) -> str:
    """With `keeps_length`, halving the result gives the input's length again."""
    _require_small(g, x)
    kernel = [g.pick(12, 4)] if keeps_length else g.per_axis(4, 4, 3, 2, 6 if g.rank < 3 else 1)
    settings: dict = {"strides": [2] if keeps_length else g.per_axis(2, 2, 2, 3, 1), "group": g.channels(x)}
    if keeps_length:
        width = g.pick(kernel[0] // 2 - 1, 1)
        x = g.op("Pad", x, [0, 0, width] * 2, mode=g.pick("edge", "edge", "reflect", None))
    elif g.chance(0.7):
        x = circular(g, x, [3] * g.rank) if g.chance(0.15) else padded(g, x, kernel)
    if not keeps_length:
        settings |= g.pick(
            {},
            {"pads": g.arrays.integers(4, size=2 * g.rank).tolist()},
            {"pads": [1] * 2 * g.rank, "output_padding": [stride - 1 for stride in settings["strides"]]},
            g.pick(
                {"auto_pad": g.pick("SAME_UPPER", "SAME_LOWER", "VALID")}, {"dilations": g.per_axis(2, 1)}
            ),
        )
    y = g.op(
        "ConvTranspose",
        x,
        *blur_weights(g, x, kernel, g.chance(0.8)),
        kernel_shape=g.pick(None, kernel),
        **settings,
    )
    gain = g.pick(None, 2.0, 2.0, 0.3, g.normal([g.channels(y)] + [1] * g.rank))
    if gain is not None:
        y = g.op(g.pick("Mul", "Mul", "Mul", "Div"), *g.pick((y, gain), (y, gain), (gain, y)))
    if keeps_length:
        crop = 2 * width + kernel[0] // 2 - 1
        return g.op("Slice", y, [crop], [-crop], [2])
    return slices(g, y, 2, steps=g.pick(1, 1, 1, 2)) if g.chance(0.6) else y


def _activated(g: Builder, u: str) -> str:
    if g.chance(0.25):
        return g.op(g.pick("LeakyRelu", "LeakyRelu", "Relu", "Tanh"), u)

    def factor() -> str:
        shape = g.pick(*[[1, g.channels(u), 1]] * 4, [g.channels(u), 1], [], [g.shapes(u)[0][2]])
        return g.op("Exp", g.normal(shape, 0.5)) if g.chance(0.5) else g.constant(g.normal(shape))

    def either_way(op_type: str, *operands: str) -> str:
        return g.op(op_type, *g.random.sample(operands, 2))

    u = g.op("Reshape", u, [0, 0, -1]) if g.chance(0.15) else u
    angle = either_way("Mul", u if g.chance(0.93) else g.op("Abs", u), factor()) if g.chance(0.9) else u
    if g.chance(0.15):
        wave = g.op("Sub", g.pick(1.0, 1.0, 2.0), g.op("Cos", angle))
    else:
        sine = g.op(g.pick(*["Sin"] * 12, "Cos"), angle)
        power = g.constant(g.pick(2.0, 2.0, 2.0, 3.0), may_be_fed=False)
        wave = g.op("Mul", sine, sine) if g.chance(0.5) else g.op("Pow", sine, power)
    if len(g.scopes) == 1 and g.chance(0.05):
        g.outputs.append(wave)
    wave = g.op("Div", wave, factor()) if g.chance(0.4) else either_way("Mul", wave, factor())
    y = either_way(g.pick(*["Add"] * 12, "Sub"), u, wave)
    return g.op("Relu", y) if g.chance(0.1) else y


def _blurred(g: Builder, u: str, kernel: list[int], halves: bool) -> str:
    if not halves:
        return filtered(g, padded(g, u, kernel), kernel, g.chance(0.85))
    u = g.op(
        "Pad", u, [0, 0, (kernel[0] - 1) // 2, 0, 0, kernel[0] // 2], mode=g.pick("edge", "reflect", None)
    )
    return g.op("Conv", u, *blur_weights(g, u, kernel, g.chance(0.85)), group=g.channels(u), strides=[2])
