"""Tells quickly that a model holds nothing of ours, so that its session costs what a stock one does.

It reads the few fields that it needs straight from the protobuf encoding: importing onnx and parsing the
weights would take longer than the runtime takes to load most models.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

# Domains that the runtime serves itself, and in which no rewrite looks.
RUNTIME_DOMAINS = ("", "ai.onnx", "ai.onnx.ml", "com.microsoft")
_GATHERS = {"GatherND", "GatherElements"}
_CONTROL_FLOW = ("If", "Loop", "Scan", "SequenceMap")

# Numbers from onnx.proto, which never change.
_MODEL_GRAPH, _MODEL_FUNCTION = 7, 25
_GRAPH_NODE, _GRAPH_INITIALIZER = 1, 5
_NODE_INPUT, _NODE_TYPE, _NODE_ATTRIBUTE, _NODE_DOMAIN = 1, 4, 5, 7
_ATTRIBUTE_GRAPH = 6
_TENSOR_DIMS, _TENSOR_TYPE, _TENSOR_FLOATS, _TENSOR_NAME, _TENSOR_RAW = 1, 2, 4, 8, 9
_FLOAT_TYPES = {1: "<f4", 10: "<f2", 11: "<f8"}

_Message = defaultdict[int, list[Any]]


def may_hold_ours(source: str | bytes) -> bool:
    """Errs towards True: the rewrites decide, and `load_model` says what is wrong with a file."""
    try:
        if isinstance(source, str) and not Path(source).is_file():
            return True
        model = _decode(np.memmap(source, mode="r").data if isinstance(source, str) else memoryview(source))
        (main,) = model[_MODEL_GRAPH]
        nodes: list[_Message] = []
        weights: defaultdict[str, list[_Message]] = defaultdict(list)  # Sibling subgraphs may share a name.
        for graph in _graphs(_decode(main), nodes):
            for tensor in map(_decode, graph[_GRAPH_INITIALIZER]):
                weights[_text(tensor[_TENSOR_NAME])].append(tensor)
        if model[_MODEL_FUNCTION] or any(_text(node[_NODE_DOMAIN]) not in RUNTIME_DOMAINS for node in nodes):
            return True
        op_types = {_text(node[_NODE_TYPE]) for node in nodes}
        if "DeformConv" in op_types or ("Conv" in op_types and op_types & _GATHERS):
            return True
        names = {_text(node[_NODE_INPUT][1:]) for node in nodes if _text(node[_NODE_TYPE]) == "Conv"}
        return any(name not in weights or any(map(_may_blur, weights[name])) for name in names)
    except (OSError, LookupError, ValueError, TypeError, RecursionError):
        return True


def _graphs(graph: _Message, nodes: list[_Message]) -> Iterator[_Message]:
    """Yields the graph and its subgraphs, and adds their nodes to `nodes`."""
    yield graph
    for node in map(_decode, graph[_GRAPH_NODE]):
        nodes.append(node)
        if _text(node[_NODE_TYPE]) in _CONTROL_FLOW:
            for attribute in map(_decode, node[_NODE_ATTRIBUTE]):
                for subgraph in attribute[_ATTRIBUTE_GRAPH]:
                    yield from _graphs(_decode(subgraph), nodes)


def _may_blur(weight: _Message) -> bool:
    """A blur's channels are multiples of one another. Those of a learned depthwise layer are far from it."""
    channels, depth, *kernel = weight[_TENSOR_DIMS]
    if depth != 1 or math.prod(kernel) == 1:
        return False
    if not (data := weight[_TENSOR_RAW] or weight[_TENSOR_FLOATS]):
        return True
    rows = np.frombuffer(data[0], _FLOAT_TYPES[weight[_TENSOR_TYPE][0]]).reshape(channels, math.prod(kernel))
    with np.errstate(all="ignore"):
        rows = rows.astype(np.float64)
        largest = rows[np.abs(rows).sum(axis=1).argmax()]
        return bool(np.linalg.norm(rows @ largest) >= 0.99 * np.linalg.norm(rows) * np.linalg.norm(largest))


def _text(field: list[memoryview]) -> str:
    return str(field[0], "utf-8") if field else ""


def _decode(data: memoryview) -> _Message:
    """Returns each field's values by its number: integers, or views of the bytes. Nothing is copied."""
    fields: _Message = defaultdict(list)
    at = 0
    while at < len(data):
        key, at = _varint(data, at)
        number, kind = divmod(key, 8)
        if kind == 0:
            value, at = _varint(data, at)
            fields[number].append(value)
        else:
            size, at = _varint(data, at) if kind == 2 else ({1: 8, 5: 4}[kind], at)
            fields[number].append(data[at : at + size])
            at += size
        if number == 0 or at > len(data):
            raise ValueError("not a protobuf message")
    return fields


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        byte, at = data[at], at + 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, at
    raise ValueError("not a protobuf integer")
