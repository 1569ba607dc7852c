"""Where the cells of each feature map lie in the input image."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxshift.analysis._network import Network
from onnxshift.opset import DOMAIN
from onnxshift.rewrite.graph import attribute, input_at

_BLURS = ("BlurPool", "MaxBlurPool", "ConvBlurPool")
_WINDOWS = ("Conv", "DeformConv", "MaxPool", "AveragePool", "LpPool", *_BLURS)
_SCALINGS = ("Resize", "Upsample", "ConvTranspose", "DepthToSpace", "SpaceToDepth", "Slice")
# The ops that mix neighbouring positions. The others cannot change how equivariant a map is by much.
SPATIAL_OPS = (*_WINDOWS, *_SCALINGS[:-1], "GridSample")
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
        """The first of the batch, as `[H, W, C]`."""
        return np.moveaxis(array[:1], self.axes, (0, 1)).reshape(*self.size, -1)


def trace_grids(network: Network) -> tuple[dict[ir.Value, Grid], Shapes]:
    """Returns the grid of every value that is a map of the image, and the shapes from one real run."""
    graph = network.model.graph
    derived = {network.input: None}
    for node in graph:
        if node.op_type != "Shape" and any(value in derived for value in node.inputs):
            derived.update(dict.fromkeys(node.outputs[:1] if node.op_type != "Split" else node.outputs))
    kernels = [node.inputs[1] for node in graph if node.op_type in ("Conv", "DeformConv")]
    tensors = (
        value for value in [*derived, *kernels] if value and isinstance(value.type, ir.TensorType | None)
    )
    shapes = network.shapes(tensors)

    ones = np.ones(2, int)
    start = Grid(
        (1, 2) if network.channels_last else (2, 3), np.array(network.size), ones * 1.0, ones * 0.0, ones
    )
    grids = {network.input: start}
    nearest = dict(grids)  # For a value that is no map, such as a list of tokens: the map that it came from.
    for node in graph:
        sources = [value for value in node.inputs if value in nearest]
        if not sources or node.op_type == "Shape":
            continue
        maps = [grids[value] for value in sources if value in grids]
        parent = max(maps, key=lambda grid: grid.size.prod()) if maps else nearest[sources[0]]
        parent = grids.get(node.inputs[0], parent) if node.op_type in SPATIAL_OPS else parent  # type: ignore[arg-type]
        period = np.lcm.reduce([grid.period for grid in maps or [parent]])
        for output in node.outputs:
            grid = _child(node, parent, bool(maps), period, shapes) if output in shapes else None
            nearest[output] = grid or parent
            if grid:
                grids[output] = grid
    return grids, shapes


def _child(node: ir.Node, parent: Grid, is_direct: bool, period: np.ndarray, shapes: Shapes) -> Grid | None:
    shape = shapes[node.outputs[0]]
    axes = _spatial_axes(node, shape, parent, is_direct)
    if axes is None or shape[axes[0]] * shape[axes[1]] <= 1:
        return None
    size = np.array([shape[axis] for axis in axes])
    if node.op_type in _WINDOWS:
        step = np.array(attribute(node, "strides") or [2 if node.op_type in _BLURS else 1] * 2)
    elif node.op_type in ("Pad", "Concat"):
        step = np.ones(2)
    else:
        step = np.array([_scale(*pair) for pair in zip(parent.size, size, strict=True)])
    stride = parent.stride * step
    if node.op_type in _WINDOWS and not attribute(node, "auto_pad", "").startswith("SAME"):
        origin = parent.origin + parent.stride * _first_centre(node, shapes)
    else:  # The two maps share their centre.
        origin = parent.origin + (parent.stride * (parent.size - 1) - stride * (size - 1)) / 2
    return Grid(axes, size, stride, origin, np.lcm(period, np.ceil(stride - 1e-6).astype(int)))


def _spatial_axes(
    node: ir.Node, shape: Sequence[int], parent: Grid, is_direct: bool
) -> tuple[int, int] | None:
    if len(shape) not in (3, 4):
        return None
    if node.op_type in _WINDOWS or node.op_type == "ConvTranspose":
        is_last = node.domain == DOMAIN and attribute(node, "channels_last", 0)
        return None if len(shape) == 3 else (1, 2) if is_last else (2, 3)
    if is_direct and node.op_type == "Transpose":
        order = attribute(node, "perm", list(range(len(shape)))[::-1])
        return order.index(parent.axes[0]), order.index(parent.axes[1])
    candidates = [axes for axes in (parent.axes, (2, 3), (1, 2)) if max(axes) < len(shape)]
    if is_direct and node.op_type in (*_SCALINGS, "Pad", "Concat", "GridSample"):
        return candidates[0]
    # A reshaped or reduced tensor is a map if it has its parent's size, or a whole multiple of it.
    for factor in range(1, 9 if len(shape) == 4 else 2):
        for axes in candidates:
            if [shape[axis] for axis in axes] == (parent.size * factor).tolist():
                return axes
    return None


def _scale(before: int, after: int) -> float:
    """The width of a new cell in old ones: a whole ratio, where only rounding or a crop hides one."""
    small, large = sorted((before, after))
    whole = round(large / small)
    ratio = whole if abs(whole * small - large) <= max(whole, 2) else large / small
    return ratio if before >= after else 1 / ratio


def _first_centre(node: ir.Node, shapes: Shapes) -> np.ndarray:
    """The centre of the first window, in cells of the node's input."""
    weight = input_at(node, 1)
    kernel = np.array(attribute(node, "kernel_shape") or shapes[weight][2:])  # type: ignore[index]
    centre = (kernel - 1) * np.array(attribute(node, "dilations", [1, 1])) / 2 - attribute(
        node, "pads", [0, 0]
    )[:2]
    if node.op_type == "MaxBlurPool":
        centre += (np.array(attribute(node, "max_kernel_shape")) - 1) / 2 - attribute(node, "max_pads")[:2]
    if node.op_type == "ConvBlurPool":
        centre += 1 - np.array(attribute(node, "conv_pads")[:2])
    return centre


def label(node: ir.Node) -> str:
    return node.name or node.outputs[0].name or node.op_type
