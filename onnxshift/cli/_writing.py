"""Writes what a command made: a model once it has been checked, or a plot."""

from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import onnx_ir as ir

import onnxshift
from onnxshift._errors import OnnxShiftError
from onnxshift._files import atomic_write, check_writable, load_model, staged_model
from onnxshift._measure.compare import baselines, compare, first_that_runs
from onnxshift._measure.inputs import Sizes
from onnxshift._measure.runtime import RuntimeFailure, open_session, quiet_options
from onnxshift.cli._output import say
from onnxshift.rewrite import Report

_PLOT_FORMATS = ("png", "svg", "pdf", "jpg", "jpeg")
_NAMES_SHOWN = 3


def say_declined(verb: str, report: Report) -> None:
    """One line for each reason, with the nodes that it applies to."""
    groups: dict[tuple[str, str], list[str]] = {}
    for refusal in report.declined:
        groups.setdefault((refusal.op_type, refusal.reason), []).append(refusal.name)
    for (op_type, reason), names in groups.items():
        more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
        say(f"{verb} {op_type} {', '.join(names[:_NAMES_SHOWN])}{more}: {reason}")


def tally(names: Iterable[str]) -> str:
    return ", ".join(name if count == 1 else f"{count} {name}" for name, count in Counter(names).items())


def write_model(
    model: ir.Model, path: Path, check: Callable[[Path], None], tell: Callable[[str], None] = say
) -> None:
    """`check` sees the very bytes that will be written, and stops the write by raising."""
    with staged_model(model, path) as (staged, data_file):
        try:
            check(staged)
        except OnnxShiftError as error:
            raise OnnxShiftError(
                f"{path} was not written: {str(error).replace(str(staged), 'the result')}"
            ) from error
    tell(f"Wrote {path}" + (f", with its weights in {data_file.name}" if data_file else ""))


def check_against(original: Path, result: Path, sizes: Sizes, *, is_lowered: bool = False) -> None:
    """Says how the result compares with the original on random input, and raises if they differ."""
    model = load_model(original)
    sizes.check(model)
    try:
        reference = _reference(original, is_lowered)
        cases = baselines(reference, model, sizes)
    except RuntimeFailure as failure:
        say(f"The original cannot run in stock ONNX Runtime, so there is nothing to compare with: {failure}")
        try:
            first_that_runs(_session(result, not is_lowered), model, sizes, (64, 224))
        except RuntimeFailure as second:
            say(f"The result did not run here either: {second}")
        else:
            say("The result runs on random input.")
        return
    try:
        comparison = compare(reference, _session(result, not is_lowered), model, cases)
    except RuntimeFailure as failure:
        if is_lowered and "DeformConv" in str(failure):
            say(f"Not compared, as this ONNX Runtime cannot run the standard DeformConv: {failure}")
            return
        raise OnnxShiftError(f"the original runs, and the result does not: {failure}") from failure
    for shapes, error in comparison.errors.items():
        say(f"Compared with the original on random {shapes}: relative error {error:.1e}")
    for doubt in comparison.doubts:
        say(f"Not proven: the output {doubt}")


def _reference(original: Path, is_lowered: bool) -> Any:
    """Stock is the independent judge. Our kernels can judge a lowering too, so they stand in for it there."""
    try:
        return _session(original, with_library=is_lowered)
    except RuntimeFailure:
        if not is_lowered:
            raise
    return open_session(str(original), quiet_options(), create=onnxshift.InferenceSession)


def _session(path: Path, with_library: bool) -> Any:
    options = quiet_options()
    options.enable_cpu_mem_arena = False  # Two sessions live at once.
    return open_session(str(path), onnxshift.register(options) if with_library else options)


def check_plot_path(path: Path | None, inputs: Iterable[Path]) -> None:
    """Refuses before the work is done, not after."""
    if path is None:
        return
    import matplotlib  # noqa: F401

    if path.suffix[1:].lower() not in _PLOT_FORMATS:
        raise OnnxShiftError(f"cannot write {path}: a plot's name ends in .png, .svg, .pdf or .jpg")
    check_writable(path)
    if path.exists() and any(given.exists() and given.samefile(path) for given in inputs):
        raise OnnxShiftError(f"cannot write {path}: it is one of the inputs")


def write_plot(figure: Any, path: Path) -> None:
    with atomic_write(path) as scratch:
        figure.savefig(scratch, format=path.suffix[1:].lower())
