"""Finds the parts of a gathering layer that every tool leaves in place, and reads its sizes from them."""

from dataclasses import dataclass

import onnx_ir as ir

from onnxshift.errors import Declined
from onnxshift.graph.formula import Size
from onnxshift.graph.read import attribute, input_at, is_op, producer, static_dim
from onnxshift.graph.runtime_ops import FUSED_DOMAIN
from onnxshift.graph.sizes import Shape, Sizes
from onnxshift.graph.window import read_pad, read_window
from onnxshift.rewrite.spelled_out.search import first_readers, nearest
from onnxshift.rewrite.spelled_out.trials import follows_from_sizes
from onnxshift.rewrite.spelled_out.views import VIEWS

_GATHERS = ("GatherND", "GatherElements")
_QUANTIZING = ("DequantizeLinear", "DynamicQuantizeLinear", "QuantizeLinear")
_REGROUPING = (*VIEWS, *_QUANTIZING, "Concat", "Slice", "Split")
_INDEXING = (*_REGROUPING, "Add", "Clip", "Expand", "Max", "Min", "Mul", "Tile")
_BLENDING = (*_REGROUPING, "Add", "Mul", "Sum")
_QUANTIZED_CONVOLUTIONS = ("ConvInteger", "QLinearConv")
_CONVOLUTIONS = ("Conv", "FusedConv", *_QUANTIZED_CONVOLUTIONS)
_PRODUCTS = ("Einsum", "Gemm", "MatMul")


@dataclass(frozen=True)
class Anchors:
    """What a layer claims to be. `gather_proof` holds each of its nodes to the claim."""

    conv: ir.Node
    pad: ir.Node  # Pads the image.
    position: ir.Node  # Adds the offsets to the base grid.
    modulation: ir.Node | None  # Multiplies the samples by the mask.
    base: ir.Value
    offset: ir.Value
    mask: ir.Value | None
    # The offsets are [batch, every dy and then every dx, rows, columns], and otherwise
    # [batch, offset groups, taps, 2, rows, columns].
    in_halves: bool
    pads: list[int]  # top, left, bottom, right
    batch: Size
    channels: int
    offset_group: int
    kernel: list[int]
    output: Shape


def readers(model: ir.Model) -> dict[ir.Node, ir.Node]:
    """Maps each node that weights pixels which were gathered at floored positions to one such gather."""
    found: dict[ir.Node, list[ir.Node]] = {}
    for gather in model.graph.all_nodes():
        if is_op(gather, *_GATHERS) and _floor_before(gather):
            for reader in _weighing(gather):
                found.setdefault(reader, []).append(gather)
    return {reader: gathers[0] for reader, gathers in found.items() if len(gathers) > 1}


def find(sizes: Sizes, conv: ir.Node, gather: ir.Node) -> Anchors:
    """Takes one entry of `readers`."""
    _require_float_conv(conv)
    floor = _floor_before(gather)
    pad = nearest(gather.inputs[0], ("Pad",), VIEWS)
    position = floor and nearest(floor.inputs[0], ("Add",), VIEWS)
    if pad is None:
        raise Declined("it gathers from an image that is not padded")
    base, offset = position.inputs if position is not None and len(position.inputs) == 2 else (None, None)
    if position is None or base is None or offset is None:
        raise Declined("its positions are not a base grid plus offsets")
    if follows_from_sizes(offset) and (not follows_from_sizes(base) or producer(base, "Reshape")):
        base, offset = offset, base

    depth, rows, columns = (static_dim(input_at(conv, 1), at) for at in (1, 2, 3))
    if not (depth and rows and columns):
        raise Declined("the shape of its weights is not known")
    if (shape := sizes.shape(offset)) is None:
        raise Declined("the shape of its offsets is not known")
    in_halves = len(shape) == 4 and shape[1] == 2 * rows * columns
    groups = 1 if in_halves else shape[1] if len(shape) == 6 else None
    if not isinstance(groups, int) or 0 in shape:
        raise Declined("its offsets do not have one pair for each tap and output pixel")
    _require_patchwise(conv, [rows, columns])
    modulation = nearest(conv.inputs[0], ("Mul",), _REGROUPING)
    masks = [x for x in modulation.inputs if not nearest(x, _GATHERS, _BLENDING)] if modulation else []
    batch = (sizes.shape(pad.inputs[0]) or shape)[0]
    return Anchors(
        conv=conv,
        pad=pad,
        position=position,
        modulation=modulation if masks else None,
        base=base,
        offset=offset,
        mask=masks[0] if masks else None,
        in_halves=in_halves,
        pads=_zero_border(pad),
        batch=shape[0] if isinstance(shape[0], int) else batch,
        channels=depth * attribute(conv, "group", 1),
        offset_group=groups,
        kernel=[rows, columns],
        output=shape[-2:],
    )


def _floor_before(gather: ir.Node) -> ir.Node | None:
    return nearest(input_at(gather, 1), ("Floor",), _INDEXING)


def _weighing(gather: ir.Node) -> list[ir.Node]:
    if direct := first_readers(gather, _weighs, lambda node: is_op(node, *_BLENDING)):
        return direct
    # A Conv that steps over whole patches marks the layer, whatever lies between.
    others = first_readers(gather, _weighs, lambda node: not is_op(node, "Shape"))
    return list(filter(_has_patch_strides, others))


def _weighs(node: ir.Node) -> bool:
    return node.op_type in _CONVOLUTIONS + _PRODUCTS


def _has_patch_strides(node: ir.Node) -> bool:
    weight = input_at(node, 3 if node.op_type == "QLinearConv" else 1)
    kernel = [static_dim(weight, at) for at in (2, 3)]
    return attribute(node, "strides") == kernel != [1, 1]


def _require_float_conv(conv: ir.Node) -> None:
    if conv.op_type in _QUANTIZED_CONVOLUTIONS or any(producer(x, *_QUANTIZING) for x in conv.inputs):
        raise Declined("it is inside a quantized region")
    if conv.op_type in _PRODUCTS:
        raise Declined(f"its samples go to a {conv.op_type}, and not to a Conv over whole patches")
    if not is_op(conv, "Conv") and not is_op(conv, "FusedConv", domain=FUSED_DOMAIN):
        raise Declined("the runtime saved its Conv in one processor's layout: use the original file")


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
