"""Bounded searches of the graph around a layer."""

from collections.abc import Callable, Collection, Iterable

import onnx_ir as ir

from onnxshift.graph.arithmetic import OPS
from onnxshift.graph.read import is_op, producer

# The longest form has about 200 nodes a layer. The bound keeps the work linear in the graph.
MAX_NODES = 400
# Any other op has its data first, and then sizes or bounds.
_COMBINING = ("Add", "Concat", "Max", "Min", "Mul", "Sum")


def nearest(value: ir.Value | None, wanted: tuple[str, ...], through: tuple[str, ...]) -> ir.Node | None:
    """Searches upstream, breadth first."""
    queue = [value]
    for value in queue:
        node = producer(value, *wanted, *through)
        if node is not None and node.inputs:
            if is_op(node, *wanted):
                return node
            if len(queue) < MAX_NODES:
                operands = node.inputs if is_op(node, *_COMBINING) else node.inputs[:1]
                queue += [operand for operand in operands if operand not in queue]
    return None


def first_readers(
    start: ir.Node, is_wanted: Callable[[ir.Node], bool], is_passed: Callable[[ir.Node], bool]
) -> list[ir.Node]:
    """Searches downstream, and stops at each node that is wanted."""
    queue = list(start.successors())
    for node in queue:
        if not is_wanted(node) and is_passed(node) and len(queue) < MAX_NODES:
            queue += [reader for reader in node.successors() if reader not in queue]
    return list(filter(is_wanted, queue))


def sole_reader(value: ir.Value) -> ir.Node | None:
    """The one node that reads the entries of `value`, in its own graph. Others may read its shape."""
    readers = [use.node for use in value.uses() if not is_op(use.node, "Shape")]
    is_sole = len(readers) == 1 and readers[0].graph is value.graph and not value.is_graph_output()
    return readers[0] if is_sole else None


def used_elsewhere(values: Iterable[ir.Value], nodes: Collection[ir.Node | None]) -> ir.Value | None:
    """Returns a value that would still be computed once `nodes` are gone."""
    for value in values:
        others = [reader for reader in value.consumers() if reader not in nodes]
        if value.is_graph_output() or not all(is_op(n, "Shape") and _ends_in(n, nodes) for n in others):
            return value
    return None


def _ends_in(shape: ir.Node, nodes: Collection[ir.Node | None]) -> bool:
    queue = [shape]
    for node in queue:
        is_output = any(value.is_graph_output() for value in node.outputs)
        if is_output or not is_op(node, "Shape", *OPS) or len(queue) > MAX_NODES:
            return False
        queue += [reader for reader in node.successors() if reader not in nodes and reader not in queue]
    return True
