"""Takes a file that was made for the CPU back to the forms that every other rewrite and provider expects."""

from typing import Any

import onnx_ir as ir

from onnxshift.graph.edit import replace_value, set_attributes, set_input
from onnxshift.graph.read import is_op
from onnxshift.opset import read_spec
from onnxshift.rewrite.cpu.channels_last import BLURS, CONVOLUTIONS
from onnxshift.rewrite.layout import is_transpose, set_layouts
from onnxshift.rewrite.lowering.conv3x3 import conv3x3
from onnxshift.rewrite.lowering.deform_conv import part_field
from onnxshift.rewrite.lowering.emitter import Emitter
from onnxshift.spec import DOMAIN

WAS_FOR_CPU = "onnxshift.was_for_cpu"  # in `model.meta`


def undo(model: ir.Model) -> bool:
    """Returns whether it changed anything. The shapes must then be inferred again."""
    changed = False
    for node in [n for n in model.graph.all_nodes() if is_op(n, *BLURS, *CONVOLUTIONS, domain=DOMAIN)]:
        if node.graph is None or not _is_for_cpu(node):
            continue
        changed = True
        set_layouts(node, reads_last=False, writes_last=False)
        out = Emitter(node, can_wrap=False)
        if node.op_type == "Conv3x3" and (y := conv3x3(out)) is not None:
            replace_value(node.outputs[0], y)
        elif node.op_type == "DeformConv" and out.spec.mask_in_offset:
            offset, mask = part_field(out, out.inputs[2], out.inputs[1])
            set_input(node, 2, offset)
            set_input(node, 4, mask)
            set_attributes(node, mask_in_offset=0)
    model.meta[WAS_FOR_CPU] = changed
    return changed


def _is_for_cpu(node: ir.Node) -> bool:
    """A layer that was channels last in its own framework stays so."""
    spec: Any = read_spec(node)
    if (
        node.op_type == "Conv3x3"
        or getattr(spec, "mask_in_offset", False)
        or getattr(spec, "transpose_output", False)
    ):
        return True
    images = [node.inputs[0], *(node.inputs[2:3] if node.op_type == "DeformConv" else ())]
    is_transposed = all(x is not None and is_transpose(x.producer(), spec.rank, True) for x in images)
    return bool(spec.channels_last) and (node.op_type == "ConvBlurPool" or is_transposed)
