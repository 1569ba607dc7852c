"""`onnxshift check`."""

import math
from typing import TYPE_CHECKING

from onnxshift.cli import _options
from onnxshift.cli._output import counted, progress, say, table
from onnxshift.errors import OnnxShiftError

if TYPE_CHECKING:
    from onnxshift.cases import Case

_FAILURES_SHOWN = 10


def check(provider: _options.Provider = "cpu") -> None:
    """Run every op on this machine against the reference.

    Fails if the provider is not available, or if an op would run anywhere else.
    """
    from onnxshift import cases, library
    from onnxshift.measure.runtime import RuntimeFailure, find_provider
    from onnxshift.session.runtime import CPU, CUDA

    provider, build = find_provider(provider), library.build_info()
    if provider != CPU and not (provider == CUDA and build["cuda"]):
        raise OnnxShiftError(f"this build of onnxshift has no kernels for {provider}")
    # CUDA's default rounds some products to TF32, so those cases run both ways.
    every = [(case, False) for case in cases.table()]
    every += [(case, True) for case in cases.table() if provider == CUDA and case.may_use_tf32]
    errors: dict[tuple[str, str], list[float]] = {}
    failures = []
    with progress(f"Checking {provider}") as advance:
        for done, (case, use_tf32) in enumerate(every, 1):
            tolerance = cases.TF32_TOLERANCE if use_tf32 else case.tolerance
            suffix = " as TF32" if use_tf32 else ""
            try:
                error = _error(case, provider, use_tf32)
                cause = f"error {error:.1e}, where {tolerance:.0e} is allowed"
            except RuntimeFailure as failure:
                error, cause = math.inf, str(failure)
            if not error <= tolerance:
                failures.append(f"FAILED {case.op_type} {case.name}{suffix}: {cause}")
            errors.setdefault((case.op_type, case.x.dtype.name + suffix), []).append(error)
            advance(done, len(every))
    rows = ([*key, len(found), f"{max(found):.1e}"] for key, found in errors.items())
    table(["op", "type", "cases", "worst error"], rows, text_columns=2)
    for line in failures[:_FAILURES_SHOWN]:
        say(line)
    where = f"{provider} ({build['isa']})" if provider == CPU else provider
    if failures:
        raise OnnxShiftError(f"{len(failures)} of {counted(len(every), 'case')} failed on {where}")
    say(f"All {len(every)} cases match the reference on {where}.")


def _error(case: "Case", provider: str, use_tf32: bool) -> float:
    """The model has no function body, so only a compiled kernel can answer."""
    import onnxshift
    from onnxshift.measure.compare import run
    from onnxshift.measure.runtime import open_session, quiet_options
    from onnxshift.session.runtime import CPU

    model, options = case.model().SerializeToString(), onnxshift.register(quiet_options(threads=2))
    if provider == CPU:
        session = open_session(model, options)
    else:
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        session = open_session(model, options, provider, use_tf32=str(int(use_tf32)))
    return case.error(run(session, case.feeds())[0])
