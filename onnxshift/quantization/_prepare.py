"""Brings a model to the float32 form that is calibrated: our layers found, and batch norms folded."""

import contextlib
import difflib
import fnmatch
from collections.abc import Iterable

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from onnxshift import opset
from onnxshift.errors import Declined, OnnxShiftError
from onnxshift.graph.edit import replace_value
from onnxshift.graph.normalize import fix_names
from onnxshift.graph.read import attribute, is_op, label, producer, sole_consumer, static_dim, static_shape
from onnxshift.graph.upgrade import raise_opset
from onnxshift.quantization._half import widen
from onnxshift.quantization._selection import steering_nodes
from onnxshift.report import Report
from onnxshift.rewrite import optimize_ir
from onnxshift.rewrite.cpu import fields
from onnxshift.rewrite.fold import Affine
from onnxshift.rewrite.lowering.blur_pool import split_convolutions
from onnxshift.rewrite.quantized.rounding import PER_CHANNEL_OPSET
from onnxshift.spec import DOMAIN

_PARTS = "onnxshift.parts"  # In a merged Conv's `meta`: the names of those that it replaces.
_ROUNDS = ("QuantizeLinear", "DynamicQuantize", "QLinear", "Quantized")


def prepare(model: ir.Model) -> Report:
    """Rewrites the model in place. Every node then has a name of its own."""
    opset.normalize(model)
    if rounder := next((n for n in model.graph.all_nodes() if n.op_type.startswith(_ROUNDS)), None):
        raise OnnxShiftError(
            f"the model is quantized already, as its {rounder.op_type} {label(rounder)!r} shows: "
            "give the float model, or run this one in a session"
        )
    graph = model.graph
    graph.inputs[:] = [
        value for value in graph.inputs if not value.is_initializer()
    ]  # Weights are now fixed.
    report = optimize_ir(model, fuse_blocked=True, fuse_convs=False)
    split_convolutions(model)
    model.functions.clear()
    RemoveUnusedNodesPass()(model)
    widen(model)
    opset.infer_shapes(model)
    raise_opset(model, PER_CHANNEL_OPSET)
    for conv in [node for node in graph if is_op(node, "Conv")]:
        with contextlib.suppress(Declined):
            _fold_into(conv)
    _merge_fields(model)
    opset.complete(model)
    opset.infer_shapes(model)
    for node in graph:
        node.name = label(node)
    fix_names(graph)
    return report


def find_nodes(graph: ir.Graph, patterns: Iterable[str]) -> set[ir.Node]:
    """Each pattern is a node's name, or else has `*` and `?` as a shell does."""
    nodes = {name: node for node in graph for name in (str(node.name), *node.meta.get(_PARTS, ()))}
    found = set()
    for pattern in patterns:
        names = [pattern] if pattern in nodes else [n for n in nodes if fnmatch.fnmatchcase(n, pattern)]
        if not names:
            near = ", ".join(map(repr, difflib.get_close_matches(pattern, nodes)))
            raise OnnxShiftError(
                f"no node is named {pattern!r} once layers are fused with their padding, batch norm and "
                f"activation{f'; the nearest names are {near}' if near else ''}"
            )
        found |= {nodes[name] for name in names}
    return found


def _merge_fields(model: ir.Model) -> None:
    """One Conv then makes a layer's offsets and its mask, and answers to the name of either."""
    layers = [node for node in model.graph if is_op(node, "DeformConv", domain=DOMAIN)]
    parts = {node: sorted(label(n) for n in steering_nodes([node]) if is_op(n, "Conv")) for node in layers}
    fields.merge(model)
    for node in layers:
        if attribute(node, "mask_in_offset") and (merged := producer(node.inputs[2], "Conv")):
            merged.name, merged.meta[_PARTS] = "+".join(parts[node]), parts[node]


def _fold_into(conv: ir.Node) -> None:
    """Left apart, a batch norm would stay in float between two integer layers."""
    y, filters = conv.outputs[0], static_dim(conv.inputs[1], 0)
    if not filters or y.dtype != ir.DataType.FLOAT:
        return
    affine, rank = Affine.identity(filters), len(static_shape(conv.inputs[1]) or ())
    while (reader := sole_consumer(y)) is not None and (longer := affine.then(reader, y, 1, rank)):
        affine, y = longer, reader.outputs[0]
    if y is not conv.outputs[0]:
        affine.fold_into(conv, 1, 2, ir.DataType.FLOAT)
        replace_value(y, conv.outputs[0])
