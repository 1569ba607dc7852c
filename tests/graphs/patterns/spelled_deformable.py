"""DCNv3 around GridSample, and the layer with four GatherElements. The judge reads each as one op.

A near miss has one tap moved or stretched in its constants, which the op's own offsets then make up for.
"""

import itertools
import math
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests.graphs.builder import Builder
from tests.graphs.case import mark_spelling
from tests.graphs.patterns.deformable import Layer
from tests.graphs.patterns.layers import epilogue, require, to_first, to_last


class _Spelling:
    """Takes the place of the builder's last node, with nodes that are not evaluated."""

    def __init__(self, g: Builder) -> None:
        self.g, self.meaning = g, g.scopes[-1].nodes[-1]
        self.nodes: list[onnx.NodeProto] = []

    def op(self, op_type: str, *inputs: Any, **attributes: Any) -> str:
        names = [x if isinstance(x, str) else self._constant(np.asarray(x)) for x in inputs]
        name = f"{self.meaning.output[0]}/{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, names, [name], **attributes))
        return name

    def _constant(self, array: np.ndarray) -> str:
        array = array.astype(self.g.dtype) if array.dtype.kind == "f" else array
        return self.op("Constant", value=numpy_helper.from_array(array))

    def finish(self) -> None:
        self.nodes[-1].output[0] = self.meaning.output[0]
        mark_spelling(self.nodes, self.meaning)
        self.g.scopes[-1].nodes[-1:] = self.nodes


def dcnv3_grid_sample(g: Builder, x: str) -> str:
    require(g.opset >= 16 and g.dtype == np.float32)
    layer, scale = Layer.draw(g, x, is_symmetric=True), g.pick(1.0, 1.0, 2.0, 0.7)
    groups, kernel, pads = layer.offset_group, layer.kernel, layer.geometry["pads"][:2]
    has_centre = kernel != [3, 3] or g.chance(0.7)
    taps, depth = math.prod(kernel) - (not has_centre), g.channels(x) // groups
    fields = layer.fields(g, x, groups * taps, has_mask=True)
    image, offset, mask = (to_last(g, tensor) for tensor in (x, *fields))
    output, sides = _static_sizes(g, fields[0]), np.add(_static_sizes(g, x), np.multiply(pads, 2))
    moved, shift, gain = _near_miss(g, offset, [2 * groups * taps], may_stretch=True)
    lists = {"kernel": kernel} | {name[:-1]: sizes for name, sizes in layer.geometry.items()}
    y = g.op(
        "TRTDCNv3",
        *(image, moved, mask),
        domain="mmdeploy",
        group=groups,
        group_channels=depth,
        offset_scale=scale,
        remove_center=int(not has_centre),
        **{f"{name}_{axis}": sizes[at] for name, sizes in lists.items() for at, axis in enumerate("hw")},
    )

    centre = np.multiply(layer.geometry["dilations"], np.subtract(kernel, 1)) // 2
    reach = np.indices(kernel).T.reshape(-1, 2) * layer.geometry["dilations"] - centre
    reach = reach if has_centre else np.delete(reach, 4, axis=0)
    pixels = np.moveaxis(np.indices(output), 0, -1) * layer.geometry["strides"] + centre
    base = (
        np.tile((pixels[:, :, None] + reach * scale)[..., ::-1].reshape(*output, -1), groups) + shift * scale
    )
    aligned = int(min(sides) > 1 and g.chance(0.2))
    size = np.tile(sides[::-1], groups * taps) - float(aligned)
    spelling = _Spelling(g)
    op, count = spelling.op, math.prod(output)
    padded = op("Pad", image, [0, *pads, 0] * 2) if any(pads) or g.chance(0.5) else image
    planes = op("Transpose", op("Reshape", padded, [0, -1, groups * depth]), perm=[0, 2, 1])
    steps = (
        op("Div", op("Mul", offset, gain * scale), size)
        if g.chance(0.6)
        else op("Mul", gain * scale / size, offset)
    )
    grid = op("Sub", op("Mul", op("Add", (base + 0.5 * (1 - aligned)) / size, steps), 2.0), 1.0)
    grid = op("Transpose", op("Reshape", grid, [0, count, groups, taps, 2]), perm=[0, 2, 1, 3, 4])
    weights = op("Transpose", op("Reshape", mask, [0, count, groups, taps]), perm=[0, 2, 1, 3])
    planes, grid = op("Reshape", planes, [-1, depth, *sides]), op("Reshape", grid, [-1, count, taps, 2])
    samples = op("GridSample", planes, grid, align_corners=aligned)
    terms = op("Mul", *g.random.sample([samples, op("Reshape", weights, [-1, 1, count, taps])], 2))
    total = op("Reshape", op("ReduceSum", terms, [-1], keepdims=g.pick(0, 1)), [-1, groups * depth, count])
    op("Reshape", op("Transpose", total, perm=[0, 2, 1]), [0, *output, -1])
    spelling.finish()
    return to_first(g, epilogue(g, y, axis=3))


