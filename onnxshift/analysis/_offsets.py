"""Where deformable layers sample."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnxshift.analysis._attention import Attention, AttentionLayer, QuerySamples, probed
from onnxshift.analysis._geometry import Grid, Shapes, trace_grids
from onnxshift.analysis._network import Network, Probe, ancestors
from onnxshift.errors import OnnxShiftError
from onnxshift.graph.load import ModelSource
from onnxshift.graph.read import attribute, input_at, is_op, label
from onnxshift.samples.images import Box, Picture, Preprocessing
from onnxshift.spec import DOMAIN, DeformConv

_DEFAULT_DEPTH = 3  # As in the paper's figures: 9 ** 3 points.
_DEFAULT_POINTS = 6_000
_MAX_POINTS = 200_000


@dataclass(frozen=True)
class LayerOffsets:
    """A layer's offset lengths in cells of its input, each `stride` pixels of the model's input wide.

    `outside` is the share of samples that read no pixel, and `outside_regular` that share with no offsets.
    """

    name: str
    kernel: list[int]
    offset_groups: int
    stride: float
    mean: float
    percentile_95: float
    largest: float
    outside: float
    outside_regular: float
    mean_mask: float | None


@dataclass(frozen=True, eq=False)
class Samples:
    """What one output reads. Points are `(x, y)` in the image's pixels; a weight is a product of masks."""

    position: np.ndarray
    points: np.ndarray
    weights: np.ndarray
    regular: np.ndarray


@dataclass(frozen=True, eq=False)
class OffsetReport:
    """`layers` are the convolutions, and `stack` indexes them, last layer first. Either `samples` or
    `queries` is empty. `pixels` is what the model saw: `box` of the image.
    """

    model: str
    image: str
    normalization: str
    layers: list[LayerOffsets]
    stack: list[int]
    samples: list[Samples]
    attention: list[AttentionLayer]
    queries: list[QuerySamples]
    box: Box
    pixels: np.ndarray


class _Layer:
    """One DeformConv's offsets and mask on one image, whatever their layout and order."""

    def __init__(
        self, node: ir.Node, arrays: dict[ir.Value, np.ndarray], grids: dict[ir.Value, Grid], shapes: Shapes
    ) -> None:
        x, weight, offset, _, mask = (input_at(node, index) for index in range(5))
        assert x and weight and offset
        self.node, self.source, self.result = node, grids[x], grids[node.outputs[0]]
        self.op = op = DeformConv.create({name: attribute(node, name) for name in node.attributes}, rank=2)
        self.kernel = shapes[weight][2:]
        self.taps = op.tap_shifts(self.kernel)
        shape = (*self.result.size, op.offset_group, len(self.taps))
        moves = self.result.as_image(arrays[offset]).astype(np.float32).reshape(*shape, 2)
        self.moves = moves[..., :: -1 if op.offset_order == "xy" else 1] * op.offset_scale
        has_mask = mask is not None and arrays[mask].size > 0
        self.mask = self.result.as_image(arrays[mask]).reshape(shape) if mask and has_mask else None

    def is_inside(self, cells: np.ndarray) -> np.ndarray:
        return np.asarray(((cells > -1) & (cells < self.source.size)).all(-1))

    def summary(self) -> LayerOffsets:
        outputs = np.moveaxis(np.indices(self.result.size.tolist()), 0, -1)[:, :, None, None]
        regular = (outputs * self.op.strides + self.taps).astype(np.float32)
        lengths = np.hypot(self.moves[..., 0], self.moves[..., 1])
        lengths = lengths[np.isfinite(lengths)] if np.isfinite(lengths).any() else np.full(1, np.nan)
        return LayerOffsets(
            name=label(self.node),
            kernel=list(self.kernel),
            offset_groups=self.op.offset_group,
            stride=float(self.source.stride.mean()),
            mean=float(lengths.mean(dtype=np.float64)),
            percentile_95=float(np.percentile(lengths, 95)),
            largest=float(lengths.max()),
            outside=float(1 - self.is_inside(regular + self.moves).mean()),
            outside_regular=float(1 - self.is_inside(regular).mean()),
            mean_mask=None if self.mask is None else float(self.mask.mean(dtype=np.float64)),
        )

    def sample(self, points: np.ndarray, groups: slice | None) -> tuple[np.ndarray, np.ndarray]:
        """What the outputs at `points` read, as cells and masks with a row each. No groups: no offsets."""
        outputs = (points - self.result.origin) / self.result.stride
        cells = outputs[:, None, None] * self.op.strides + self.taps
        if groups is not None:
            cells = cells + _interpolate(self.moves[:, :, groups], outputs)
        has_mask = groups is not None and self.mask is not None
        masks = _interpolate(self.mask[:, :, groups], outputs) if has_mask else np.ones(cells.shape[:-1])  # type: ignore[index]
        return cells, masks


