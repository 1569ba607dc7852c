"""`onnxshift check`."""

import math
from typing import TYPE_CHECKING

from onnxshift._errors import OnnxShiftError
from onnxshift.cli import _options
from onnxshift.cli._output import counted, progress, say, table

if TYPE_CHECKING:
    from onnxshift._cases import Case

_FAILURES_SHOWN = 10


def check(provider: _options.Provider = "cpu") -> None:
    """Run every op on this machine against the reference.

    Fails if the provider is not available, or if an op would run anywhere else.
    """
    from onnxshift import _cases, _library
    from onnxshift._measure.runtime import CPU, CUDA, RuntimeFailure, find_provider

    provider, build = find_provider(provider), _library.build_info()
    if provider != CPU and not (provider == CUDA and build["cuda"]):
        raise OnnxShiftError(f"this build of onnxshift has no kernels for {provider}")
    cases = _cases.table()
    errors: dict[tuple[str, str], list[float]] = {}
    failures = []
    with progress(f"Checking {provider}") as advance:
        for done, case in enumerate(cases, 1):
            try:
                error = _error(case, provider)
                cause = f"error {error:.1e}, where {case.tolerance:.0e} is allowed"
            except RuntimeFailure as failure:
                error, cause = math.inf, str(failure)
            if not error <= case.tolerance:
                failures.append(f"FAILED {case.op_type} {case.name}: {cause}")
            errors.setdefault((case.op_type, case.x.dtype.name), []).append(error)
            advance(done, len(cases))
    rows = ([*key, len(found), f"{max(found):.1e}"] for key, found in errors.items())
    table(["op", "type", "cases", "worst error"], rows, text_columns=2)
    for line in failures[:_FAILURES_SHOWN]:
        say(line)
    where = f"{provider} ({build['isa']})" if provider == CPU else provider
    if failures:
        raise OnnxShiftError(f"{len(failures)} of {counted(len(cases), 'case')} failed on {where}")
    say(f"All {len(cases)} cases match the reference on {where}.")


def _error(case: "Case", provider: str) -> float:
    """The model has no function body, so only a compiled kernel can answer."""
    import onnxshift
    from onnxshift._measure.compare import run
    from onnxshift._measure.runtime import CPU, open_session, quiet_options

    model, options = case.model().SerializeToString(), onnxshift.register(quiet_options(threads=2))
    if provider == CPU:
        session = open_session(model, options)
    else:
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        session = open_session(model, options, provider, use_tf32="0")
    return case.error(run(session, case.feeds())[0])
