"""Edits around the runtime's quantizer and optimizer, so that they round what was selected and no more."""

from typing import Any

import numpy as np
import onnx_ir as ir

from onnxshift.errors import OnnxShiftError
from onnxshift.graph.build import Builder
from onnxshift.graph.constants import require_constant
from onnxshift.graph.edit import insert_before_output, replace_value, set_input
from onnxshift.graph.read import input_at, is_op, label, producer, subgraphs
from onnxshift.quantization._selection import Selection, data_inputs, has_weights
from onnxshift.rewrite.quantized.carrying import CARRIERS, shield
from onnxshift.rewrite.quantized.rounding import DEQUANTIZE


def separate_weights(selection: Selection) -> None:
    """The runtime's quantizer takes only initializers, and replaces each for all of its readers."""
    copies: dict[tuple[object, ...], ir.Value] = {}
    for node in filter(has_weights, selection.nodes):
        weights = require_constant(node.inputs[1], "W")
        if not np.isfinite(weights).all():
            raise OnnxShiftError(f"the weights of {label(node)!r} are not finite: keep that node in float")
        if selection.is_ours(node):
            continue
        # A bias is rounded to its own layer's scale. Layers that share weights go on sharing them.
        shared = node.inputs[1], node.op_type, node.attributes.get_int("transB")
        for index, key in ((1, shared), (2, (node,))):
            if (old := input_at(node, index)) is not None:
                if key not in copies:
                    copies[key] = Builder(node).initializer(require_constant(old, "a weight"))
                set_input(node, index, copies[key])


def add_seams(graph: ir.Graph, selection: Selection) -> list[ir.Node]:
    """Puts an Identity wherever a tensor passes between the selected nodes and the rest, and returns these.

    The quantizer rounds a tensor for all of its readers, so the quantized readers of a float one get a copy.
    It renames a tensor that is an output, and does not look into subgraphs, so those read a copy too.
    """
    integer = {y for node in selection.nodes if node not in selection.gives_float for y in node.outputs}
    copies: dict[ir.Value, ir.Value] = {}

    def read_copy(reader: ir.Node, index: int, before: ir.Node) -> None:
        x: Any = reader.inputs[index]
        if x not in copies:
            copies[x] = Builder(before).op("Identity", x)
            copies[x].type, copies[x].shape = x.type, x.shape
        reader.replace_input_with(index, copies[x])

    for node in selection.nodes:
        for index in [index for index, x in enumerate(data_inputs(node)) if x not in integer]:
            read_copy(node, index, node)
    for node in list(graph):
        for inner, index in _outer_uses(node):
            if inner.inputs[index] in integer:
                read_copy(inner, index, node)
    outputs = [insert_before_output(y, "Identity") for y in dict.fromkeys(graph.outputs) if y in integer]
    return list(filter(None, (value.producer() for value in (*copies.values(), *outputs))))


def remove_seam(seam: ir.Node) -> None:
    assert seam.inputs[0] is not None
    if seam.outputs[0].is_graph_output():
        replace_value(seam.outputs[0], seam.inputs[0])
    else:
        seam.outputs[0].replace_all_uses_with(seam.inputs[0])


def hide_rounding(node: ir.Node) -> None:
    """Keeps the runtime's optimizer from seeing that a float node reads a rounded tensor, where that harms.

    It would round the weights of a layer between two such tensors, and it aborts where it carries a rounding
    into a subgraph.
    """
    uses = [(node, 0)] if is_op(node, "Conv", "ConvTranspose", "Gemm") else _outer_uses(node)
    for reader, index in uses:
        source = reader.inputs[index]
        while mover := producer(source, *CARRIERS):
            source = mover.inputs[0]
        if producer(source, DEQUANTIZE):
            shield(reader, index, node)


def _outer_uses(node: ir.Node) -> list[tuple[ir.Node, int]]:
    """Each node of its subgraphs that reads a value of its own graph, with the input's index."""
    readers = (inner for scope in subgraphs(node) for inner in scope.all_nodes())
    return [
        (each, index)
        for each in readers
        for index, x in enumerate(each.inputs)
        if x and x.graph is node.graph
    ]