def offsets(
    model: ModelSource,
    image: str | Path,
    *,
    positions: Sequence[tuple[float, float]] | None = None,
    queries: Sequence[int] | None = None,
    layer: int | str = -1,
    depth: int | None = None,
    group: int | None = None,
    preprocessing: Preprocessing | None = None,
) -> OffsetReport:
    """Measures every deformable layer, and follows some outputs of `layer` down a stack of `depth` of them.

    `positions` are `(x, y)` in the image's pixels; each stands for the nearest output or query. `layer` is a
    name or an index. `group` keeps one offset group or head. In a model that has both kinds of layer, an
    index counts the convolutions, unless there are `queries`.
    """
    network = Network(model, preprocessing)
    picture = Picture(Path(image), max(network.size))
    pixels, box = picture.cover(*network.size)
    layers, attention = _measure(network, pixels, box)
    left, upper, right, lower = box
    if positions is None:
        steps = () if queries else (1, 2, 3)
        positions = [(left + (right - left) * k / 4, upper + (lower - upper) * k / 4) for k in steps]
    for x, y in positions:
        if not (left - 0.5 <= x <= right and upper - 0.5 <= y <= lower):
            seen = f"x {left:.0f} to {right:.0f} and y {upper:.0f} to {lower:.0f}"
            raise OnnxShiftError(
                f"the position {x:g},{y:g} is outside what the model sees of the image: {seen}"
            )

    stack, samples, attended = [], [], []
    if queries or not layers or layer in [label(each.node) for each in attention]:
        if not attention:
            raise OnnxShiftError(f"{network.name} has no deformable attention, and so no queries")
        if depth not in (None, 1):
            raise OnnxShiftError(f"attention is drawn one layer at a time, not {depth}")
        index = _index(attention, layer)
        chosen = [*(queries or ()), *(attention[index].nearest(x, y) for x, y in positions)]
        attended = [attention[index].samples(index, query, group) for query in dict.fromkeys(chosen)]
    else:
        stack = _stack(layers, _index(layers, layer), depth, group)
        scale = (right - left) / network.size[1]
        samples = [
            _samples([layers[i] for i in stack], position, group, box, scale) for position in positions
        ]
    return OffsetReport(
        model=network.name,
        image=str(image),
        normalization=network.preprocessing.describe(network.dtype),
        layers=[each.summary() for each in layers],
        stack=stack,
        samples=samples,
        attention=[each.summary() for each in attention],
        queries=attended,
        box=box,
        pixels=pixels,
    )


def _measure(network: Network, pixels: np.ndarray, box: Box) -> tuple[list[_Layer], list[Attention]]:
    """Runs the model once for the fields of all its layers."""
    graph = network.model.graph
    every = [
        node for node in graph.all_nodes() if is_op(node, "DeformConv", "DeformAttention", domain=DOMAIN)
    ]
    convs = [node for node in every if node.op_type == "DeformConv"]
    grids, shapes = trace_grids(network) if convs else ({}, {})
    convs = [node for node in convs if node.inputs[0] in grids and node.outputs[0] in grids]
    attention = [node for node in every if node.op_type == "DeformAttention" and node.graph is graph]
    if not convs and not attention:
        raise OnnxShiftError(
            f"{network.name} has no 2-D deformable convolution or attention of the image alone in its main "
            "graph: `onnxshift optimize` lists any that it declined"
        )
    if left_out := [label(node) for node in every if node not in (*convs, *attention)]:
        warnings.warn(
            f"left out, as their place in the image is not known: {', '.join(left_out)}", stacklevel=3
        )
    fields = [value for node in convs for index in (2, 4) if (value := input_at(node, index)) is not None]
    fields += [value for node in attention for value in probed(node)]
    arrays = dict(zip(fields, Probe(network, fields)(pixels), strict=True))
    return [_Layer(node, arrays, grids, shapes) for node in convs], [
        Attention(node, arrays, box) for node in attention
    ]


