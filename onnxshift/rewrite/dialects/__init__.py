"""Turns each custom node in the table of `spec.dialects` into DeformConv. Stock ONNX Runtime loads none."""

import functools

import numpy as np
import onnx_ir as ir

from onnxshift.graph.build import Builder
from onnxshift.graph.edit import replace_node
from onnxshift.graph.inference import Described
from onnxshift.graph.read import dtype_of, static_dim
from onnxshift.graph.sizes import Sizes, slid_over
from onnxshift.graph.upgrade import PLAIN_OPSET, raise_opset
from onnxshift.graph.window import ENDLESS
from onnxshift.rewrite.dialects.layer import Layer, read_layer
from onnxshift.rewrite.journal import Journal, rewrite_each
from onnxshift.rewrite.limits import without_zeros
from onnxshift.rewrite.sizes import OurSizes
from onnxshift.spec import DOMAIN
from onnxshift.spec.dialects import Dialect, dialect_of


def apply(model: ir.Model, journal: Journal) -> None:
    """Rewrites each node."""
    sizes = OurSizes(model)
    for domain, op_type in dict.fromkeys((node.domain, node.op_type) for node in model.graph.all_nodes()):
        if dialect := dialect_of(domain, op_type):
            rewrite = functools.partial(_rewrite, model, sizes, dialect)
            rewrite_each(model, journal, rewrite, op_type, domain=domain)


def describe(node: ir.Node) -> list[Described] | None:
    """The type and shape of a node's output."""
    if (dialect := dialect_of(node.domain, node.op_type)) is None:
        return None
    layer = read_layer(node, dialect)
    x, shape = layer.tensors["x"], ir.Shape(layer.output)
    if x.shape and shape.is_unknown_dim(0):
        shape[0] = x.shape[0]
    dtype = dtype_of(node)
    return [(ir.TensorType(dtype) if dtype else None, shape)]


def _rewrite(model: ir.Model, sizes: Sizes, dialect: Dialect, node: ir.Node, journal: Journal) -> None:
    layer = read_layer(node, dialect)
    x, weight, offset, bias, mask = map(layer.tensors.get, ("x", "weight", "offset", "bias", "mask"))
    build = Builder(node)
    if packed := layer.tensors.get("offset_logits"):
        assert layer.samples is not None
        raise_opset(model, PLAIN_OPSET)
        offset = build.op("Slice", packed, [0], [2 * layer.samples], [1])
        mask = build.op("Sigmoid", build.op("Slice", packed, [2 * layer.samples], [ENDLESS], [1]))
    elif dialect.reads_flat:
        offset, mask = (
            field if _is_output_sized(sizes, layer, field) else _read_flat(model, build, layer, field, depth)
            for field, depth in ((offset, 2), (mask, 1))
        )
    inputs = [x, weight, offset, without_zeros(bias, static_dim(weight, 0)), mask]
    journal.fuse(replace_node(node, "DeformConv", inputs, layer.attributes, DOMAIN), node.op_type)


def _is_output_sized(sizes: Sizes, layer: Layer, field: ir.Value | None) -> bool:
    image, own = (sizes.shape(value) or () for value in (layer.tensors["x"], field))
    return (
        len(image) == 4 and layer.window is not None and list(own[2:]) == slid_over(image[2:], layer.window)
    )


def _read_flat(
    model: ir.Model, build: Builder, layer: Layer, field: ir.Value | None, depth: int
) -> ir.Value | None:
    """mmcv indexes an image's offsets and mask by the output's sizes, whatever their own. That is no crop."""
    x, window = layer.tensors["x"], layer.window
    if field is None or window is None or layer.samples is None:
        return field
    raise_opset(model, PLAIN_OPSET)
    op, channels = build.op, depth * layer.samples
    if None in layer.output[2:]:
        shifts, strides = zip(*map(window.size_rule, (0, 1)), strict=True)
        sizes = op("Div", op("Add", op("Slice", op("Shape", x), [2], [4]), shifts), strides)
        count = op("Mul", op("ReduceProd", sizes), [channels])
        shape = op("Concat", [0, channels], sizes, axis=0)
    else:
        dims = np.array([0, channels, *layer.output[2:]], np.int64)
        count, shape = build.constant(dims[1:].prod(keepdims=True)), build.constant(dims)
    return op("Reshape", op("Slice", op("Flatten", field, axis=1), [0], count, [1]), shape)
