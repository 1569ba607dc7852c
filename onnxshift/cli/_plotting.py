"""Chooses a command's plot file before the work is done, and writes it after."""

import importlib.util
import itertools
import os
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from onnxshift.cli._output import complain
from onnxshift.errors import OnnxShiftError
from onnxshift.graph.atomic import atomic_write, check_writable

_FORMATS = ("png", "svg", "pdf", "jpg", "jpeg")


def plot_path(given: Path | None, default: str | None, inputs: Iterable[Path]) -> Path | None:
    """A plot that was not asked for by name replaces no file, and never stops the command."""
    if given is not None:
        _check(given, inputs)
        return given
    if default is None:
        return None
    names = itertools.chain([f"{default}.png"], (f"{default}-{count}.png" for count in itertools.count(2)))
    free = Path(next(name for name in names if not os.path.lexists(name)))
    try:
        _check(free, ())
    except OnnxShiftError as error:
        complain(f"warning: no plot: {error}")
        return None
    return free


def _check(path: Path, inputs: Iterable[Path]) -> None:
    if not importlib.util.find_spec("matplotlib"):
        raise OnnxShiftError('plots need matplotlib: install onnxshift with its "plot" extra')
    check_writable(path)
    if path.suffix[1:].lower() not in _FORMATS:
        raise OnnxShiftError(f"cannot write {path}: a plot's name ends in .png, .svg, .pdf or .jpg")
    if path.exists() and any(given.exists() and given.samefile(path) for given in inputs):
        raise OnnxShiftError(f"cannot write {path}: it is one of the inputs")


def write_plot(figure: Any, path: Path) -> None:
    with atomic_write(path) as scratch, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # One for each letter that is drawn as a box.
        figure.savefig(scratch, format=path.suffix[1:].lower())
