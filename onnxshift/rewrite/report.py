"""What a rewrite did to a model, and what it left alone."""

from dataclasses import dataclass, field

import onnx_ir as ir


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

    declined: list[Refusal] = field(default_factory=list)
    unknown: list[str] = field(default_factory=list)
    _sources: dict[ir.Node, list[str]] = field(default_factory=dict, repr=False)

    @property
    def fused(self) -> list[Fusion]:
        """One entry for each node that was made or extended."""
        return [Fusion(_label(node), node.op_type, tuple(ops)) for node, ops in self._sources.items()]

    def fuse(self, node: ir.Node, *sources: str) -> None:
        """Records that `node` now does the work of `sources` too."""
        self._sources.setdefault(node, []).extend(sources)

    def decline(self, node: ir.Node, reason: str) -> None:
        """Records why `node` stays."""
        self.declined.append(Refusal(_label(node), node.op_type, reason))


def _label(node: ir.Node) -> str:
    return node.name or node.outputs[0].name or node.op_type
