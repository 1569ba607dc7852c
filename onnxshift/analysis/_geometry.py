"""Where the cells of each feature map lie in the input image."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxshift.analysis._network import Network
from onnxshift.errors import Declined
from onnxshift.graph.constants import constant
from onnxshift.graph.read import attribute, input_at, reads
from onnxshift.graph.selection import after_selection
from onnxshift.graph.window import read_pad
from onnxshift.spec import DOMAIN

_BLURS = ("BlurPool", "MaxBlurPool", "ConvBlurPool")
WINDOWS = ("Conv", "DeformConv", "MaxPool", "AveragePool", "LpPool", *_BLURS)
_SCALINGS = ("Resize", "Upsample", "ConvTranspose", "DepthToSpace", "SpaceToDepth", "Slice")
# The ops that mix neighbouring positions. The others cannot change how equivariant a map is by much.
SPATIAL_OPS = (*WINDOWS, *_SCALINGS[:-1], "GridSample")
_MAX_CELLS = 64  # A stride that takes more cells than this to reach a whole pixel is rounded.
Shapes = Mapping[ir.Value, tuple[int, ...]]


@dataclass(frozen=True, eq=False)
class Grid:
    """Cell `i` of a map is centred on input pixel `origin + i * stride`. Each array is (y, x).

    `period` is the smallest shift of the input that every layer so far turns into a whole shift.
    """

    axes: tuple[int, int]
    size: np.ndarray
    stride: np.ndarray
    origin: np.ndarray
    period: np.ndarray

    def as_image(self, array: np.ndarray) -> np.ndarray:
        """The first of the batch, as `[H, W, C]`. With fewer than 4 axes there may be no batch."""
        return np.moveaxis(array[:1] if array.ndim == 4 else array, self.axes, (0, 1)).reshape(*self.size, -1)


def trace_grids(network: Network) -> tuple[dict[ir.Value, Grid], Shapes]:
    """Returns the grid of every value that is a map of the image, and the shapes from one real run."""
    graph = network.model.graph
    derived = {network.input: None}
    for node in graph:
        if node.op_type != "Shape" and any(value in derived for value in reads(node)):
            derived.update(dict.fromkeys(value for value in node.outputs if value.name))
    kernels = [node.inputs[1] for node in graph if node.op_type in ("Conv", "ConvBlurPool", "DeformConv")]
    tensors = (
        value for value in [*derived, *kernels] if value and isinstance(value.type, ir.TensorType | None)
    )
    shapes = network.shapes(tensors)

    start = Grid(network.axes, np.array(network.size), np.ones(2), np.zeros(2), np.ones(2, int))
    grids = {network.input: start}
    nearest = dict(grids)  # For a value that is no map, such as a list of tokens: the map that it came from.
    by_size = {network.size: start}
    listed = after_selection(graph)
    for node in graph:
        sources = [value for value in reads(node) if value in nearest]
        if not sources or node.op_type == "Shape" or node in listed:
            continue
        operands = node.inputs[:1] if node.op_type in (*SPATIAL_OPS, "Pad", "Slice") else sources
        maps = [grids[value] for value in operands if value in grids]
        parent = max(maps, key=lambda grid: grid.size.prod()) if maps else nearest[sources[0]]
        periods = [parent.period, *(grids[value].period for value in sources if value in grids)]
        for output in node.outputs:
            nearest[output] = parent
            shape = shapes.get(output, ())
            axes = _spatial_axes(node, shape, parent, bool(maps), network.batch)
            if axes is None or shape[axes[0]] * shape[axes[1]] <= 1:
                continue
            size = np.array([shape[axis] for axis in axes])
            step = _step(node, parent, size, by_size.get(tuple(size)))
            stride = parent.stride * step
            origin = parent.origin + parent.stride * _first_centre(node, parent, size, step, shapes)
            own_period = [Fraction(width).limit_denominator(_MAX_CELLS).numerator or 1 for width in stride]
            period = np.lcm(np.lcm.reduce(periods), own_period)
            grids[output] = nearest[output] = by_size[tuple(size)] = Grid(axes, size, stride, origin, period)
    return grids, shapes


def _spatial_axes(
    node: ir.Node, shape: Sequence[int], parent: Grid, reads_map: bool, batch: int
) -> tuple[int, int] | None:
    if len(shape) not in (2, 3, 4):
        return None
    if node.op_type in (*WINDOWS, "ConvTranspose"):
        is_last = node.domain == DOMAIN and attribute(node, "channels_last", 0)
        return None if len(shape) != 4 or not reads_map else (1, 2) if is_last else (2, 3)
    if reads_map and node.op_type == "Transpose":
        order = attribute(node, "perm", list(range(len(shape)))[::-1])
        return order.index(parent.axes[0]), order.index(parent.axes[1])
    candidates = [axes for axes in (parent.axes, (2, 3), (1, 2), (0, 1)) if max(axes) < len(shape)]
    if reads_map and node.op_type in (*_SCALINGS, "Pad", "Concat"):
        return candidates[0]
    if node.op_type == "GridSample":
        # It warps a map, or else it reads a list of points, such as a detector's queries.
        is_warp = len(shape) == 4 and shape[0] == batch and np.ptp(np.log(shape[2:] / parent.size)) < 0.1
        return (2, 3) if reads_map and is_warp else None
    # A reshaped or reduced tensor is a map if it has its parent's size, or a whole multiple or part of it.
    may_rescale = node.op_type in ("Reshape", "Resize") and len(shape) == 4 and shape[0] == batch
    for factor in range(1, 9 if may_rescale else 2):
        for axes in candidates:
            size = np.array([shape[axis] for axis in axes])
            if (size == parent.size * factor).all() or (size * factor == parent.size).all():
                return axes
    return None


def _step(node: ir.Node, parent: Grid, size: np.ndarray, twin: Grid | None) -> np.ndarray:
    """The width of a new cell in old ones. `twin` is an earlier map of the new size."""
    if node.op_type in WINDOWS:
        return np.array(attribute(node, "strides", [1, 1]))
    if node.op_type == "ConvTranspose":
        return 1 / np.array(attribute(node, "strides", [1, 1]))
    steps = input_at(node, 4)
    is_crop = node.op_type == "Slice" and (steps is None or np.all(constant(steps) == 1))
    if is_crop or node.op_type in ("Pad", "Concat") or (size == parent.size).all():
        return np.ones(2)
    # A decoder resizes to an earlier map's size, whatever ratio the strides' rounding has left.
    if twin and (abs(size * twin.stride / parent.stride - parent.size) <= 1).all():
        return twin.stride / parent.stride
    return np.array([_scale(*pair) for pair in zip(parent.size, size, strict=True)])


def _scale(before: int, after: int) -> float:
    """A whole ratio, where only rounding hides one."""
    small, large = sorted((before, after))
    whole = round(large / small)
    ratio = whole if abs(whole * small - large) <= max(whole, 2) else large / small
    return ratio if before >= after else 1 / ratio


def _first_centre(node: ir.Node, parent: Grid, size: np.ndarray, step: np.ndarray, shapes: Shapes) -> Any:
    """The centre of the first new cell, in old cells."""
    if node.op_type == "Pad":
        with contextlib.suppress(Declined):
            return -read_pad(node, list(parent.axes)).sides[0]
        return -((size - parent.size) // 2)  # Pads that are computed from the size are SAME's.
    if node.op_type not in WINDOWS:  # The two maps share their centre.
        return (parent.size - 1 - step * (size - 1)) / 2
    kernel = np.array(attribute(node, "kernel_shape") or shapes[node.inputs[1]][2:])  # type: ignore[index]
    reach = (kernel - 1) * attribute(node, "dilations", [1, 1])
    centre, length = 0, parent.size
    if inner_pads := attribute(node, "max_pads") or attribute(node, "conv_pads"):  # A window before the blur.
        pads = np.reshape(inner_pads, (2, 2))
        inner_reach = np.array(attribute(node, "max_kernel_shape") or shapes[node.inputs[1]][2:]) - 1  # type: ignore[index]
        centre, length = inner_reach / 2 - pads[0], length + pads.sum(0) - inner_reach
    total = np.maximum((size - 1) * step + reach + 1 - length, 0)
    same = {"SAME_UPPER": total // 2, "SAME_LOWER": total - total // 2}
    return centre + reach / 2 - same.get(attribute(node, "auto_pad"), attribute(node, "pads", [0, 0])[:2])
