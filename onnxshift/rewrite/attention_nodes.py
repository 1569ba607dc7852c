"""mmdeploy's and TensorRT's nodes for deformable attention. Stock ONNX Runtime loads neither."""

import functools
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxshift.errors import Declined
from onnxshift.graph.build import Builder, Operand
from onnxshift.graph.constants import constant
from onnxshift.graph.edit import replace_value, take_over
from onnxshift.graph.inference import Described
from onnxshift.graph.read import FLOATS, dtype_of, static_dim, static_shape
from onnxshift.rewrite.journal import Journal, rewrite_each
from onnxshift.rewrite.limits import declining, require_supported
from onnxshift.spec import DOMAIN, DeformAttention
from onnxshift.spec.dialects import ATTENTION_DIALECTS, IGNORED, AttentionDialect, attention_dialect_of
from onnxshift.spec.op import Shape, product

_INTEGERS = (ir.DataType.INT64, ir.DataType.INT32)


def apply(model: ir.Model, journal: Journal) -> None:
    """Rewrites each node."""
    for dialect in ATTENTION_DIALECTS:
        for domain in dialect.domains:
            rewrite_each(model, journal, functools.partial(_rewrite, dialect), dialect.op_type, domain=domain)


def describe(node: ir.Node) -> list[Described] | None:
    """The type and shape of a node's output."""
    if (dialect := attention_dialect_of(node.domain, node.op_type)) is None:
        return None
    value, _, _, locations, _ = _inputs(node)
    batch, _, heads, width = value.shape or [None] * 4
    queries = locations.shape[1] if locations.shape else None
    channels = (
        [heads, width] if dialect.keeps_heads else [product(static_dim(value, 2), static_dim(value, 3))]
    )
    dtype = dtype_of(node)
    return [(ir.TensorType(dtype) if dtype else None, ir.Shape([batch, queries, *channels]))]


def _rewrite(dialect: AttentionDialect, node: ir.Node, journal: Journal) -> None:
    value, shapes, starts, locations, weights = _inputs(node)
    dtype = dtype_of(node)
    require_supported(dtype)
    levels = static_dim(locations, 3) or static_dim(weights, 3)
    each = static_dim(locations, 4) or static_dim(weights, 4)
    points = product(levels, each)

    def merged(x: ir.Value) -> Shape | None:
        shape = static_shape(x)
        return shape and (*shape[:3], product(*shape[3:5]), *shape[5:])

    attributes = {"points": [each] * levels if levels and each else [0]}
    known = static_shape(value) or (None,) * 4
    with declining():
        spec = DeformAttention.create(attributes)
        spec.output_shape(
            known, static_shape(shapes), merged(locations), merged(weights), static_shape(starts), None, None
        )
        if (sizes := constant(shapes)) is not None and (firsts := constant(starts)) is not None:
            spec.levels(sizes.astype(np.int64), firsts.astype(np.int64), known[1])

    build = Builder(node)

    def cast(x: ir.Value, to: Any) -> Operand:
        if x.dtype == to:
            return x
        fixed = constant(x)
        return build.op("Cast", x, to=to) if fixed is None else fixed.astype(to.numpy())

    inputs = [
        value,
        cast(shapes, ir.DataType.INT64),
        build.op("Reshape", cast(locations, dtype), [0, 0, 0, points or -1, 2]),
        build.op("Reshape", cast(weights, dtype), [0, 0, 0, points or -1]),
        cast(starts, ir.DataType.INT64),
    ]
    fused = build.node("DeformAttention", inputs, attributes, DOMAIN)
    take_over(fused, node)
    y, old = fused.outputs[0], node.outputs[0]
    if dialect.keeps_heads:
        y.type = old.type
        y.shape = old.shape and ir.Shape([*old.shape[:2], product(*known[2:])])
        sizes_of_heads: Operand = [0, 0, *filter(None, known[2:])]
        if None in known[2:]:
            last = build.op("Gather", build.op("Shape", value), [2, 3])
            sizes_of_heads = build.op("Concat", [0, 0], last, axis=0)
        y = build.op("Reshape", y, sizes_of_heads)
    replace_value(old, y)
    journal.fuse(fused, dialect.op_type)


def _inputs(node: ir.Node) -> list[ir.Value]:
    """Other plugins have taken these names for other inputs, such as reference points in third place."""
    values = [value for value in node.inputs if value is not None]
    if len(values) != 5 or len(node.inputs) != 5 or len(node.outputs) != 1:
        raise Declined(f"it does not have the five inputs and the output of {node.op_type}")
    expected = {
        "value": (4, FLOATS),
        "spatial_shapes": (2, _INTEGERS),
        "level_start_index": (1, _INTEGERS),
        "sampling_locations": (6, FLOATS),
        "attention_weights": (5, FLOATS),
    }
    for value, (name, (rank, types)) in zip(values, expected.items(), strict=True):
        if value.dtype not in (None, *types) or (value.shape is not None and len(value.shape) != rank):
            raise Declined(
                f"its {name} is not {'an integer' if types is _INTEGERS else 'a float'} tensor of rank {rank}"
            )
    for name, attribute in node.attributes.items():
        if name not in IGNORED and attribute.type != ir.AttributeType.STRING:
            raise Declined(f"it has the unknown attribute {name}")
    return values
