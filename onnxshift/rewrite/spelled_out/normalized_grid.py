"""Reads the arithmetic that turns a DCNv3 layer's offsets into GridSample's coordinates."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxshift.errors import Declined
from onnxshift.graph.formula import Size, product
from onnxshift.graph.read import producer
from onnxshift.graph.sizes import Shape, Sizes
from onnxshift.rewrite.spelled_out.geometry import IRREGULAR, Frame, agreed
from onnxshift.rewrite.spelled_out.trials import Trial, fits, follows_from_sizes, trials
from onnxshift.rewrite.spelled_out.views import RESHAPES

ARITHMETIC = ("Add", "Div", "Mul", "Sub")
_MAX_STEPS = 16
# A coordinate is the sum of a few rounded quotients. In float16 that comes to much of a pixel.
_ROUNDINGS, _MAX_ERROR = 4, 0.1


@dataclass(frozen=True)
class Step:
    """A node that reshapes `source`, or combines it with an operand that follows from sizes alone."""

    node: ir.Node
    source: ir.Value
    operand: ir.Value | None


@dataclass(frozen=True)
class Grid:
    """`steps` lead from the coordinates up to the offsets. `attributes` has the `kernel` too."""

    steps: list[Step]
    attributes: dict[str, Any]


def steps_before(sizes: Sizes, value: ir.Value) -> list[Step]:
    steps: list[Step] = []
    while len(steps) < _MAX_STEPS and (node := producer(value, *ARITHMETIC, *RESHAPES)) and node.inputs:
        source, operand = node.inputs[0], node.inputs[-1] if node.op_type in ARITHMETIC else None
        if operand is not None and node.op_type != "Div" and not follows_from_sizes(operand):
            source, operand = operand, source
        before, after = sizes.shape(source), sizes.shape(value)
        if source is None or before is None or after is None or product(before) != product(after):
            break
        if operand is not None and not (follows_from_sizes(operand) and before == after):
            break
        steps.append(Step(node, source, operand))
        value = source
    return steps


def read(
    sizes: Sizes, steps: list[Step], full: Shape, frame: Frame, aligned: bool, dtype: ir.DataType
) -> Grid:
    """`full` is `[batch, rows, columns, groups, taps, x or y]`.

    The layers that predict the offsets may end in such arithmetic too, so it takes the longest run that fits.
    """
    tried = trials(sizes, full[0], frame.padded)
    runs = zip(*(_in_pixels(sizes, steps, full, frame, aligned, trial) for trial in tried), strict=True)
    precision = _ROUNDINGS * float(np.finfo(dtype.numpy()).eps)
    reason = "its offsets are not divided by the size of the padded image"
    for count, run in reversed(list(enumerate(runs, 1))):
        scale = float(np.float32(run[0][1].flat[0]))
        is_uniform = all((np.abs(gain - scale) <= precision * abs(scale)).all() for _, gain in run)
        if is_uniform and 2**-10 < abs(scale) < 2**10:
            try:
                pairs = zip(run, tried, strict=True)
                readings = [_read_base(base, frame, trial, scale, precision) for (base, _), trial in pairs]
                return Grid(steps[:count], agreed(readings) | {"offset_scale": scale})
            except Declined as refusal:
                reason = str(refusal)
    raise Declined(reason)


def _in_pixels(
    sizes: Sizes, steps: list[Step], full: Shape, frame: Frame, aligned: bool, trial: Trial
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each step, the base and the gain with which its source gives positions in the padded image."""
    shape, sides = trial.shape(full), np.array(trial.shape(tuple(frame.padded))[::-1], np.float64)
    gain = (sides - aligned) / 2
    base = (sides - 1) / 2
    for step in steps:
        if step.operand is not None:
            held: Any = sizes.shape(step.source)
            array = trial.array(step.operand, "the base grid").astype(np.float64)
            if not fits(sizes.shape(step.operand), held):
                raise Declined("the base grid does not have the shape of the offsets")
            operand = _spread(array, trial.shape(held), shape)
            with np.errstate(all="ignore"):
                match step.node.op_type, step.node.inputs[0] is step.source:
                    case "Add", _:
                        base = base + gain * operand
                    case "Sub", True:
                        base = base - gain * operand
                    case "Sub", False:
                        base, gain = base + gain * operand, -gain
                    case "Mul", _:
                        gain = gain * operand
                    case "Div", _:
                        gain = gain / operand
        yield np.broadcast_to(base, shape), gain


def _spread(array: np.ndarray, held: tuple[int, ...], shape: tuple[int, ...]) -> np.ndarray:
    """Reshapes an operand that broadcasts to `held`, and leaves it one pixel where it has just one."""
    if array.size == 1:
        return array.reshape(())
    if held[:3] == shape[:3] and array.size == math.prod(array.shape[3 - len(held) :]):
        return np.broadcast_to(array, (1, 1, 1, *held[3:])).reshape(shape[3:])
    return np.broadcast_to(array, held).reshape(shape)


def _read_base(
    base: np.ndarray, frame: Frame, trial: Trial, scale: float, precision: float
) -> dict[str, Any]:
    _, rows, columns, _, taps, _ = base.shape
    first = base[0, 0, 0, 0]
    if not np.isfinite(first).all():
        raise Declined(IRREGULAR)
    width, height = (len(np.unique(np.rint((line - line[0]) / scale))) for line in first.T)
    if height * width == taps + 1 and height % 2 == width % 2 == 1:  # The middle tap is left out.
        base = np.insert(base, taps // 2, (base[..., 0, :] + base[..., -1, :]) / 2, axis=4)
    elif height * width != taps:
        raise Declined(IRREGULAR)
    grid = base.transpose(0, 3, 4, 5, 1, 2).reshape(-1, width, height, 2, rows, columns)
    sides: list[Size] = list(frame.padded)
    tolerance = min(precision * max(map(trial.size, sides)) * max(abs(scale), 1), _MAX_ERROR)
    return frame.read(grid.swapaxes(1, 2)[:, :, :, ::-1], trial, scale, tolerance) | {
        "kernel": [height, width]
    }
