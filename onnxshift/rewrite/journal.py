"""Visits a family's nodes, and keeps account of what is fused and declined."""

import dataclasses
from collections.abc import Callable

import onnx_ir as ir

from onnxshift.census import census
from onnxshift.errors import Declined
from onnxshift.graph.read import is_op, label
from onnxshift.report import Fusion, Refusal, Report


class Journal:
    """Holds nodes, since later rewrites extend, rename and remove them. `report` gives the outcome."""

    def __init__(self) -> None:
        self._sources: dict[ir.Node, list[str]] = {}
        self._reasons: dict[ir.Node, str] = {}

    def fuse(self, node: ir.Node, *sources: str, first: bool = False) -> None:
        """Records that `node` now does the work of `sources` too: after its own, or `first`."""
        own = self._sources.get(node, [])
        self._sources[node] = [*sources, *own] if first else [*own, *sources]

    def sources(self, node: ir.Node) -> list[str]:
        """The ops whose work `node` does."""
        return self._sources.get(node, [])

    def decline(self, node: ir.Node, reason: str) -> None:
        """Records why `node` stays."""
        self._reasons[node] = reason

    def report(self, model: ir.Model, change: str | None = None) -> Report:
        """Covers the nodes that are in the model now. `change` tells of one that is no fusion."""
        nodes = set(model.graph.all_nodes())
        fused = [Fusion(label(n), n.op_type, tuple(ops)) for n, ops in self._sources.items() if n in nodes]
        declined = [Refusal(label(n), n.op_type, why) for n, why in self._reasons.items() if n in nodes]
        whole = census({(node.domain, node.op_type) for node in nodes}, bool(fused or change))
        notes = [change, *whole.notes] if change else whole.notes
        return dataclasses.replace(whole, fused=fused, declined=declined, notes=notes)


def rewrite_each(
    model: ir.Model,
    journal: Journal,
    rewrite: Callable[[ir.Node, Journal], None],
    *op_types: str,
    domain: str = "",
) -> None:
    """Calls `rewrite` on each such node, in subgraphs too, and records the reason when it declines."""
    for node in [node for node in model.graph.all_nodes() if is_op(node, *op_types, domain=domain)]:
        if node.graph is None:  # An earlier call removed it.
            continue
        try:
            rewrite(node, journal)
        except Declined as refusal:
            journal.decline(node, str(refusal))
