"""Turns our nodes into the standard ops that other runtimes run best."""

import functools
from collections.abc import Callable

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedOpsetsPass

from onnxshift import opset
from onnxshift._errors import OnnxShiftError
from onnxshift._files import ModelSource, load_model, to_proto
from onnxshift.opset._nodes import BODY_OPSET, fix_names, inline_functions_with, our_nodes, set_ir_version
from onnxshift.rewrite.graph import is_op, replace_value
from onnxshift.rewrite.lowering import blur_pool, body, deform_conv
from onnxshift.rewrite.lowering.emitter import Emitter
from onnxshift.rewrite.pipeline import optimize_ir

_STANDARD_DOMAINS = ("", "ai.onnx.ml")


def lower(model: ModelSource, deform_conv: bool = True) -> onnx.ModelProto:
    """Returns the model in standard ops only, with no functions and no custom domain.

    It takes whatever `optimize` takes. Without `deform_conv`, GridSample and MatMul stand in for DeformConv.
    """
    return to_proto(load_lowered(model, deform_conv))


def load_lowered(source: ModelSource, deform_conv: bool = True) -> ir.Model:
    """`lower`, with large weights left on disk."""
    model = load_model(source)
    optimize_ir(model)
    lower_ir(model, deform_conv)
    left = {
        f"{node.domain}::{node.op_type}".removeprefix("::")
        for node in model.graph.all_nodes()
        if node.domain not in _STANDARD_DOMAINS or (is_op(node, "DeformConv") and not deform_conv)
    }
    if left:
        raise OnnxShiftError(
            f"cannot lower {', '.join(sorted(left))}: `onnxshift optimize` names what it leaves"
        )
    return model


def lower_ir(model: ir.Model, deform_conv: bool = True, *, can_wrap: bool = False) -> None:
    """Replaces each of our nodes, in place. The standard opset rises only as far as the new nodes need.

    A wrap border is a Gather unless `can_wrap`: OpenVINO, for one, has no such Pad.
    """
    opset.check_version(model)
    inline_functions_with(model, lambda _: True)
    model.functions.clear()
    opset.infer_shapes(model)
    set_ir_version(model, 4)
    forms = _forms(deform_conv)
    needed = 0
    for node in list(our_nodes(model)):
        out = Emitter(node, can_wrap)
        if node.op_type in forms and (y := forms[node.op_type](out)) is not None:
            replace_value(node.outputs[0], y)
            needed = max(needed, out.opset)
        else:
            needed = max(needed, BODY_OPSET)
    opset.raise_opset(model, needed)
    for node in list(our_nodes(model)):
        replace_value(node.outputs[0], body.inline_body(node, model.opset_imports[""]))
    RemoveUnusedOpsetsPass()(model)
    fix_names(model)


def _forms(standard: bool) -> dict[str, Callable[[Emitter], ir.Value | None]]:
    """A form returns None, before it writes anything, to leave a node to its body."""
    return {
        "BlurPool": blur_pool.blur_pool,
        "MaxBlurPool": blur_pool.blur_pool,
        "DeformConv": functools.partial(deform_conv.deform_conv, standard=standard),
        "ConvBlurPool": blur_pool.conv_blur_pool,
    }
