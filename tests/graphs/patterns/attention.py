"""Deformable attention as exporters write it, with each step varied. Every pixel of the image is a query."""

import math

import numpy as np
import onnx

from tests.graphs.builder import Builder
from tests.graphs.patterns.layers import conv, require

_END = 2**63 - 1


def grid_sample_form(g: Builder, x: str) -> str:
    require(g.opset >= 16 and g.rank == 2 and math.prod(g.shapes(x)[0][2:]) <= 150)
    heads = g.pick(*(n for n in (1, 2, 2, 3, 4) if g.channels(x) % n == 0))
    width = g.channels(x) // heads
    levels = [g.op("Slice", x, [0, at], [_END] * 2, [2, 3], [1 + at] * 2) for at in range(g.pick(1, 2, 3))]
    by_level = g.chance(0.5)
    points = [g.pick(1, 2, 3)] * len(levels) if by_level else [g.pick(1, 2, 3) for _ in levels]
    inner = [len(levels), points[0]] if by_level else [sum(points)]
    queries = _size(g, x, math.prod)

    images = _images(g, levels, heads, width)
    grids = _grids(g, _grid(g, x, heads, inner), queries, points, by_level)
    common = {"align_corners": int(g.chance(0.2))}
    samples = [
        g.op("GridSample", *pair, **common | (_other_sampling(g) if g.chance(0.05) else {}))
        for pair in zip(images, grids, strict=True)
    ]
    if len(g.scopes) == 1 and g.chance(0.07):
        g.outputs.append(g.pick(*samples))
    if g.chance(0.1):
        samples.reverse()
    if by_level and g.chance(0.8):
        at = g.pick(-2, -2, -2, -1)
        stacked = g.op("Concat", *(g.op("Unsqueeze", each, axes=[at]) for each in samples), axis=at)
        joined = g.op("Reshape", stacked, [0, 0, 0, -1])
    else:
        joined = g.op("Concat", *samples, axis=g.pick(3, -1)) if samples[1:] or g.chance(0.3) else samples[0]

    weights = _field(g, x, [heads, sum(points)])
    if g.chance(0.75):
        weights = g.op("Softmax", weights, axis=g.pick(-1, -1, 3, 3, 2, 1))
    weights = g.op("Transpose", weights, perm=g.pick(*[[0, 2, 1, 3]] * 9, [0, 2, 3, 1]))
    weights = g.op("Reshape", weights, _listed(g, -1, 1, queries, sum(points)))
    terms = g.op("Mul", *g.random.sample([joined, weights], 2))
    total = g.op("ReduceSum", terms, [g.pick(-1, 3)], keepdims=g.pick(0, 0, 1))
    y = g.op("Reshape", total, _listed(g, -1, heads * width, queries))
    if g.chance(0.7):
        y = g.op("Transpose", g.op("Neg", g.op("Transpose", y, perm=[0, 2, 1])), perm=[0, 2, 1])
    return g.op("Reshape", y, g.op("Shape", x))


def _other_sampling(g: Builder) -> dict:
    return g.pick({"mode": "nearest"}, {"padding_mode": "border"}, {"align_corners": 1})


def _size(g: Builder, x: str, pick):
    """A number where the image's size is fixed, and otherwise a tensor. `pick` takes the two sides."""
    if g.is_static(x) and g.chance(0.7):
        return pick(g.shapes(x)[0][2:])
    sides = [g.op("Slice", g.op("Shape", x), [at], [at + 1], [0]) for at in (2, 3)]
    return g.op("Mul", *sides) if pick is math.prod else pick(sides)


def _listed(g: Builder, *sizes):
    if all(isinstance(size, int) for size in sizes):
        return list(sizes)
    return g.op("Concat", *([size] if isinstance(size, int) else size for size in sizes), axis=0)


def _field(g: Builder, x: str, shape: list[int], scale: float = 1) -> str:
    """A tensor `[N, queries, *shape]` that a layer predicts."""
    made = g.op("Tanh", conv(g, x, math.prod(shape), [1, 1], scale))
    rows = g.op("Transpose", g.op("Reshape", made, [0, 0, -1]), perm=[0, 2, 1])
    return g.op("Reshape", g.op("Neg", rows), [0, 0, *shape])


def _cut(g: Builder, x: str, lengths: list, axis: int) -> list[str]:
    if len(lengths) == 1 and g.chance(0.6):
        return [x]
    if len(lengths) > 1 and g.chance(0.6):
        return g.op("Split", x, split=_listed(g, *lengths), axis=axis, outputs=len(lengths))
    ends = [[0]]
    for length in lengths:
        is_known = isinstance(length, int) and isinstance(ends[-1], list)
        ends.append([ends[-1][0] + length] if is_known else g.op("Add", ends[-1], _listed(g, length)))
    return [g.op("Slice", x, ends[at], ends[at + 1], [axis]) for at in range(len(lengths))]


