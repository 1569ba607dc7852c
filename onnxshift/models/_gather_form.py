"""Writes DeformConv in the Gather form, the way it reaches runtimes that lack the op."""

from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnxshift.errors import OnnxShiftError
from onnxshift.graph.build import Builder
from onnxshift.graph.edit import replace_value
from onnxshift.graph.load import ModelSource, load_model
from onnxshift.graph.read import attribute, input_at, is_op
from onnxshift.graph.save import to_proto
from onnxshift.graph.window import read_window
from onnxshift.rewrite.prepare import prepare


def gather_form(model: ModelSource, elements: bool = False) -> onnx.ModelProto:
    """Expands each standard 2-D DeformConv of a static model, as deform-conv2d-onnx-exporter lays it out.

    The corners are read with GatherND, or with GatherElements if `elements` is set.
    """
    editable = load_model(model)
    prepare(editable)
    for node in [node for node in editable.graph if is_op(node, "DeformConv")]:
        if not all(
            v is not None and v.shape and v.shape.is_static() and len(v.shape) == 4 for v in node.inputs[:3]
        ):
            raise OnnxShiftError("the Gather form needs 2-D layers of static shape")
        replace_value(node.outputs[0], _expand(node, elements))
    return to_proto(editable)


def _expand(node: ir.Node, elements: bool) -> ir.Value:
    op: Any = Builder(node).op
    inputs: list[Any] = [input_at(node, index) for index in range(5)]
    x, weight, offset, bias, mask = inputs
    (batch, channels, *size), kernel, output = x.shape, weight.shape[2:], offset.shape[2:]
    groups, taps, dtype = attribute(node, "offset_group", 1), int(np.prod(kernel)), x.dtype.numpy()
    pads = np.array((window := read_window(node)).pads)
    border = np.maximum(pads, 1)  # Clipped indices need a zero to land on.
    height, width = size + border[:2] + border[2:]

    strides, dilations = (np.reshape(steps, (2, 1, 1)) for steps in (window.strides, window.dilations))
    pixels = np.indices(output) * strides + (border - pads)[:2, None, None]
    grid = pixels + (np.indices(kernel) * dilations).reshape(2, taps).T[..., None, None]
    position = op(
        "Add", grid[None, None].astype(dtype), op("Reshape", offset, [batch, groups, taps, 2, *output])
    )
    floor = op("Floor", position)
    whole, fraction = op("Cast", floor, to=ir.DataType.INT64.value), op("Sub", position, floor)
    lines, shares = [], []
    for axis, last in enumerate((height - 1, width - 1)):
        line, share = (op("Slice", value, [axis], [axis + 1], [3]) for value in (whole, fraction))
        lines.append(
            [op("Clip", value, np.array(0), np.array(last)) for value in (line, op("Add", line, np.array(1)))]
        )
        shares.append([op("Sub", np.ones((), dtype), share), share])

    depth, samples = channels // groups, [batch, groups, 1, taps, *output]
    padded = op("Pad", x, [0, 0, *border[:2], 0, 0, *border[2:]])
    image = op("Reshape", padded, [batch, groups, depth, height, width])
    terms = []
    for row, column in np.ndindex(2, 2):
        flat = [batch, groups, 1, -1] if elements else [batch, groups, -1, 1]
        ys, xs = op("Reshape", lines[0][row], flat), op("Reshape", lines[1][column], flat)
        if elements:
            index = op("Expand", op("Add", op("Mul", ys, np.array(width)), xs), [batch, groups, depth, 1])
            corner = op("GatherElements", op("Reshape", image, [batch, groups, depth, -1]), index, axis=3)
        else:
            rows = op("Transpose", image, perm=[0, 1, 3, 4, 2])
            corner = op("GatherND", rows, op("Concat", ys, xs, axis=3), batch_dims=2)
            corner = op("Transpose", corner, perm=[0, 1, 3, 2])
        share = op("Reshape", op("Mul", shares[1][column], shares[0][row]), samples)
        terms.append(op("Mul", share, op("Reshape", corner, [batch, groups, depth, taps, *output])))
    blend = op("Sum", *terms)
    if mask is not None:
        blend = op("Mul", blend, op("Reshape", mask, samples))

    patches = op(
        "Transpose", op("Reshape", blend, [batch, channels, *kernel, *output]), perm=[0, 1, 4, 2, 5, 3]
    )
    tiles = op("Reshape", patches, [batch, channels, *np.multiply(output, kernel)])
    operands = [tiles, weight] if bias is None else [tiles, weight, bias]
    return op("Conv", *operands, group=attribute(node, "group", 1), kernel_shape=kernel, strides=kernel)
