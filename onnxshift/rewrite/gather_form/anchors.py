"""Finds the parts of a Gather-form layer that every tool leaves in place, and reads its sizes from them."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxshift.errors import Declined
from onnxshift.graph.constants import constant, require_constant
from onnxshift.graph.read import attribute, input_at, is_op, producer, static_dim
from onnxshift.graph.window import read_pad, read_window

VIEWS = ("Reshape", "Transpose", "Identity", "Cast")
_GATHERS = ("GatherND", "GatherElements")
_INDEXING = (*VIEWS, "Add", "Clip", "Concat", "Expand", "Mul", "Slice")
# A layer has about 70 nodes. The bound keeps the work linear in the graph.
MAX_NODES = 200
# Stands for a batch size that only the run decides. It is prime, and no real axis is as long.
ANY_BATCH = 2**61 - 1


@dataclass(frozen=True)
class Anchors:
    """What a layer claims to be. `proof` holds each of its nodes to the claim."""

    conv: ir.Node
    pad: ir.Node  # Pads the image.
    position: ir.Node  # Adds the offsets to the base grid.
    modulation: ir.Node | None  # Multiplies the samples by the mask.
    offset: ir.Value  # [batch, offset groups, taps, 2, output rows, output columns]
    mask: ir.Value | None
    grid: np.ndarray
    pads: list[int]  # top, left, bottom, right
    batch: int
    channels: int
    offset_group: int
    kernel: list[int]
    output: list[int]


def find(conv: ir.Node) -> Anchors | None:
    """Returns None unless the Conv reads pixels that were gathered at floored positions."""
    gather = _gather_before(conv.inputs[0])
    floor = gather and _nearest(input_at(gather, 1), ("Floor",), _INDEXING)
    if gather is None or floor is None:
        return None
    pad = _nearest(gather.inputs[0], ("Pad",), VIEWS)
    position = _nearest(floor.inputs[0], ("Add",), VIEWS)
    if pad is None:
        raise Declined("it gathers from an image that is not padded")
    if position is None or len(position.inputs) != 2:
        raise Declined("its positions are not a base grid plus offsets")

    base, offset = position.inputs
    if constant(base) is None and (constant(offset) is not None or producer(offset, "Reshape") is None):
        base, offset = offset, base
    grid = require_constant(base, "the base grid")
    shape = reshaped_to(offset, "the offsets")
    if offset is None or len(shape) != 6 or min(shape[1:]) < 1:
        raise Declined("its offsets are not [batch, group, tap, 2, row, column]")

    depth, rows, columns = (static_dim(input_at(conv, 1), at) for at in (1, 2, 3))
    if not (depth and rows and columns):
        raise Declined("the shape of its weights is not known")
    _require_patchwise(conv, [rows, columns])
    modulation = _nearest(conv.inputs[0], ("Mul",), VIEWS)
    masks = [value for value in modulation.inputs if not _gather_before(value)] if modulation else []
    return Anchors(
        conv=conv,
        pad=pad,
        position=position,
        modulation=modulation if masks else None,
        offset=offset,
        mask=masks[0] if masks else None,
        grid=grid,
        pads=_zero_border(pad),
        batch=shape[0] if shape[0] > 0 else static_dim(pad.inputs[0], 0) or ANY_BATCH,
        channels=depth * attribute(conv, "group", 1),
        offset_group=shape[1],
        kernel=[rows, columns],
        output=shape[4:],
    )


def reshaped_to(value: ir.Value | None, what: str) -> list[int]:
    """The shape of the offsets or the mask, as the layer reads them. A dynamic batch is -1."""
    if value is not None and value.shape is not None:
        sizes = [static_dim(value, at) or -1 for at in range(len(value.shape))]
        if -1 not in sizes[1:]:
            return sizes
    reshape = producer(value, "Reshape")
    target = input_at(reshape, 1) if reshape else None
    return require_constant(target, f"the shape of {what}").ravel().tolist()


def _gather_before(value: ir.Value | None) -> ir.Node | None:
    return _nearest(value, _GATHERS, (*VIEWS, "Mul", "Sum"))


def _nearest(value: ir.Value | None, wanted: tuple[str, ...], through: tuple[str, ...]) -> ir.Node | None:
    """Searches upstream, breadth first."""
    queue = [value]
    for value in queue:
        node = producer(value, *wanted, *through)
        if node is not None and node.inputs:
            if is_op(node, *wanted):
                return node
            if len(queue) < MAX_NODES:
                queue += [operand for operand in node.inputs if operand not in queue]
    return None


def _require_patchwise(conv: ir.Node, kernel: list[int]) -> None:
    window = read_window(conv)
    # With strides equal to the kernel, SAME adds nothing.
    if window.strides != kernel or max(window.dilations) > 1 or (any(window.pads) and not window.same):
        raise Declined("its Conv does not step from one whole patch to the next")


def _zero_border(pad: ir.Node) -> list[int]:
    padding = read_pad(pad, [2, 3])
    if padding.border != "zero":
        raise Declined("the image is not padded with zeros")
    if padding.sides.min() < 1:  # Clipped indices must land on a zero.
        raise Declined("the image is not padded on each of its four sides")
    return padding.sides.ravel().tolist()
