"""The part of the screen that looks for deformable layers which are spelled out in standard ops."""

from collections.abc import Collection, Mapping

import onnx

Producers = Mapping[str, onnx.NodeProto]
_VIEWS = {"Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}
_COMBINING = {"Add", "Concat", "Max", "Min", "Mul"}
_QUANTIZING = {"DequantizeLinear", "QuantizeLinear"}
_INDEXING = _VIEWS | _COMBINING | _QUANTIZING | {"Clip", "Expand", "Slice", "Split", "Tile"}
_MAX_NODES = 400


def may_sample(nodes: Collection[onnx.NodeProto], producers: Producers) -> bool:
    """Passes over gathers at chosen indices, as after TopK, and the GridSample of a warp."""
    corners = [
        node
        for node in nodes
        if node.op_type in ("GatherND", "GatherElements")
        and _reaches(node.input[1], {"Floor"}, _INDEXING, producers)
    ]
    weighted = {name for node in nodes if node.op_type == "Mul" for name in node.input}
    samplers = [node for node in nodes if node.op_type == "GridSample"]
    sums = [node.input[0] for node in nodes if node.op_type == "ReduceSum"] if samplers else []
    return (
        len(corners) > 1
        or any(_reaches(name, {"GridSample"}, _VIEWS | {"Concat", "Mul"}, producers) for name in sums)
        or any(_may_be_dcnv3(node, node.output[0] in weighted, producers) for node in samplers)
    )


def _may_be_dcnv3(sampler: onnx.NodeProto, is_weighted: bool, producers: Producers) -> bool:
    image, grid = sampler.input
    is_padded, is_grouped = (_reaches(image, {op}, _VIEWS, producers) for op in ("Pad", "Transpose"))
    is_computed = _reaches(grid, {"Add", "Div", "Mul", "Sub"}, _VIEWS, producers)
    return is_computed and is_padded + is_grouped + is_weighted > 1


def _reaches(name: str, wanted: set[str], through: set[str], producers: Producers) -> bool:
    queue = [name]
    for name in queue:
        if (node := producers.get(name)) is None:
            continue
        if node.op_type in wanted:
            return True
        if node.op_type in through and len(queue) < _MAX_NODES:
            operands = node.input if node.op_type in _COMBINING else node.input[:1]
            queue += [operand for operand in operands if operand not in queue]
    return False
