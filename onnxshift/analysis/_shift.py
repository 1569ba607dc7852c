"""How a model's output moves when its input is shifted."""

import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from onnxshift.analysis._geometry import SPATIAL_OPS, Grid, trace_grids
from onnxshift.analysis._network import Network, Probe
from onnxshift.analysis._outputs import Map, Scores, find_output, last_feature_map
from onnxshift.errors import OnnxShiftError
from onnxshift.graph.load import ModelSource
from onnxshift.graph.read import label
from onnxshift.measure.error import relative_error
from onnxshift.samples.images import Images, ImageSource, Picture, Preprocessing

Progress = Callable[[int, int], None]  # Called with the steps done, and the steps in all.
Direction = Literal["diagonal", "horizontal", "vertical"]
_STEPS = {"diagonal": (1, 1), "horizontal": (0, 1), "vertical": (1, 0)}


@dataclass(frozen=True)
class ImageShifts:
    """One image's results. The lists have an entry for each shift, from 0.

    A classifier has `classes`, their most frequent one `top_class`, and its `probability`. A dense output has
    `errors`: how far it is from the unshifted output, moved by as much. Any other vector's `errors` are
    against the unshifted one.
    """

    image: str
    jitter: float
    consistency: float | None = None
    top_class: int | None = None
    classes: list[int] = field(default_factory=list)
    probability: list[float] = field(default_factory=list)
    errors: list[float] = field(default_factory=list)


@dataclass(frozen=True)
class LayerShifts:
    """A layer's equivariance error at each shift. Its strides let only multiples of `period` be exact."""

    name: str
    op_type: str
    period: int
    errors: list[float]


@dataclass(frozen=True)
class ShiftReport:
    """Means over the images. `consistency` is for a classifier, `equivariance_error` for a dense output.

    `output` names the tensor that was measured, and `kind` says what it is.
    """

    model: str
    output: str
    kind: Literal["class scores", "vector", "map", "inner map"]
    normalization: str
    direction: str
    max_shift: int
    jitter: float
    consistency: float | None
    equivariance_error: float | None
    images: list[ImageShifts]
    layers: list[LayerShifts]


