"""Each op as an onnxscript function of standard ops. Only `embed` imports this: it is slow to load."""

import functools

import numpy as np
import onnx
import onnx_ir as ir
import onnxscript
from onnx_ir.passes.common import InlinePass, ShapeInferencePass

from onnxshift.graph.normalize import fix_names
from onnxshift.opset.bodies.blur_pool import BlurPool, MaxBlurPool
from onnxshift.opset.bodies.conv3x3 import Conv3x3, ConvBlurPool
from onnxshift.opset.bodies.deform_attention import DeformAttention
from onnxshift.opset.bodies.deform_conv import DeformConv, StandardDeformConv
from onnxshift.opset.bodies.quantized import (
    QuantizedBlurPool,
    QuantizedConvToFloat,
    QuantizedDeformConv,
    QuantizedMaxBlurPool,
)
from onnxshift.opset.bodies.resample import AliasFreeActivation, BlurUpsample
from onnxshift.opset.bodies.roi_pool import DeformPSRoIPool, DeformRoIPool
from onnxshift.spec import DOMAIN, SPECS

__all__ = ["BODIES", "StandardDeformConv", "build"]

BODIES: dict[str, onnxscript.OnnxFunction] = {
    "BlurPool": BlurPool,
    "MaxBlurPool": MaxBlurPool,
    "DeformConv": DeformConv,
    "ConvBlurPool": ConvBlurPool,
    "Conv3x3": Conv3x3,
    "DeformAttention": DeformAttention,
    "BlurUpsample": BlurUpsample,
    "AliasFreeActivation": AliasFreeActivation,
    "DeformRoIPool": DeformRoIPool,
    "DeformPSRoIPool": DeformPSRoIPool,
    "QuantizedDeformConv": QuantizedDeformConv,
    "QuantizedConvToFloat": QuantizedConvToFloat,
    "QuantizedBlurPool": QuantizedBlurPool,
    "QuantizedMaxBlurPool": QuantizedMaxBlurPool,
}
_TYPES = {"INT": ir.DataType.INT64, "FLOAT": ir.DataType.FLOAT, "STRING": ir.DataType.STRING}


def build(body: onnxscript.OnnxFunction, op_type: str, opset: int, double: bool) -> ir.Function:
    """The function of `op_type` for a model at `opset`. It computes in float32 unless `double`."""
    function = ir.serde.deserialize_function(_flatten(body, op_type))
    function.domain, function.name = DOMAIN, op_type
    function.opset_imports.clear()
    function.opset_imports[""] = opset
    if double:
        for node in function.all_nodes():
            if node.op_type == "Cast" and node.attributes.get_int("to") == ir.DataType.FLOAT:
                node.attributes["to"] = ir.AttrInt64("to", ir.DataType.DOUBLE)
    return function


@functools.cache
def _flatten(body: onnxscript.OnnxFunction, op_type: str) -> onnx.FunctionProto:
    """Inlines the helpers."""
    protos = [
        body.to_function_proto(),
        *(f.to_function_proto() for f in body.function_ir.get_called_functions().values()),
    ]
    function, *helpers = (ir.serde.deserialize_function(proto) for proto in protos)
    model = ir.Model(ir.Graph([], [], nodes=[]), ir_version=9, functions=[function, *helpers])
    InlinePass()(model)
    always = ir.node("Constant", [], {"value": ir.tensor(np.array(True))})
    for loop in [node for node in function.all_nodes() if node.op_type == "Loop" and node.inputs[1] is None]:
        loop.replace_input_with(1, always.outputs[0])  # onnx.reference skips a loop that has no condition.
    if always.outputs[0].uses():
        function[0].prepend(always)
    fix_names(function.graph)
    _settle_casts(function, op_type)
    for index, node in enumerate(function.all_nodes()):
        node.name = f"n{index}"  # ONNX Runtime 1.20 names a fused node after its source, and refuses twins.
        node.metadata_props.clear()
    return ir.serde.serialize_function(function)


def _settle_casts(function: ir.Function, op_type: str) -> None:
    """Settles the CastLike that onnxscript gives each literal: runtimes are slow to, and some warn."""
    # In a copy with float16 for T, and inputs for the attributes, other types are the same for any caller.
    graph = ir.serde.deserialize_function(ir.serde.serialize_function(function)).graph
    pairs = list(zip(function.all_nodes(), graph.all_nodes(), strict=True))
    for value, each in zip(graph.inputs, SPECS[op_type].INPUTS, strict=True):
        value.dtype = ir.DataType.FLOAT16 if each.type == "T" else ir.DataType.from_numpy(np.dtype(each.type))
    for index, (_, node) in enumerate(pairs):
        for attribute in [attribute for attribute in node.attributes.values() if attribute.is_ref()]:
            del node.attributes[attribute.name]
            if node.op_type == "Constant":
                graph.inputs.append(ir.val(f"attribute{index}", _TYPES[attribute.type.name.rstrip("S")]))
                node.op_type = "Identity"
                node.resize_inputs(1)
                node.replace_input_with(0, graph.inputs[-1])
    ShapeInferencePass(strict_mode=False, data_prop=False)(ir.Model(graph, ir_version=9))
    for node, typed in pairs:
        if node.op_type == "CastLike" and typed.outputs[0].dtype not in (None, ir.DataType.FLOAT16):
            node.op_type = "Cast"
            node.resize_inputs(1)
            node.attributes["to"] = ir.AttrInt64("to", typed.outputs[0].dtype)
