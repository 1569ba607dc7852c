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
from onnxshift.graph.read import FLOATS, attribute, dtype_of, producer, static_dim, static_shape
from onnxshift.graph.sizes import Sizes
from onnxshift.rewrite.journal import Journal, rewrite_each
from onnxshift.rewrite.limits import declining, require_supported
from onnxshift.rewrite.sizes import OurSizes
from onnxshift.rewrite.spelled_out.attention.locations import Locations, cast, read
from onnxshift.rewrite.spelled_out.attention.tracing import uncast
from onnxshift.rewrite.spelled_out.axes import Index, Layout, axis
from onnxshift.spec import DOMAIN, DeformAttention
from onnxshift.spec.dialects import ATTENTION_DIALECTS, IGNORED, AttentionDialect, attention_dialect_of
from onnxshift.spec.op import product

_AXES = ("batch", "query", "head", "level", "point", "xy")
_INTEGERS = (ir.DataType.INT64, ir.DataType.INT32)


def apply(model: ir.Model, journal: Journal) -> None:
    """Rewrites each node."""
    sizes = OurSizes(model)
    for dialect in ATTENTION_DIALECTS:
        for domain in dialect.domains:
            rewrite = functools.partial(_rewrite, sizes, model.opset_imports.get("", 0), dialect)
            rewrite_each(model, journal, rewrite, dialect.op_type, domain=domain)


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


def _rewrite(sizes: Sizes, opset: int, dialect: AttentionDialect, node: ir.Node, journal: Journal) -> None:
    value, shapes, starts, locations, weights = _inputs(node)
    dtype = dtype_of(node)
    require_supported(dtype)
    assert dtype is not None
    levels, each = (static_dim(locations, at) or static_dim(weights, at) for at in (3, 4))
    points, counts = product(levels, each), [each] * levels if levels and each else [0]
    _require_valid(counts, value, shapes, starts, locations, weights)

    build, arithmetic = Builder(node), _arithmetic(sizes, opset, locations, weights)
    offsets, logits = arithmetic.offsets[0] if arithmetic else locations, _logits(build, weights, points)
    inputs = [
        value,
        _as_int64(build, shapes),
        build.op("Reshape", cast(build, offsets, dtype), [0, 0, 0, points or -1, 2]),
        build.op("Reshape", cast(build, logits or weights, dtype), [0, 0, 0, points or -1]),
        _as_int64(build, starts),
        *(arithmetic.operands(build, sizes, dtype) if arithmetic else ()),
    ]
    fused = build.node(
        "DeformAttention", inputs, {"points": counts, "softmax": int(logits is not None)}, DOMAIN
    )
    take_over(fused, node)
    y = fused.outputs[0]
    if dialect.keeps_heads:
        y.dtype, last = dtype, [static_dim(value, 2), static_dim(value, 3)]
        shape: Any = [0, 0, *last]
        if None in last:
            shape = build.op("Concat", [0, 0], build.op("Gather", build.op("Shape", value), [2, 3]), axis=0)
        y = build.op("Reshape", y, shape)
    replace_value(node.outputs[0], y)
    journal.fuse(fused, dialect.op_type)


def _require_valid(
    counts: list[int], value: ir.Value, shapes: ir.Value, starts: ir.Value, *of_points: ir.Value
) -> None:
    known = static_shape(value) or (None,) * 4
    merged = [s and (*s[:3], product(*s[3:5]), *s[5:]) for s in map(static_shape, of_points)]
    with declining():
        spec = DeformAttention.create({"points": counts})
        spec.output_shape(known, static_shape(shapes), *merged, static_shape(starts), None, None)
        if (sides := constant(shapes)) is not None and (firsts := constant(starts)) is not None:
            spec.levels(sides.astype(np.int64), firsts.astype(np.int64), known[1])


def _arithmetic(sizes: Sizes, opset: int, locations: ir.Value, weights: ir.Value) -> Locations | None:
    """The reference points and factors that the op can take in."""
    shape, checked = sizes.shape(locations), sizes.shape(weights)
    if shape is None or checked is None or not all(isinstance(size, int) for size in shape[2:]):
        return None
    layout = Layout.of([axis(Index(name, size)) for name, size in zip(_AXES, shape, strict=True)])
    found = read(sizes, (locations, layout), checked[:2])
    if opset < 13 and found.reference and len(sizes.shape(found.reference) or ()) < len(shape):
        return None  # It would be given its axes by the later form of Unsqueeze.
    # It reads GridSample's grid. Here a `2 * x - 1` is no change of coordinates, and must stay.
    return found if found.coordinates == "grid" else None


def _logits(build: Builder, weights: ir.Value, points: int | None) -> ir.Value | None:
    """In the shape of `weights`, the input of a Softmax over all the points of a head."""
    reshape = producer(uncast(weights), "Reshape")
    if reshape is None or reshape.inputs[0] is None:
        return None
    softmax = producer(uncast(reshape.inputs[0]), "Softmax")
    if softmax is None or (logits := softmax.inputs[0]) is None or not logits.shape:
        return None
    if (
        points is None
        or logits.shape[-1] != points
        or attribute(softmax, "axis") not in (-1, len(logits.shape) - 1)
    ):
        return None
    reshaped = build.op(
        "Reshape", logits, reshape.inputs[1], **{name: a.value for name, a in reshape.attributes.items()}
    )
    reshaped.type = logits.type
    return reshaped


def _as_int64(build: Builder, x: ir.Value) -> Operand:
    fixed = None if x.dtype == ir.DataType.INT64 else constant(x)
    return cast(build, x, ir.DataType.INT64) if fixed is None else fixed.astype(np.int64)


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
    for name, given in node.attributes.items():
        if name not in IGNORED and given.type != ir.AttributeType.STRING:
            raise Declined(f"it has the unknown attribute {name}")
    return values
