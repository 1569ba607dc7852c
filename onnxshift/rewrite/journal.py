"""Visits a family's nodes, and keeps account of what is fused and declined."""

from collections.abc import Callable

import onnx_ir as ir

from onnxshift.errors import Declined
from onnxshift.graph.protos import RUNTIME_DOMAINS
from onnxshift.graph.read import is_op, label
from onnxshift.report import Fusion, Refusal, Report
from onnxshift.spec import DOMAIN


class Journal:
    """Holds nodes, since later rewrites extend, rename and remove them. `report` gives the outcome."""

    def __init__(self) -> None:
        self._sources: dict[ir.Node, list[str]] = {}
        self._reasons: dict[ir.Node, str] = {}

    def fuse(self, node: ir.Node, *sources: str, first: bool = False) -> None:
        """Records that `node` now does the work of `sources` too: after its own, or `first`."""
        own = self._sources.get(node, [])
        self._sources[node] = [*sources, *own] if first else [*own, *sources]

    def decline(self, node: ir.Node, reason: str) -> None:
        """Records why `node` stays."""
        self._reasons[node] = reason

    def report(self, model: ir.Model) -> Report:
        """Covers the nodes that are in the model now."""
        nodes = set(model.graph.all_nodes())
        return Report(
            [
                Fusion(label(node), node.op_type, tuple(ops))
                for node, ops in self._sources.items()
                if node in nodes
            ],
            [Refusal(label(node), node.op_type, why) for node, why in self._reasons.items() if node in nodes],
            sorted({f"{n.domain}::{n.op_type}" for n in nodes if n.domain not in (*RUNTIME_DOMAINS, DOMAIN)}),
        )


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
