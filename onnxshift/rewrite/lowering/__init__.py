"""Turns our nodes into the standard ops that other runtimes run best."""

import functools
from collections.abc import Callable, Sequence

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedOpsetsPass

from onnxshift import opset
from onnxshift.graph.edit import replace_value
from onnxshift.graph.upgrade import PLAIN_OPSET, raise_opset
from onnxshift.rewrite.lowering import (
    blur_pool,
    conv3x3,
    deform_attention,
    deform_conv,
    pads,
    quantized,
    resample,
)
from onnxshift.rewrite.lowering.emitter import Emitter
from onnxshift.rewrite.quantized.carrying import shield_signed


def lower_ir(
    model: ir.Model,
    deform_conv: bool = True,
    *,
    nodes: Sequence[ir.Node] | None = None,
    can_wrap: bool = False,
    use_bodies: bool = True,
    slice_pads: bool = False,
) -> None:
    """Replaces these of our nodes, or all, in place. The standard opset rises only as far as it must.

    A wrap border is a Gather unless `can_wrap`: OpenVINO, for one, has no such Pad. Without `use_bodies`, a
    node stays if its function body is its only standard form. With `slice_pads`, no reflect or wrap Pad is
    left anywhere in the model.
    """
    opset.normalize(model)
    model.functions.clear()
    opset.infer_shapes(model)
    old = set(model.graph.all_nodes())
    known, needed, left = forms(deform_conv), 0, []
    nodes = opset.our_nodes(model) if nodes is None else nodes
    for node in quantized.to_qdq(model, nodes, slice_pads):
        out = Emitter(node, can_wrap, slice_pads)
        if node.op_type in known and (y := known[node.op_type](out)) is not None:
            replace_value(node.outputs[0], y)
            needed = max(needed, out.opset)
        elif use_bodies:
            left.append(node)
    raise_opset(model, max(needed, opset.BODY_OPSET if left else 0))
    for node in left:
        opset.inline_body(node, model.opset_imports[""])
    if slice_pads and (bordered := pads.border_pads(model)):
        raise_opset(model, PLAIN_OPSET)
        opset.infer_shapes(model)
        for node in bordered:
            pads.slice_pad(node)
    shield_signed(model, (node for node in model.graph.all_nodes() if node not in old))
    RemoveUnusedOpsetsPass()(model)


def forms(standard: bool) -> dict[str, Callable[[Emitter], ir.Value | None]]:
    """A form returns None, before it writes anything, to leave a node to its body."""
    return {
        "BlurPool": blur_pool.blur_pool,
        "MaxBlurPool": blur_pool.blur_pool,
        "DeformConv": functools.partial(deform_conv.deform_conv, standard=standard),
        "DeformAttention": deform_attention.deform_attention,
        "ConvBlurPool": blur_pool.conv_blur_pool,
        "Conv3x3": conv3x3.conv3x3,
        "QuantizedBlurPool": quantized.operator_blur,
        "QuantizedMaxBlurPool": quantized.operator_blur,
        "BlurUpsample": resample.blur_upsample,
        "AliasFreeActivation": resample.alias_free_activation,
    }
