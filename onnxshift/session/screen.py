"""Tells quickly that a model holds nothing of ours, so that its session pays for no IR and no rewrite."""

import copy
import math

import numpy as np
import onnx

from onnxshift.census import census
from onnxshift.graph import external, protos
from onnxshift.graph.parse import Parsed
from onnxshift.report import Report
from onnxshift.session.screen_sampling import may_sample
from onnxshift.spec import DOMAIN
from onnxshift.spec.dialects import is_known

_MAX_TAPS = 13 * 13
_WEIGHTS_AT = {"Conv": 1, "ConvTranspose": 1, "QLinearConv": 3}
_COPIES = ("Cast", "CastLike", "DequantizeLinear", "Identity")


def screen(source: Parsed, data_folder: str | None = None) -> Report | None:
    """Returns the report of a model that no rewrite would look at, and otherwise None.

    It errs towards None: the rewrites decide, and `load_model` says what is wrong with a file.
    """
    try:
        model = source.look()
        nodes = list(protos.all_nodes(model))
        ops = {("" if node.domain == "ai.onnx" else node.domain, node.op_type) for node in nodes}
        op_types = {op_type for _, op_type in ops}
        if not nodes or any(op[0] == DOMAIN or is_known(*op) for op in ops):
            return None
        producers = {name: node for node in nodes for name in node.output}
        if "DeformConv" in op_types or may_sample(nodes, producers):
            return None
        tensors = {tensor.name: tensor for graph in protos.all_graphs(model) for tensor in graph.initializer}
        outside = [copy.copy(tensor) for tensor in protos.all_tensors(model) if protos.is_external(tensor)]
        external.locate(outside, external.homes(source.path, data_folder))
        tensors.update((tensor.name, tensor) for tensor in outside)
        if any(_may_blur(node, producers, tensors) for node in nodes if node.op_type in _WEIGHTS_AT):
            return None
    except (OSError, LookupError, ValueError, TypeError):
        return None
    return census(ops - {(function.domain, function.name) for function in model.functions})


def _may_blur(
    conv: onnx.NodeProto, producers: dict[str, onnx.NodeProto], tensors: dict[str, onnx.TensorProto]
) -> bool:
    name, is_copy = conv.input[_WEIGHTS_AT[conv.op_type]], True
    for _ in producers:  # A bound, as a damaged graph may have a cycle.
        if name not in producers or not producers[name].input:
            break
        name, is_copy = producers[name].input[0], is_copy and producers[name].op_type in _COPIES
    weight = producers[name].attribute[0].t if name in producers else tensors[name]
    if (
        len(weight.dims) < 3 or not is_copy
    ):  # A blur is computed from one small filter for each group at most.
        group = next((each.i for each in conv.attribute if each.name == "group"), 1)
        return weight.dims[1:2] == [1] or math.prod(weight.dims) <= group * _MAX_TAPS
    if weight.dims[1] != 1 or math.prod(weight.dims[2:]) == 1:
        return False
    pad = producers.get(conv.input[0])
    for rounder in ("DequantizeLinear", "QuantizeLinear"):
        pad = producers.get(pad.input[0]) if pad and pad.op_type == rounder else pad
    if pad and pad.op_type == "Pad" and any(a.name == "mode" and a.s != b"constant" for a in pad.attribute):
        return True
    if protos.is_external(weight):
        external.move_inside(weight)
    # A blur's channels are multiples of one another. Those of a learned depthwise layer are far from it.
    rows = onnx.numpy_helper.to_array(weight).reshape(weight.dims[0], -1).astype(np.float64)
    if weight.data_type == onnx.TensorProto.UINT8:  # This takes away its zero point.
        rows -= rows.mean(axis=1, keepdims=True)
    with np.errstate(all="ignore"):
        largest = rows[np.abs(rows).sum(axis=1).argmax()]
        return bool(np.linalg.norm(rows @ largest) >= 0.99 * np.linalg.norm(rows) * np.linalg.norm(largest))
