"""Tells quickly that a model holds nothing of ours, so that its session pays for no IR and no rewrite."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError

# Domains that the runtime serves itself, and in which no rewrite looks.
RUNTIME_DOMAINS = ("", "ai.onnx", "ai.onnx.ml", "com.microsoft")
_GATHERS = {"GatherND", "GatherElements"}


def may_hold_ours(source: str | bytes) -> bool:
    """Errs towards True: the rewrites decide, and `load_model` says what is wrong with a file."""
    try:
        if isinstance(source, str):
            file = Path(source)
            if not file.is_file() or file.stat().st_size > onnx.checker.MAXIMUM_PROTOBUF:
                return True
            source = file.read_bytes()
        model = onnx.ModelProto.FromString(source)
        graphs = list(_graphs(model.graph))
        nodes = [node for graph in graphs for node in graph.node]
        op_types = {node.op_type for node in nodes}
        if not nodes or any(node.domain not in RUNTIME_DOMAINS for node in nodes) or model.functions:
            return True
        if "DeformConv" in op_types or ("Conv" in op_types and op_types & _GATHERS):
            return True
        tensors = [tensor for graph in graphs for tensor in graph.initializer]
        constants = [attribute.t for node in nodes for attribute in node.attribute]
        if any(tensor.data_location == onnx.TensorProto.EXTERNAL for tensor in tensors + constants):
            return True  # `load_model` checks where the data lies.
        names = {node.input[1] for node in nodes if node.op_type == "Conv"}
        weights = [tensor for tensor in tensors if tensor.name in names]
        return bool(names - {tensor.name for tensor in weights}) or any(map(_may_blur, weights))
    except (OSError, DecodeError, IndexError, ValueError, TypeError):
        return True


def _graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _graphs(attribute.g)


def _may_blur(weight: onnx.TensorProto) -> bool:
    """A blur's channels are multiples of one another. Those of a learned depthwise layer are far from it."""
    if weight.dims[1] != 1 or math.prod(weight.dims[2:]) == 1:
        return False
    rows = onnx.numpy_helper.to_array(weight).reshape(weight.dims[0], -1).astype(np.float64)
    with np.errstate(all="ignore"):
        largest = rows[np.abs(rows).sum(axis=1).argmax()]
        return bool(np.linalg.norm(rows @ largest) >= 0.99 * np.linalg.norm(rows) * np.linalg.norm(largest))
