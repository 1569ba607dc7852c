"""The `onnxshift` command. Each subcommand imports what it needs when it runs, so `--help` is quick."""

import logging
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Annotated

import typer

from onnxshift.cli import (
    _output,
    antialias,
    bench,
    check,
    demo,
    info,
    lower,
    offsets,
    optimize,
    quantize,
    shift,
)
from onnxshift.errors import OnnxShiftError
from onnxshift.graph.atomic import unwinding_on_signals

app = typer.Typer(
    help="Fast BlurPool and deformable ops for ONNX Runtime.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _command in (
    optimize.optimize,
    lower.lower,
    quantize.quantize,
    bench.bench,
    shift.shift,
    antialias.antialias,
    offsets.offsets,
    info.info,
    check.check,
    demo.demo,
):
    app.command()(_command)


def _show_version(wanted: bool) -> None:
    if wanted:
        _output.say(f"onnxshift {info.installed_version()}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_show_version, is_eager=True)
    ] = False,
) -> None:
    pass


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs a command and exits. Any failure is one line; `ONNXSHIFT_DEBUG=1` shows the traceback and logs."""
    is_debug = os.environ.get("ONNXSHIFT_DEBUG") == "1"
    if not is_debug:
        logging.disable(logging.WARNING)  # The graph libraries log tracebacks for what they recover from.
    warnings.showwarning = lambda message, *_: _output.complain(f"warning: {message}")
    try:
        with unwinding_on_signals():
            app(arguments, prog_name="onnxshift")
    except Exception as error:
        if is_debug:
            raise
        _output.complain(f"error: {_explain(error)}")
        sys.exit(1)


def _explain(error: Exception) -> str:
    if isinstance(error, OnnxShiftError):
        return str(error)
    if isinstance(error, ModuleNotFoundError) and error.name == "PIL":
        return 'images need pillow: install onnxshift with its "plot" extra'
    if isinstance(error, MemoryError):
        return f"out of memory. {error}"
    return (
        f"unexpected {type(error).__name__}: {' '.join(str(error).split())} (ONNXSHIFT_DEBUG=1 shows where)"
    )