def shift(
    model: ModelSource,
    images: ImageSource,
    *,
    max_shift: int | None = None,
    direction: Direction = "diagonal",
    layers: bool = False,
    output: str | None = None,
    preprocessing: Preprocessing | None = None,
    progress: Progress = lambda done, total: None,
) -> ShiftReport:
    """Slides a crop across each image a pixel at a time. docs/analysis.md defines the measures."""
    if direction not in _STEPS:
        raise OnnxShiftError(f"expected a direction among {', '.join(_STEPS)}, got {direction!r}")
    pictures, network, step = Images(images), Network(model, preprocessing), np.array(_STEPS[direction])
    room = int(np.array(network.size)[step > 0].min())
    max_shift = max(min(32, room // 4), 1) if max_shift is None else max_shift
    if not 1 <= max_shift <= room // 2:
        raise OnnxShiftError(
            f"expected a largest shift from 1 to {room // 2}, half the input, got {max_shift}"
        )
    grids, shapes = trace_grids(network)
    nodes = [node for node in network.model.graph if node.op_type in SPATIAL_OPS and node.outputs[0] in grids]
    if (result := find_output(network, grids, shapes, output)) is None:
        cause = f"{network.name} gives neither class scores nor a map of the image"
        if output is not None:
            raise OnnxShiftError(f"{cause} in {output!r}: {network.describe_outputs()}")
        if (result := last_feature_map(network, grids)) is None:
            raise OnnxShiftError(f"{cause}, and has no feature map either: {network.describe_outputs()}")
        warnings.warn(f"{cause}, so its last feature map, {result.name!r}, is measured", stacklevel=2)
    nodes = nodes if layers else []
    probe = Probe(network, [result.value, *(node.outputs[0] for node in nodes)])
    layer_grids = [grids[node.outputs[0]] for node in nodes]
    layer_errors = np.zeros((len(nodes), max_shift + 1))
    canvas = (network.size + max_shift * step).tolist()

    def outputs(picture: Picture, done: int) -> Iterator[np.ndarray]:
        pixels, _ = picture.cover(*canvas)
        for count in range(max_shift + 1):
            top, left = count * step
            scores, *maps = probe(pixels[top : top + network.size[0], left : left + network.size[1]])
            if not np.isfinite(scores).all():
                raise OnnxShiftError(
                    f"the output of {network.name} for {picture.path} is not finite: check the normalization"
                )
            if count == 0:
                unshifted = maps
            for row, grid, before, after in zip(layer_errors, layer_grids, unshifted, maps, strict=True):
                row[count] += _equivariance_error(before, after, grid, count * step)
            progress(done * (max_shift + 1) + count + 1, len(pictures) * (max_shift + 1))
            yield scores

    found: list[ImageShifts] = []
    for picture in pictures.read(max(canvas)):
        name, series = str(picture.path), outputs(picture, len(found))
        found.append(
            _dense(name, series, result.grid, step)
            if isinstance(result, Map)
            else _classes(name, series, result)
        )
    kind: Any
    if isinstance(result, Map):
        kind = "map" if result.value.is_graph_output() else "inner map"
    else:
        kind = "class scores" if result.is_classifier else "vector"
    is_dense = isinstance(result, Map)
    return ShiftReport(
        model=network.name,
        output=result.name,
        kind=kind,
        normalization=network.preprocessing.describe(network.dtype),
        direction=direction,
        max_shift=max_shift,
        jitter=float(np.mean([image.jitter for image in found])),
        consistency=float(np.mean([image.consistency or 0 for image in found]))
        if kind == "class scores"
        else None,
        equivariance_error=float(np.mean([image.errors[1:] for image in found])) if is_dense else None,
        images=found,
        layers=[
            LayerShifts(
                label(node), node.op_type, math.lcm(*grid.period[step > 0]), (row / len(found)).tolist()
            )
            for node, grid, row in zip(nodes, layer_grids, layer_errors, strict=True)
        ],
    )


def _classes(image: str, series: Iterator[np.ndarray], output: Scores) -> ImageShifts:
    if not output.is_classifier:
        vectors = [result.ravel()[: output.classes] for result in series]
        jitter = float(np.mean(list(map(relative_error, vectors[1:], vectors[:-1]))))
        return ImageShifts(image, jitter, errors=[relative_error(each, vectors[0]) for each in vectors])
    logits = output.logits(list(series))
    classes = logits.argmax(1)
    counts = np.bincount(classes)
    # A constant added to every logit means nothing, so it must not dilute the measure.
    centred = logits - logits.mean(1, keepdims=True)
    return ImageShifts(
        image,
        jitter=float(np.mean(list(map(relative_error, centred[1:], centred[:-1])))),
        consistency=float((counts * (counts - 1)).sum() / (len(classes) * (len(classes) - 1))),
        top_class=int(counts.argmax()),
        classes=classes.tolist(),
        probability=output.probabilities(logits)[:, counts.argmax()].tolist(),
    )


def _dense(image: str, series: Iterator[np.ndarray], grid: Grid, step: np.ndarray) -> ImageShifts:
    first = previous = next(series)
    errors, jitters = [0.0], []
    for count, current in enumerate(series, 1):
        errors.append(_equivariance_error(first, current, grid, count * step))
        jitters.append(_equivariance_error(previous, current, grid, step))
        previous = current
    return ImageShifts(image, jitter=float(np.mean(jitters)), errors=errors)


def _equivariance_error(before: np.ndarray, after: np.ndarray, grid: Grid, pixels: np.ndarray) -> float:
    """Compares `after` with `before` moved by that many input pixels, away from the borders."""
    moved, after = grid.as_image(before), grid.as_image(after)
    is_float = moved.dtype.kind == "f"
    # Labels cannot be interpolated.
    cells = np.minimum(np.round(pixels / grid.stride, 6 if is_float else 0), grid.size - 1)
    whole, overlap = cells.astype(int), grid.size - np.ceil(cells).astype(int)
    start, stop = overlap // 4, overlap - overlap // 4
    after = after[tuple(map(slice, start, stop))]
    moved = moved[tuple(map(slice, start + whole, stop + grid.size - overlap))]
    down, across = (cells % 1).tolist()
    if down:
        moved = moved[:-1] + down * (moved[1:] - moved[:-1])
    if across:
        moved = moved[:, :-1] + across * (moved[:, 1:] - moved[:, :-1])
    return relative_error(after, moved)
