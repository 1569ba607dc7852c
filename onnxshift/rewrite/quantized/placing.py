"""Puts our integer nodes, which are channels last, in a graph that is channels first.

Each stands between two Transposes. ONNX Runtime runs its own integer convolutions channels last too, and then
cancels its Transposes against these, so a saved file needs no tuning.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir

from onnxshift.graph.build import Builder, Operand
from onnxshift.graph.edit import take_over
from onnxshift.graph.read import channel_order
from onnxshift.rewrite.layout import is_transpose
from onnxshift.spec import DOMAIN


def add_node(
    old: ir.Node,
    op_type: str,
    operands: Sequence[Operand],
    attributes: Mapping[str, Any],
    dtype: ir.DataType,
    at: ir.Node | None = None,
) -> ir.Node:
    """Adds the node that will do the work of `old`, under its name, in front of it or of `at`."""
    node = Builder(at or old).node(op_type, operands, attributes, DOMAIN)
    node.outputs[0].dtype = dtype
    take_over(node, old)
    return node


def transposed(before: ir.Node, x: ir.Value, to_last: bool) -> ir.Value:
    """A 2-D image in the other layout. It adds no Transpose that undoes another, or repeats one."""
    source = x.producer()
    if source is not None and is_transpose(source, 2, not to_last) and source.inputs[0] is not None:
        return source.inputs[0]
    for twin in x.consumers() if source is not None else ():
        if source is not None and is_transpose(twin, 2, to_last) and twin.graph is source.graph:
            source.append(twin)  # It may stand after `before`.
            return twin.outputs[0]
    y = Builder(before).op("Transpose", x, perm=channel_order(2, to_last))
    y.type = x.type
    return y
