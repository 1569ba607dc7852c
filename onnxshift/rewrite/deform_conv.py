"""Standard DeformConv, including the files that exporters get wrong."""

import math

import onnx_ir as ir

from onnxshift.errors import Declined
from onnxshift.graph.constants import constant
from onnxshift.graph.edit import replace_node
from onnxshift.graph.read import attribute, dtype_of, input_at, producer, static_dim, static_shape
from onnxshift.graph.window import read_window
from onnxshift.rewrite.journal import Journal, rewrite_each
from onnxshift.rewrite.limits import require_supported, without_zeros
from onnxshift.spec import DOMAIN
from onnxshift.spec.deform_conv import MAX_PIXELS

_ATTRIBUTES = {"auto_pad", "dilations", "group", "kernel_shape", "offset_group", "pads", "strides"}


def apply(model: ir.Model, journal: Journal) -> None:
    """Rewrites each DeformConv. The opset is not asked: torch writes the node below opset 19 too."""
    rewrite_each(model, journal, _rewrite, "DeformConv")


def _rewrite(node: ir.Node, journal: Journal) -> None:
    x, weight, offset, bias, mask = (input_at(node, index) for index in range(5))
    if x is None or weight is None or offset is None:
        raise Declined("it lacks a required input")
    if foreign := sorted(set(node.attributes) - _ATTRIBUTES):
        raise Declined(f"it is not ONNX's DeformConv, which has no attribute {foreign[0]!r}")
    if _stands_for_no_mask(mask):
        mask = None
    kernel = _kernel_shape(node)
    is_sized = None not in kernel
    window = read_window(node, kernel if is_sized else [1] * len(kernel))
    rank, dtype = window.rank, dtype_of(node)
    require_supported(dtype, window.kernel, window.strides + window.dilations + window.pads, x)
    if math.prod((static_dim(x, 2 + axis) or 1) + 4 for axis in range(rank)) > MAX_PIXELS:
        raise Declined("an image has 2^31 pixels or more")

    bias = without_zeros(bias, static_dim(weight, 0))
    attributes = {
        "strides": window.strides,
        "dilations": window.dilations,
        "pads": window.pads,
        "group": attribute(node, "group", 1),
        "offset_group": attribute(
            node, "offset_group", _implied_offset_group(offset, mask, window.kernel) if is_sized else 1
        ),
    }
    journal.fuse(
        replace_node(node, "DeformConv", [x, weight, offset, bias, mask], attributes, DOMAIN), "DeformConv"
    )


def _stands_for_no_mask(mask: ir.Value | None) -> bool:
    """torchvision passes zeros of `[N, 1]`, or `[N, 0]` in older releases. No real mask has that rank."""
    if (static_shape(mask) or ())[1:] not in ((0,), (1,)):
        return False
    while constant(mask) is None and (copy := producer(mask, "Cast", "Expand", "Identity")):
        mask = copy.inputs[0]
    if fill := producer(mask, "ConstantOfShape"):
        return "value" not in fill.attributes or not attribute(fill, "value").numpy().any()
    return (values := constant(mask)) is not None and not values.any()


def _kernel_shape(node: ir.Node) -> list[int | None]:
    ranks = {len(attribute(node, name, ())) for name in ("strides", "dilations", "kernel_shape")} - {0}
    ranks |= {len(attribute(node, "pads", ())) // 2} - {0}
    ranks |= {
        len(value.shape) - 2 for value in node.inputs[:2] if value is not None and value.shape is not None
    }
    if ranks not in ({1}, {2}, {3}):
        raise Declined("it is not clearly 1-D, 2-D or 3-D")
    sizes = [static_dim(node.inputs[1], 2 + axis) for axis in range(ranks.pop())]
    return attribute(node, "kernel_shape") or sizes if None in sizes else sizes


def _implied_offset_group(offset: ir.Value, mask: ir.Value | None, kernel: list[int]) -> int:
    """Paddle2ONNX drops `offset_group`. In a valid node that omits it, the depths imply the default, 1."""
    taps = math.prod(kernel)
    for depth, per_group in ((static_dim(offset, 1), taps * len(kernel)), (static_dim(mask, 1), taps)):
        if depth and depth % per_group == 0:
            return depth // per_group
    return 1
