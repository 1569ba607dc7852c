"""Writes the model that a command made, once it has been checked."""

import os
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import onnx_ir as ir

import onnxshift
from onnxshift.cli._output import complain, say
from onnxshift.errors import OnnxShiftError
from onnxshift.graph.atomic import check_writable
from onnxshift.graph.load import load_model
from onnxshift.graph.save import staged_model
from onnxshift.measure.compare import baselines, compare, first_that_runs
from onnxshift.measure.inputs import Sizes
from onnxshift.measure.runtime import RuntimeFailure, open_session, quiet_options
from onnxshift.rewrite import Report


def say_declined(verb: str, report: Report) -> None:
    """One line for each reason, with the nodes that it applies to."""
    groups: dict[tuple[str, str], list[str]] = {}
    for refusal in report.declined:
        groups.setdefault((refusal.op_type, refusal.reason), []).append(refusal.name)
    for (op_type, reason), names in groups.items():
        say(f"{verb} {op_type} {', '.join(names)}: {reason}")


def tally(names: Iterable[str]) -> str:
    return ", ".join(name if count == 1 else f"{count} {name}" for name, count in Counter(names).items())


def output_path(text: str) -> Path:
    """Refuses before the work is done. A slip must not put a model in an image's or a checkpoint's place."""
    if text.endswith(("/", os.sep)):  # `Path` drops the slash, and a file would take the folder's name.
        raise OnnxShiftError(f"cannot write {text}: it is a folder; give a file name")
    path = Path(text)
    check_writable(path)
    if path.suffix.lower() != ".onnx" and path.exists() and path.stat().st_size and _data_files(path) is None:
        raise OnnxShiftError(f"cannot write {path}: it exists, and is not an ONNX model")
    return path


def _data_files(path: Path) -> set[Path] | None:
    """Where the model at `path` keeps its weights, or None if there is no model."""
    try:
        tensors = (value.const_value for value in load_model(path).graph.initializers.values())
    except OnnxShiftError:
        return None
    return {Path(tensor.path) for tensor in tensors if isinstance(tensor, ir.ExternalTensor)}


def write_model(
    model: ir.Model, path: Path, check: Callable[[Path], None], tell: Callable[[str], None] = say
) -> None:
    """`check` sees the very bytes that will be written, and stops the write by raising."""
    old_files = set() if path.is_symlink() else _data_files(path) or set()
    with staged_model(model, path) as (staged, data_file):
        try:
            check(staged)
        except OnnxShiftError as error:
            raise OnnxShiftError(
                f"{path} was not written: {str(error).replace(str(staged), 'the result')}"
            ) from error
    tell(f"Wrote {path}" + (f", with its weights in {data_file.name}" if data_file else ""))
    for unused in sorted(old_files - {data_file and data_file.resolve()}):
        tell(f"It no longer uses {unused}: delete that file if no other model does.")


def write_checked(
    model: ir.Model, path: Path, original: Path, sizes: Sizes | None, as_json: bool, is_lowered: bool = False
) -> dict[str, Any]:
    """Compares with the original unless `sizes` is None, then writes. Returns the outcome, for JSON."""
    lines: list[str] = []
    outcome: dict[str, Any] = {"output": str(path), "error": None, "check": lines}

    def check(staged: Path) -> None:
        if sizes is not None:
            tell = lines.append if as_json else say
            outcome["error"] = check_against(original, staged, sizes, is_lowered=is_lowered, tell=tell)

    write_model(model, path, check, tell=complain if as_json else say)
    return outcome


def check_against(
    original: Path, result: Path, sizes: Sizes, *, is_lowered: bool = False, tell: Callable[[str], None] = say
) -> float | None:
    """Tells how the result compares on random input, and raises if it differs. Returns the worst error."""
    model = load_model(original)
    sizes = sizes.checked(model)
    try:
        reference = _reference(original, is_lowered)
        cases = baselines(reference, model, sizes)
    except RuntimeFailure as failure:
        outcome = _try_alone(result, model, sizes, is_lowered, failure)
        tell(f"The original cannot run in stock ONNX Runtime, so there is nothing to compare with: {failure}")
        tell(outcome)
        return None
    found = []
    for with_library in (False,) if is_lowered else (True, False):
        where = "" if is_lowered else "with the library, " if with_library else "without the library, "
        try:
            found.append(compare(reference, _session(result, with_library), model, cases, is_lowered))
        except RuntimeFailure as failure:
            if not is_lowered or "DeformConv" not in str(failure):
                raise OnnxShiftError(
                    f"{where}the original runs, and the result does not: {failure}"
                ) from failure
            tell(f"Not compared, as this ONNX Runtime cannot run the standard DeformConv: {failure}")
            return None
        except OnnxShiftError as difference:
            raise OnnxShiftError(f"{where}{difference}") from None
    for shapes in found[0].errors:
        error = max(comparison.errors[shapes] for comparison in found)
        tell(f"Compared with the original on random {shapes}: relative error {error:.1e}")
    for doubt in dict.fromkeys(doubt for comparison in found for doubt in comparison.doubts):
        tell(f"Not proven: the output {doubt}")
    return max((error for comparison in found for error in comparison.errors.values()), default=None)


def _try_alone(result: Path, model: ir.Model, sizes: Sizes, is_lowered: bool, cause: RuntimeFailure) -> str:
    session = None
    try:
        session = _session(result, not is_lowered)
        first_that_runs(session, model, sizes)
        outcome = "The result runs on random input."
    except RuntimeFailure as failure:
        if session and (sizes.shapes or sizes.dims):  # A mistyped size must not turn the check off.
            raise OnnxShiftError(f"the sizes that were given do not suit the model: {failure}") from failure
        outcome = f"The result did not run here either{'.' if str(failure) == str(cause) else f': {failure}'}"
    return outcome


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