def _images(g: Builder, levels: list[str], heads: int, width: int) -> list[str]:
    """The levels are joined as a model's memory is, perhaps with pixels to spare, and then cut again."""
    flat, order = [g.op("Reshape", level, [0, 0, -1]) for level in levels], list(range(len(levels)))
    if g.chance(0.1):
        order.reverse()
    spare = flat[:1] * g.chance(0.1)
    memory = g.op("Neg", g.op("Concat", *(flat[at] for at in order), *spare, axis=2))
    lengths = [_size(g, level, math.prod) for level in [*(levels[at] for at in order), *levels[: len(spare)]]]
    form = g.pick("cut first", "cut first", "transposed first", "channels first", "apart")
    if form == "apart":
        return [
            g.op("Reshape", each, _target(g, level, width)) for each, level in zip(flat, levels, strict=True)
        ]
    if form == "channels first":
        parts = _cut(g, g.op("Reshape", memory, [0, heads, width, -1]), lengths, 3)
    else:
        value = g.op("Neg", g.op("Transpose", memory, perm=[0, 2, 1]))
        value = g.op("Reshape", value, [0, 0, heads, width])
        if form == "cut first":
            parts = [g.op("Reshape", part, [0, 0, -1]) for part in _cut(g, value, lengths, 1)]
            parts = [g.op("Transpose", part, perm=[0, 2, 1]) for part in parts]
        else:
            parts = _cut(
                g, g.op("Transpose", value, perm=g.pick(*[[0, 2, 3, 1]] * 7, [0, 3, 2, 1])), lengths, -1
            )
    return [g.op("Reshape", parts[order[at]], _target(g, level, width)) for at, level in enumerate(levels)]


def _target(g: Builder, level: str, width: int):
    sides = [_size(g, level, lambda pair, at=at: pair[at]) for at in (0, 1)]
    return _listed(g, -1, width, *(sides[::-1] if g.chance(0.1) else sides))


def _grid(g: Builder, x: str, heads: int, inner: list[int]) -> str:
    def small() -> str:
        shape = [g.pick(1, 1, heads), *(g.pick(1, size) for size in inner), g.pick(2, 2, 2, 1)]
        if g.chance(0.5):
            return g.op("Add", _field(g, x, shape), 1.5)
        return g.constant(np.abs(g.normal(shape[g.pick(0, 1, len(shape)) :])) + 0.5)

    def joined(op_type: str, y: str, other) -> str:
        return g.op(
            op_type, *([other, y] if g.chance(0.1 if op_type in ("Div", "Sub") else 0.5) else [y, other])
        )

    y = _field(g, x, [heads, *inner, 2])
    for _ in range(g.pick(0, 1, 1, 3)):
        y = joined(g.pick("Mul", "Div"), y, small())
    if g.chance(0.7):
        y = joined(g.pick(*["Add"] * 7, "Sub"), y, g.op("Mul", small(), 0.3))
    if g.chance(0.85):
        y = joined("Mul", y, g.pick(*[2.0] * 9, 1.5))
        y = joined(*g.pick(*[("Sub", y, 1.0)] * 7, ("Add", y, -1.0), ("Add", y, 1.0), ("Sub", y, 0.75)))
    if g.dtype == np.float32 and g.chance(0.1):
        y = g.op("Cast", g.op("Cast", y, to=onnx.TensorProto.DOUBLE), to=onnx.TensorProto.FLOAT)
    return y


def _grids(g: Builder, grid: str, queries, points: list[int], by_level: bool) -> list[str]:
    def folded(part: str, count: int) -> str:
        return g.op(
            "Reshape", g.op("Transpose", part, perm=[0, 2, 1, 3, 4]), _listed(g, -1, queries, count, 2)
        )

    if not by_level:
        return _cut(g, folded(grid, sum(points)), points, g.pick(2, -2))
    if g.chance(0.2):
        parts = [g.op("Squeeze", part, axes=[3]) for part in _cut(g, grid, [1] * len(points), 3)]
    else:
        picks = [g.random.randrange(len(points)) if g.chance(0.05) else at for at in range(len(points))]
        parts = [g.op("Gather", grid, np.int64(at), axis=3) for at in picks]
    return [folded(part, points[0]) for part in parts]
