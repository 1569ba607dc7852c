"""Edits that keep a graph whole: readers follow a replaced value, and what nothing needs is removed."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir

from onnxshift.graph.build import Builder, Operand
from onnxshift.graph.read import input_at, is_needed, subgraphs


def replace_node(
    old: ir.Node, op_type: str, inputs: Sequence[Operand], attributes: Mapping[str, Any], domain: str = ""
) -> ir.Node:
    """Puts a new node in the place of `old`, under its names."""
    node = Builder(old).node(op_type, inputs, attributes, domain)
    take_over(node, old)
    replace_value(old.outputs[0], node.outputs[0])
    return node


def take_over(node: ir.Node, old: ir.Node) -> None:
    """Gives `node` the name and the notes of one that is about to go."""
    node.name, node.doc_string = old.name, old.doc_string
    node.metadata_props.update(old.metadata_props)


def append_node(node: ir.Node, op_type: str, attributes: Mapping[str, Any], domain: str = "") -> ir.Value:
    """Puts a new node between `node` and its readers. Its output takes over the old one's name and shape."""
    old, added = node.outputs[0], Builder(node, after=True).node(op_type, [None], attributes, domain)
    new = added.outputs[0]
    new.name, old.name, new.shape, new.type = old.name, new.name, old.shape, old.type
    old.replace_all_uses_with(new, replace_graph_outputs=True)
    set_input(added, 0, old)
    return new


def insert_before_output(value: ir.Value, op_type: str, **attributes: Any) -> ir.Value:
    """Puts a new node between `value` and its place among the graph's outputs. Other readers keep `value`."""
    graph = value.graph
    assert isinstance(graph, ir.Graph)
    new = Builder(graph).op(op_type, value, **attributes)
    name, value.name = value.name, f"{value.name}/before_{op_type}"
    new.name, new.shape, new.type, new.doc_string = name, value.shape, value.type, value.doc_string
    graph.outputs[:] = [new if each is value else each for each in graph.outputs]
    return new


def replace_value(old: ir.Value, new: ir.Value) -> None:
    """Gives `new` the name, type and readers of `old`, and removes all that only `old` needed."""
    new.name, new.shape, new.type, new.doc_string = old.name, old.shape, old.type or new.type, old.doc_string
    new.metadata_props.update(old.metadata_props)
    old.replace_all_uses_with(new, replace_graph_outputs=True)
    prune(old)


def set_input(node: ir.Node, index: int, value: Operand) -> None:
    """Sets an input, omitted so far or not, and removes all that only the old one needed."""
    old = input_at(node, index)
    node.resize_inputs(max(len(node.inputs), index + 1))
    node.replace_input_with(index, Builder(node).value(value))
    prune(old)


def set_attributes(node: ir.Node, **attributes: Any) -> None:
    """Adds or overwrites attributes."""
    for converted in ir.convenience.convert_attributes(attributes):
        node.attributes[converted.name] = converted


def prune(value: ir.Value | None) -> None:
    """Removes `value` if nothing reads it, and then whatever that leaves unread."""
    pending = [value]
    while pending:
        value = pending.pop()
        if value is None or value.graph is None or is_needed(value):
            continue
        node = value.producer()
        if node is None:
            if value.is_initializer() and not value.is_graph_input():
                value.graph.initializers.pop(str(value.name))
        elif node.graph is not None and not any(is_needed(output) for output in node.outputs):
            pending.extend(node.inputs)
            for inner in [inner for graph in subgraphs(node) for inner in graph.all_nodes()]:
                pending.extend(inner.inputs)
                inner.resize_inputs(0)
            node.graph.remove(node, safe=True)