def four_gathers(g: Builder, x: str) -> str:
    require(g.opset >= 13)
    layer = Layer.draw(g, x)
    layer.offset_group, (rows, columns), taps = 1, layer.kernel, math.prod(layer.kernel)
    (weights, bias), (offset, mask) = layer.weights(g, x), layer.fields(g, x, taps, g.chance(0.6))
    pads, channels, output = np.array(layer.geometry["pads"]), g.channels(x), _static_sizes(g, offset)
    border = np.maximum(pads, 1)
    sides = (_static_sizes(g, x) + border[:2] + border[2:]).tolist()
    moved, shift, _ = _near_miss(g, offset, [2 * taps, 1, 1])
    y = g.op("DeformConv", x, weights, moved, bias, mask, group=layer.group, offset_group=1, **layer.geometry)

    strides, dilations = (np.reshape(layer.geometry[name], (2, 1, 1)) for name in ("strides", "dilations"))
    pixels = np.indices(output) * strides + (border - pads)[:2, None, None]
    base = pixels[:, None] + (np.indices(layer.kernel) * dilations).reshape(2, taps, 1, 1)
    order = np.arange(2 * taps).reshape(taps, 2).T.ravel()
    spelling = _Spelling(g)
    op, uses_clip = spelling.op, g.chance(0.6)

    def half(pairs: str, a: int) -> str:
        return op("Slice", pairs, [a * taps], [2**63 - 1 if a else taps], [3])

    def clip(value: str, last: float) -> str:
        return op("Clip", value, 0.0, last) if uses_clip else op("Min", op("Max", value, 0.0), last)

    def clamp(pairs: str) -> str:
        return op("Concat", *(clip(half(pairs, a), sides[a] - 1.0) for a in (0, 1)), axis=-1)

    position = op("Add", base.reshape(1, -1, *output) + shift[order], op("Gather", offset, order, axis=1))
    position = op("Transpose", position, perm=[0, 2, 3, 1])
    floor, clamped = op("Floor", position), clamp(position)
    lines = [op("Cast", clamp(value), to=onnx.TensorProto.INT64) for value in (floor, op("Add", floor, 1.0))]
    image = op("Reshape", op("Pad", x, [0, 0, *border[:2], 0, 0, *border[2:]]), [0, 0, -1])
    samples = None
    for corner in g.random.sample(list(itertools.product((0, 1), repeat=2)), 4):
        at = [half(lines[side], a) for a, side in enumerate(corner)]
        floats = [op("Cast", line, to=helper.np_dtype_to_tensor_dtype(g.dtype)) for line in at]
        gaps = [op("Sub", line, half(clamped, a)) for a, line in enumerate(floats)]
        shares = [op("Sub" if side else "Add", 1.0, gap) for side, gap in zip(corner, gaps, strict=True)]
        index = op(
            "Expand",
            op("Unsqueeze", op("Add", op("Mul", at[0], sides[1]), at[1]), [1]),
            [1, channels, 1, 1, 1],
        )
        found = op("GatherElements", image, op("Reshape", index, [0, 0, -1]), axis=2)
        term = op(
            "Mul", op("Unsqueeze", op("Mul", *shares), [1]), op("Reshape", found, [0, 0, *output, taps])
        )
        samples = op("Add", samples, term) if samples else term
    if mask:
        gains = op("Unsqueeze", op("Transpose", mask, perm=[0, 2, 3, 1]), [1])
        samples = op("Mul", samples, op("Concat", *[gains] * channels, axis=1) if g.chance(0.5) else gains)
    parts = [op("Slice", samples, [at], [at + columns], [4]) for at in range(0, taps, columns)]
    tiles = op("Concat", *(op("Reshape", part, [0, 0, 0, -1]) for part in parts), axis=-1)
    tiles = op("Reshape", tiles, [0, 0, output[0] * rows, -1])
    op("Conv", tiles, weights, *filter(None, [bias]), group=layer.group, strides=layer.kernel)
    spelling.finish()
    return epilogue(g, y)


def _static_sizes(g: Builder, x: str) -> list[int]:
    """The batch may vary."""
    require(len({shape[2:] for shape in g.shapes(x)}) == 1 and not g.in_loop)
    return list(g.shapes(x)[0][2:])


def _near_miss(
    g: Builder, offset: str, shape: list[int], may_stretch: bool = False
) -> tuple[str, np.ndarray, np.ndarray]:
    """Returns `offset * gain + shift`, the shift and the gain. Only an output outlives the pruning."""
    shift, gain = np.zeros(shape), np.ones(shape)
    if len(g.scopes) > 1 or g.chance(0.7):
        return offset, shift, gain
    (gain if may_stretch and g.chance(0.5) else shift).flat[g.random.randrange(shape[0])] += g.pick(
        1, 0.25, -0.5
    )
    stretched = g.op("Mul", offset, g.constant(gain, may_be_fed=False))
    g.outputs.append(g.op("Add", stretched, g.constant(shift, may_be_fed=False)))
    return g.outputs[-1], shift, gain
