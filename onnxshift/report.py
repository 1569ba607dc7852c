"""What was done to a model, and what was left alone."""

from dataclasses import dataclass, field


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


@dataclass(frozen=True)
class Report:
    """`unknown` names the custom ops that are left, as `domain::type`. Only a session is ever tuned."""

    fused: list[Fusion] = field(default_factory=list)
    declined: list[Refusal] = field(default_factory=list)
    unknown: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # What concerns the whole model, as full sentences.
    tuned: bool = False
    why_not_tuned: str | None = None
