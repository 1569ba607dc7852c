"""What was done to a model, and what was left alone."""

from collections.abc import Container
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
    """`unknown` names the custom ops that are left, as `domain::type` or `type`. Only a session is tuned."""

    fused: list[Fusion] = field(default_factory=list)
    declined: list[Refusal] = field(default_factory=list)
    unknown: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # What concerns the whole model, as full sentences.
    tuned: bool = False
    why_not_tuned: str | None = None

    def explain(self, op_types: Container[str]) -> str:
        """Sentences for an error about nodes of these types: each reason once, then their notes."""
        first: dict[tuple[str, str], str] = {}
        for refusal in self.declined:
            if refusal.op_type in op_types:
                first.setdefault((refusal.op_type, refusal.reason), refusal.name)
        reasons = [f"onnxshift declined {op} {name!r}: {why}." for (op, why), name in first.items()]
        blamed = [name for name in self.unknown if name.rpartition("::")[2] in op_types]
        return " ".join(reasons + [note for note in self.notes if any(f" {n} " in note for n in blamed)])
