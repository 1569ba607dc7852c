"""`onnxshift optimize`."""

from collections import Counter
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from onnxshift.cli import _options
from onnxshift.cli._output import say, say_json
from onnxshift.errors import OnnxShiftError

if TYPE_CHECKING:
    from onnxshift.report import Report

_LISTED_IN_ORDER = 8


def optimize(
    model: _options.Model,
    output: _options.Output,
    target: Annotated[
        Literal["cpu"] | None,
        typer.Option(help="Also take over 3x3 convolutions and layouts: faster on any CPU, slower on a GPU."),
    ] = None,
    strict: Annotated[
        bool,
        typer.Option("--strict", help="Fail, and write nothing, if a custom op is left that has no kernel."),
    ] = False,
    check: _options.Check = True,
    shape: _options.Shapes = None,
    dim: _options.Dims = None,
    as_json: _options.Json = False,
) -> None:
    """Fuse blurs and deformable layers into fast ops.

    The result computes the same, and still runs in stock ONNX Runtime.
    """
    from onnxshift.cli._writing import output_path, write_checked
    from onnxshift.rewrite import optimize_with_report

    sizes = _options.sizes(shape, dim)
    path = output_path(output)
    optimized, report = optimize_with_report(model, target)
    if not as_json:
        _say_report(report)
    if strict and report.unknown:
        raise OnnxShiftError(
            f"{path} was not written: it would need a kernel for {', '.join(report.unknown)}"
        )
    outcome = write_checked(optimized, path, model, sizes if check else None, as_json)
    if as_json:
        say_json(
            {name: getattr(report, name) for name in ("fused", "declined", "unknown", "notes")} | outcome
        )


def _say_report(report: "Report") -> None:
    from onnxshift.cli._writing import say_declined, tally

    kinds = Counter((fusion.op_type, fusion.sources) for fusion in report.fused)
    for (op_type, op_types), count in kinds.items():
        sources = ", ".join(op_types) if len(op_types) <= _LISTED_IN_ORDER else tally(op_types)
        say(f"Fused {count} {op_type}, {'each ' if count > 1 else ''}from {sources}")
    if not (kinds or report.declined or report.notes):
        say("Found nothing to fuse.")
    say_declined("Declined", report)
    for note in report.notes:
        say(note)
