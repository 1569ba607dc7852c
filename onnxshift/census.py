"""What the list of a model's ops tells. It needs no IR, so a session's quick scan says the same."""

from collections.abc import Set

import onnx

from onnxshift.graph.protos import BLOCKED_DOMAIN, RUNTIME_DOMAINS, RUNTIME_OPS, WITHDRAWN_OPS
from onnxshift.report import Report
from onnxshift.spec import DOMAIN
from onnxshift.spec.dialects import full_name, is_known, near_spellings

Ops = Set[tuple[str, str]]  # Each is a domain and an op type.
_QUANTIZERS = {("", "ConvInteger"), ("", "DynamicQuantizeLinear")}
_OURS = f"The model is already optimized: it has {DOMAIN} nodes, and no more can be fused."
_BLOCKED = (
    "The model is already optimized by ONNX Runtime, whose blocked layout hides its layers: "
    "give the file that it was made from."
)
_QUANTIZED = (
    "The model is dynamically quantized, and integer layers are not fused: "
    "give the float model to onnxshift quantize."
)


def census(ops: Ops, has_fused: bool = False) -> Report:
    """A report of the unknown ops and the notes. `ops` leaves out calls of the model's own functions."""
    unknown = sorted((op for op in ops if is_unknown(*op)), key=lambda op: full_name(*op))
    notes = [] if has_fused else _why_nothing_is_fused(ops)
    return Report(unknown=[full_name(*op) for op in unknown], notes=notes + [_lack(*op) for op in unknown])


def is_unknown(domain: str, op_type: str) -> bool:
    """Tells that neither ONNX, the runtime nor our library has this op."""
    if domain in ("", "ai.onnx"):
        return not (onnx.defs.has(op_type) or op_type in RUNTIME_OPS + WITHDRAWN_OPS)
    return domain not in (*RUNTIME_DOMAINS, DOMAIN)


def _why_nothing_is_fused(ops: Ops) -> list[str]:
    domains = {domain for domain, _ in ops}
    causes = {_OURS: DOMAIN in domains, _BLOCKED: BLOCKED_DOMAIN in domains, _QUANTIZED: ops & _QUANTIZERS}
    return [note for note, holds in causes.items() if holds]


def _lack(domain: str, op_type: str) -> str:
    name, ending = full_name(domain, op_type), "and the result will not run without a kernel for it."
    if is_known(domain, op_type):
        return f"The declined custom op {name} stays in place, {ending}"
    near = ", ".join(near_spellings(op_type))
    hint = f" Near spellings that onnxshift reads: {near}." if near else ""
    return f"The unknown custom op {name} stays in place, {ending}{hint}"
