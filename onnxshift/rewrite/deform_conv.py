"""Standard DeformConv, including the files that exporters get wrong."""

import math

import onnx_ir as ir

from onnxshift.opset._nodes import dtype_of
from onnxshift.reference._deform_conv import MAX_PIXELS
from onnxshift.rewrite.constants import static_dim, without_zeros
from onnxshift.rewrite.graph import attribute, input_at, replace_node, require_supported, rewrite_each
from onnxshift.rewrite.report import Declined, Report


def apply(model: ir.Model, report: Report) -> None:
    """Rewrites each DeformConv. The opset is not asked: torch writes the node below opset 19 too."""
    rewrite_each(model, report, _rewrite, "DeformConv")


def _rewrite(node: ir.Node, report: Report) -> None:
    x, weight, offset, bias, mask = (input_at(node, index) for index in range(5))
    if x is None or weight is None or offset is None:
        raise Declined("it lacks a required input")
    rank = _spatial_rank(node)
    strides = attribute(node, "strides", [1] * rank)
    dilations = attribute(node, "dilations", [1] * rank)
    pads = attribute(node, "pads", [0] * 2 * rank)
    kernel = _kernel_shape(node, rank)

    dtype = dtype_of(node)
    require_supported(dtype, kernel or (), strides + dilations + pads, x)
    if min(pads) < 0:
        raise Declined("a pad is negative")
    if math.prod((static_dim(x, 2 + axis) or 1) + 4 for axis in range(rank)) > MAX_PIXELS:
        raise Declined("an image has 2^31 pixels or more")

    bias = without_zeros(bias, static_dim(weight, 0))
    attributes = {
        "strides": strides,
        "dilations": dilations,
        "pads": pads,
        "group": attribute(node, "group", 1),
        "offset_group": attribute(node, "offset_group", _implied_offset_group(offset, mask, kernel)),
    }
    fused = replace_node(node, "DeformConv", [x, weight, offset, bias, mask], attributes)
    assert dtype is not None
    fused.outputs[0].dtype = dtype  # Below opset 19, onnx infers nothing for the node.
    report.fuse(fused, "DeformConv")


def _spatial_rank(node: ir.Node) -> int:
    ranks = {len(attribute(node, name, ())) for name in ("strides", "dilations", "kernel_shape")} - {0}
    ranks |= {len(attribute(node, "pads", ())) // 2} - {0}
    ranks |= {
        len(value.shape) - 2 for value in node.inputs[:2] if value is not None and value.shape is not None
    }
    if ranks not in ({1}, {2}, {3}):
        raise Declined("it is not clearly 1-D, 2-D or 3-D")
    return ranks.pop()


def _kernel_shape(node: ir.Node, rank: int) -> list[int] | None:
    sizes = [size for axis in range(rank) if (size := static_dim(node.inputs[1], 2 + axis)) is not None]
    stated = attribute(node, "kernel_shape")
    if len(sizes) < rank:
        return stated
    if stated not in (None, sizes):
        raise Declined("kernel_shape disagrees with the weights")
    return sizes


def _implied_offset_group(offset: ir.Value, mask: ir.Value | None, kernel: list[int] | None) -> int:
    """Paddle2ONNX drops `offset_group`. In a valid node that omits it, the depths imply the default, 1."""
    if kernel is not None:
        taps = math.prod(kernel)
        for depth, per_group in ((static_dim(offset, 1), taps * len(kernel)), (static_dim(mask, 1), taps)):
            if depth and depth % per_group == 0:
                return depth // per_group
    return 1
