"""What a rewrite did to a model, and what it left alone."""

from dataclasses import dataclass, field

import onnx_ir as ir

from onnxshift.opset._nodes import label


class Declined(Exception):
    """Raised by a rewrite, before it changes anything, with the condition that it could not prove."""


@dataclass(frozen=True)
class Fusion:
    """A new node, and the op types of the nodes that it stands for."""

    name: str
    op_type: str
    sources: tuple[str, ...]


@dataclass(frozen=True)
class Refusal:
    """A node that looked like one of ours and stayed, with the reason."""

    name: str
    op_type: str
    reason: str


@dataclass
class Report:
    """The outcome of `optimize_ir`. `unknown` names the custom ops that are left, as `domain::type`."""

    unknown: list[str] = field(default_factory=list)
    _sources: dict[ir.Node, list[str]] = field(default_factory=dict, repr=False)
    _reasons: dict[ir.Node, str] = field(default_factory=dict, repr=False)

    @property
    def fused(self) -> list[Fusion]:
        """One entry for each node that was made or extended."""
        return [Fusion(label(node), node.op_type, tuple(ops)) for node, ops in self._sources.items()]

    @property
    def declined(self) -> list[Refusal]:
        """One entry for each node that stays."""
        return [
            Refusal(label(node), node.op_type, why)
            for node, why in self._reasons.items()
            if node.graph is not None
        ]

    def fuse(self, node: ir.Node, *sources: str, first: bool = False) -> None:
        """Records that `node` now does the work of `sources` too: after its own, or `first`."""
        own = self._sources.get(node, [])
        self._sources[node] = [*sources, *own] if first else [*own, *sources]

    def decline(self, node: ir.Node, reason: str) -> None:
        """Records why `node` stays."""
        self._reasons[node] = reason