def _samples(
    stack: list[_Layer], position: tuple[float, float], group: int | None, box: Box, scale: float
) -> Samples:
    """`scale` is the size of an input pixel in the image."""
    corner = np.array([box[1], box[0]]) + (scale - 1) / 2  # the centre of input pixel (0, 0), as (y, x)
    top = stack[0].result
    cell = np.clip(np.rint(((position[::-1] - corner) / scale - top.origin) / top.stride), 0, top.size - 1)
    start = top.origin + cell * top.stride
    points, weights = _follow(stack, start, slice(None) if group is None else slice(group, group + 1))
    regular = np.unique(_follow(stack, start, None)[0].round(6), axis=0)
    start, points, regular = ((corner + p * scale)[..., ::-1] for p in (start, points, regular))
    return Samples(start, points, weights, regular)


def _index(layers: Sequence[_Layer | Attention], layer: int | str) -> int:
    names = [label(each.node) for each in layers]
    if isinstance(layer, str) and layer in names:
        return names.index(layer)
    if isinstance(layer, int) and -len(layers) <= layer < len(layers):
        return layer % len(layers)
    raise OnnxShiftError(f"there is no deformable layer {layer!r}: they are 0 to {len(layers) - 1}, {names}")


def _stack(layers: list[_Layer], top: int, depth: int | None, group: int | None) -> list[int]:
    """`top`, then at each step the latest deformable layer that feeds the one before."""
    if depth is not None and depth < 1:
        raise OnnxShiftError(f"expected a depth of at least 1, got {depth}")
    stack = [top]
    while len(stack) < (depth or _DEFAULT_DEPTH):
        feeders = ancestors(layers[stack[-1]].node.inputs[0])
        below = [index for index, each in enumerate(layers) if each.node in feeders]
        if not below:
            break
        stack.append(below[-1])
    if depth is not None and len(stack) < depth:
        raise OnnxShiftError(f"the stack that ends in layer {top} is {len(stack)} deep, not {depth}")

    def count() -> int:
        return math.prod(
            len(layers[i].taps) * (layers[i].op.offset_group if group is None else 1) for i in stack
        )

    while depth is None and len(stack) > 1 and count() > _DEFAULT_POINTS:
        stack.pop()
    if count() > _MAX_POINTS:
        raise OnnxShiftError(
            f"that stack has over {_MAX_POINTS:,} points: lower the depth or choose one group"
        )
    groups = min(layers[index].op.offset_group for index in stack)
    if group is not None and not 0 <= group < groups:
        raise OnnxShiftError(f"expected an offset group from 0 to {groups - 1}, got {group}")
    return stack


def _follow(stack: list[_Layer], start: np.ndarray, groups: slice | None) -> tuple[np.ndarray, np.ndarray]:
    """Returns the input pixels that the output at `start` reads through the stack, and their weights."""
    points, weights = start[None], np.ones(1)
    for layer in stack:
        cells, masks = layer.sample(points, groups)
        # A sample outside the map reads nothing, so it has no layers below it.
        kept = np.isfinite(cells).all(-1) if layer is stack[-1] else layer.is_inside(cells)
        points = layer.source.origin + cells[kept] * layer.source.stride
        weights = (weights[:, None, None] * masks)[kept]
    return points, weights


def _interpolate(field: np.ndarray, cells: np.ndarray) -> np.ndarray:
    """Reads `[H, W, ...]` at fractional cells, which are clamped to it."""
    cells = np.clip(cells.round(6), 0, np.array(field.shape[:2]) - 1)
    (top, left), (bottom, right) = np.floor(cells).astype(int).T, np.ceil(cells).astype(int).T
    down, across = (cells % 1).T.reshape(2, -1, *[1] * (field.ndim - 2))
    with np.errstate(invalid="ignore"):
        upper, lower = (field[row, left] * (1 - across) + field[row, right] * across for row in (top, bottom))
        return upper * (1 - down) + lower * down
