"""Runs the families of rewrites over a model."""

import onnx
import onnx_ir as ir

from onnxshift import opset
from onnxshift._files import ModelSource, load_model, tensors, to_proto
from onnxshift._files.load import _parse
from onnxshift._screen import RUNTIME_DOMAINS
from onnxshift.opset._nodes import fix_names, has_our_nodes
from onnxshift.rewrite import blur, conv_blur_pool, deform_conv, fold, gather_form, layout, openmmlab
from onnxshift.rewrite.prepare import prepare
from onnxshift.rewrite.report import Report

# Each turns one kind of graph into our deformable nodes. The first also infers the shapes behind its nodes.
_FAMILIES = (openmmlab.apply, gather_form.apply, deform_conv.apply)

_KNOWN_DOMAINS = (*RUNTIME_DOMAINS, opset.DOMAIN)


def optimize(model: ModelSource) -> onnx.ModelProto:
    """Returns the model with its blurs and deformable layers as `ai.onnxshift` nodes."""
    optimized, report = optimize_with_report(model)
    if not report.fused and not has_our_nodes(optimized):
        # A trip through the IR adds value_info, so the caller's own message is handed back where it is whole.
        original = _parse(model)
        if not any(map(tensors.is_external, tensors.all_tensors(original))):
            return original
    return to_proto(optimized)


def optimize_with_report(source: ModelSource) -> tuple[ir.Model, Report]:
    """Loads, optimizes and embeds the function bodies. A model with nothing to fuse comes back as it was."""
    model = load_model(source)
    standard_deform_conv = opset.uses_standard_deform_conv(model)
    report = optimize_ir(model)
    if not report.fused:
        model = load_model(source)
    if has_our_nodes(model):
        opset.embed(model, standard_deform_conv)
    return model, report


def optimize_ir(model: ir.Model, *, fuse_blocked: bool = False, fuse_convs: bool = True) -> Report:
    """Rewrites the model in place. Its nodes still need `opset.complete` or `opset.embed`.

    `fuse_blocked` takes even the blurs that the runtime's blocked layout suits. Without `fuse_convs`,
    no ConvBlurPool is made.
    """
    report = Report()
    prepare(model)
    for family in _FAMILIES:
        family(model, report)
    blur.apply(model, report, fuse_blocked)
    if fuse_convs:
        conv_blur_pool.apply(model, report)
    # A batch norm may lie on either side of the Transpose that follows a blur.
    for finish in (fold.apply, layout.apply, fold.apply):
        finish(model, report)
    if has_our_nodes(model):
        model.opset_imports.setdefault(opset.DOMAIN, opset.VERSION)
    fix_names(model)
    unknown = (node for node in model.graph.all_nodes() if node.domain not in _KNOWN_DOMAINS)
    report.unknown = sorted({f"{node.domain}::{node.op_type}" for node in unknown})
    return report
