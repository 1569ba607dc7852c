"""How a model's output moves when its input is shifted."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import onnx_ir as ir

from onnxshift._errors import OnnxShiftError
from onnxshift._files import ModelSource
from onnxshift._measure.error import relative_error
from onnxshift.analysis._geometry import SPATIAL_OPS, Grid, label, trace_grids
from onnxshift.analysis._images import Images, ImageSource, Preprocessing
from onnxshift.analysis._network import Network, Probe

Progress = Callable[[int, int], None]  # Called with the steps done, and the steps in all.
Direction = Literal["diagonal", "horizontal", "vertical"]
_STEPS = {"diagonal": (1, 1), "horizontal": (0, 1), "vertical": (1, 0)}


@dataclass(frozen=True)
class ImageShifts:
    """One image's results. The lists have an entry for each shift, from 0.

    A classifier has `classes`, their most frequent one `top_class`, and its `probability`. A dense output has
    `errors`: how far it is from the unshifted output, moved by as much.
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
    """Means over the images. `consistency` is for a classifier, `equivariance_error` for a dense output."""

    model: str
    output: str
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
    result = _choose_output(network, output, lambda value: value in grids or _is_scores(shapes.get(value)))
    graph = network.model.graph
    nodes = [node for node in graph if layers and node.op_type in SPATIAL_OPS and node.outputs[0] in grids]
    probe = Probe(network, [result, *(node.outputs[0] for node in nodes)])
    layer_grids = [grids[node.outputs[0]] for node in nodes]
    layer_errors = np.zeros((len(nodes), max_shift + 1))

    def outputs(pixels: np.ndarray, done: int) -> Iterator[np.ndarray]:
        for count in range(max_shift + 1):
            top, left = count * step
            scores, *maps = probe(pixels[top : top + network.size[0], left : left + network.size[1]])
            if count == 0:
                unshifted = maps
            for row, grid, before, after in zip(layer_errors, layer_grids, unshifted, maps, strict=True):
                row[count] += _equivariance_error(before, after, grid, count * step)
            progress(done * (max_shift + 1) + count + 1, len(pictures) * (max_shift + 1))
            yield scores

    found: list[ImageShifts] = []
    for picture in pictures:
        series = outputs(picture.cover(*(network.size + max_shift * step).tolist())[0], len(found))
        name = str(picture.path)
        found.append(_dense(name, series, grids[result], step) if result in grids else _classes(name, series))
    is_dense = result in grids
    return ShiftReport(
        model=network.name,
        output=str(result.name),
        direction=direction,
        max_shift=max_shift,
        jitter=float(np.mean([image.jitter for image in found])),
        consistency=None if is_dense else float(np.mean([image.consistency or 0 for image in found])),
        equivariance_error=float(np.mean([image.errors[1:] for image in found])) if is_dense else None,
        images=found,
        layers=[
            LayerShifts(
                label(node), node.op_type, math.lcm(*grid.period[step > 0]), (row / len(found)).tolist()
            )
            for node, grid, row in zip(nodes, layer_grids, layer_errors, strict=True)
        ],
    )


def agreement(
    original: ModelSource,
    changed: ModelSource,
    images: ImageSource,
    *,
    preprocessing: Preprocessing | None = None,
    progress: Progress = lambda done, total: None,
) -> dict[str, bool]:
    """Tells for each image whether two classifiers give its centre the same top class."""
    pictures = Images(images)
    probes = []
    for source in (original, changed):
        network = Network(source, preprocessing)
        probes.append((network, Probe(network, network.model.graph.outputs)))
    agrees: dict[str, bool] = {}
    for picture in pictures:
        tops = set()
        for network, probe in probes:
            results = probe(picture.cover(*network.size)[0])
            scores = next((y for y in results if isinstance(y, np.ndarray) and _is_scores(y.shape)), None)
            if scores is None:
                raise OnnxShiftError(f"{network.name} has no output of class scores, so no top class")
            tops.add(int(_probabilities(_first_scores(scores)[None]).argmax()))
        agrees[str(picture.path)] = len(tops) == 1
        progress(len(agrees), len(pictures))
    return agrees


def _choose_output(network: Network, name: str | None, is_usable: Callable[[ir.Value], bool]) -> ir.Value:
    outputs = list(network.model.graph.outputs)
    names = ", ".join(repr(value.name) for value in outputs)
    if name is not None and not (outputs := [value for value in outputs if value.name == name]):
        raise OnnxShiftError(f"{network.name} has no output {name!r}: it has {names}")
    # An integer beside class scores is a label or a count.
    outputs.sort(key=lambda value: not (value.dtype and value.dtype.is_floating_point()))
    if (chosen := next(filter(is_usable, outputs), None)) is None:
        names = ", ".join(repr(value.name) for value in outputs)
        raise OnnxShiftError(f"{network.name} gives neither class scores nor a map of the image in {names}")
    return chosen


def _is_scores(shape: tuple[int, ...] | None) -> bool:
    return (
        bool(shape)
        and shape is not None
        and 0 not in shape
        and math.prod(shape[1:]) == max(shape[1:], default=1)
    )


def _first_scores(scores: np.ndarray) -> np.ndarray:
    return (scores[0] if scores.ndim > 1 else scores).ravel().astype(np.float64)


def _probabilities(scores: np.ndarray) -> np.ndarray:
    """`[shifts, classes]` from logits or from probabilities. One score stands for two classes."""
    in_range = ((scores >= 0) & (scores <= 1)).all()
    if scores.shape[1] == 1:
        scores = np.hstack([1 - scores if in_range else 0 * scores, scores])
    if in_range and np.allclose(scores.sum(1), 1, atol=0.01):
        return scores
    powers = np.exp(scores - scores.max(1, keepdims=True))
    return powers / powers.sum(1, keepdims=True)


def _classes(image: str, series: Iterator[np.ndarray]) -> ImageShifts:
    scores = np.array([_first_scores(y) for y in series])
    if not np.isfinite(scores).all():
        raise OnnxShiftError(f"the model's output for {image} is not finite: check the normalization")
    probabilities = _probabilities(scores)
    classes = probabilities.argmax(1)
    counts = np.bincount(classes)
    # A constant added to every logit means nothing, so it must not dilute the measure.
    centred = scores - scores.mean(1, keepdims=True) if scores.shape[1] > 1 else scores
    return ImageShifts(
        image,
        jitter=float(np.mean(list(map(relative_error, centred[1:], centred[:-1])))),
        consistency=float((counts * (counts - 1)).sum() / (len(classes) * (len(classes) - 1))),
        top_class=int(counts.argmax()),
        classes=classes.tolist(),
        probability=probabilities[:, counts.argmax()].tolist(),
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
    for axis, (cells, size) in enumerate(zip(pixels / grid.stride, grid.size, strict=True)):
        cells = round(float(cells), 6 if is_float else 0)  # Labels cannot be interpolated.
        overlap = max(size - math.ceil(cells), 1)
        kept = np.arange(overlap // 4, overlap - overlap // 4)
        low, high = (np.minimum(kept + whole, size - 1) for whole in (math.floor(cells), math.ceil(cells)))
        after, lower = after.take(kept, axis), moved.take(low, axis)
        moved = lower + cells % 1 * (moved.take(high, axis) - lower) if cells % 1 else lower
    return relative_error(after, moved)
