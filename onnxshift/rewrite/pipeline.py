"""Runs the families of rewrites over a model, and finishes it for saving: with bodies, or in standard ops."""

import dataclasses
from collections.abc import Callable
from typing import Literal

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedOpsetsPass

from onnxshift import opset
from onnxshift.census import is_unknown
from onnxshift.errors import OnnxShiftError
from onnxshift.graph import protos
from onnxshift.graph.load import ModelSource, load_model
from onnxshift.graph.parse import Parsed
from onnxshift.graph.read import is_op, label
from onnxshift.graph.save import to_proto
from onnxshift.report import Refusal, Report
from onnxshift.rewrite import (
    alias_free,
    attention_nodes,
    blur,
    conv_blur_pool,
    cpu,
    deform_conv,
    dialects,
    fold,
    layout,
    openmmlab,
    spelled_out,
    upsample,
)
from onnxshift.rewrite.journal import Journal
from onnxshift.rewrite.lowering import lower_ir
from onnxshift.rewrite.lowering.tailoring import embedder
from onnxshift.rewrite.prepare import lost_layers, prepare
from onnxshift.rewrite.quantized import blur as quantized_blur
from onnxshift.spec.dialects import full_name

Target = Literal["cpu"]
# Each turns one kind of graph into our deformable nodes.
_FAMILIES = (dialects.apply, openmmlab.apply, attention_nodes.apply, spelled_out.apply, deform_conv.apply)
_STANDARD_DOMAINS = ("", "ai.onnx.ml")
_NESTED = "a graph around or inside its own has this op too, and ONNX Runtime would mix up the two bodies"
_UNDONE = "The file was made for the CPU. With no target, its convolutions and layouts are ordinary again."


def optimize(model: ModelSource, target: Target | None = None) -> onnx.ModelProto:
    """Returns the model with its blurs and deformable layers as `ai.onnxshift` nodes.

    With `target="cpu"`, it also takes over the 3x3 convolutions and chooses layouts. That is faster on any
    CPU, and slower on a GPU.
    """
    optimized, _, embed = _rewrite(model, target)
    if optimized is None:
        # A trip through the IR adds value_info, so the caller's own message is handed back where it is whole.
        parsed = Parsed(model)
        has_ours = any(node.domain == opset.DOMAIN for node in protos.all_nodes(parsed.look()))
        if not has_ours and not any(map(protos.is_external, protos.all_tensors(parsed.look()))):
            return parsed.take()
        optimized = load_model(parsed)
    return to_proto(embed(optimized))


def optimize_with_report(source: ModelSource, target: Target | None = None) -> tuple[ir.Model, Report]:
    """Loads, optimizes and embeds the function bodies. A model with nothing to fuse comes back as it was."""
    optimized, report, embed = _rewrite(source, target)
    return embed(optimized or load_model(source)), report


def _rewrite(
    source: ModelSource, target: Target | None
) -> tuple[ir.Model | None, Report, Callable[[ir.Model], ir.Model]]:
    """Returns the model unless the source is as good, the report, and what gives either one its bodies."""
    if target not in (None, "cpu"):
        raise OnnxShiftError(f"expected the target 'cpu' or none, got {target!r}")
    model = load_model(source)
    embed, custom, convs = embedder(model), _unknown_ops(model), _count_conv3x3(model)
    journal = _fuse(model)
    if target:
        cpu.apply(model, journal)
    nested = opset.nested_nodes(model)
    refusals = [Refusal(label(node), node.op_type, _NESTED) for node in nested]
    if nested:  # With the library, the file must run on a runtime that has no DeformConv.
        lower_ir(model, deform_conv=False, nodes=nested)
    if is_undone := not target and _count_conv3x3(model) < convs:
        model.functions.clear()
        RemoveUnusedOpsetsPass()(model)
    report = journal.report(model, _UNDONE if is_undone else None)
    is_changed = is_undone or report.fused or _unknown_ops(model) != custom or lost_layers(model)
    is_kept = is_changed or (target and opset.has_our_nodes(model))
    return model if is_kept else None, dataclasses.replace(report, declined=report.declined + refusals), embed


def optimize_ir(model: ir.Model, *, fuse_blocked: bool = False, fuse_convs: bool = True) -> Report:
    """Rewrites the model in place. Its nodes still need `opset.complete` or `opset.embed`.

    `fuse_blocked` takes even the blurs that the runtime's blocked layout suits. Without `fuse_convs`,
    no ConvBlurPool is made, and quantized convolutions stay as they are.
    """
    return _fuse(model, fuse_blocked, fuse_convs, fuse_quantized=fuse_convs).report(model)


def lower(model: ModelSource, deform_conv: bool = True, *, slice_pads: bool = False) -> onnx.ModelProto:
    """Returns the model in standard ops only, with no functions and no custom domain.

    It takes whatever `optimize` takes. Without `deform_conv`, GridSample and MatMul stand in for DeformConv.
    With `slice_pads`, Slice and Concat stand in for every reflect or wrap Pad.
    """
    return to_proto(load_lowered(model, deform_conv, slice_pads=slice_pads))


def load_lowered(source: ModelSource, deform_conv: bool = True, *, slice_pads: bool = False) -> ir.Model:
    """`lower`, with large weights left on disk."""
    model = load_model(source)
    journal = _fuse(model, fuse_quantized=False)
    lower_ir(model, deform_conv, slice_pads=slice_pads)
    left = [
        node
        for node in model.graph.all_nodes()
        if node.domain not in _STANDARD_DOMAINS
        or is_unknown(node.domain, node.op_type)
        or (is_op(node, "DeformConv") and not deform_conv)
    ]
    if left:
        names = ", ".join(sorted({full_name(node.domain, node.op_type) for node in left}))
        reasons = journal.report(model).explain({node.op_type for node in left})
        raise OnnxShiftError(f"cannot lower {names}. {reasons}".strip())
    return model


def _fuse(
    model: ir.Model, fuse_blocked: bool = False, fuse_convs: bool = True, fuse_quantized: bool = True
) -> Journal:
    journal = Journal()
    prepare(model)
    domains = _domains(model)
    for family in _FAMILIES:
        family(model, journal)
    for domain in domains - _domains(model) - {""}:
        model.opset_imports.pop(domain, None)
    upsample.apply(model, journal)
    blur.apply(model, journal, fuse_blocked)
    alias_free.apply(model, journal)
    if fuse_quantized:
        quantized_blur.apply(model, journal)
    if fuse_convs:
        conv_blur_pool.apply(model, journal)
    # A batch norm may lie on either side of the Transpose that follows a blur.
    for finish in (fold.apply, layout.apply, fold.apply):
        finish(model, journal)
    return journal


def _unknown_ops(model: ir.Model) -> set[tuple[str, str]]:
    """Inlining does not change these: a call of the model's own function counts as the ops in it."""
    graphs = (model.graph, *(function.graph for function in model.functions.values()))
    ops = {(node.domain, node.op_type) for graph in graphs for node in graph.all_nodes()}
    return {op for op in ops if is_unknown(*op)} - {key[:2] for key in model.functions}


def _count_conv3x3(model: ir.Model) -> int:
    return sum(is_op(node, "Conv3x3", domain=opset.DOMAIN) for node in model.graph.all_nodes())


def _domains(model: ir.Model) -> set[str]:
    return {node.domain for node in model.graph.all_nodes()}
