"""Prints. Names come from users' files, so no markup or control character in them takes effect."""

import contextlib
import dataclasses
import errno
import json
import math
import os
import shutil
import sys
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TextIO

from onnxshift.errors import OnnxShiftError


def say(line: str = "") -> None:
    line = _plain(line, sys.stdout)
    if sys.stdout.isatty():
        width = shutil.get_terminal_size().columns
        line = textwrap.fill(
            line, width, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
        )
    _write(line, sys.stdout)


def complain(line: str) -> None:
    _write(_plain(line, sys.stderr), sys.stderr)


def table(headings: Sequence[str], rows: Iterable[Sequence[object]], text_columns: int = 1) -> None:
    """The columns after the first `text_columns` hold figures. A column of None alone is left out."""
    from rich import box
    from rich.console import Console
    from rich.table import Table

    grid = Table(box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 1, 0, 0), pad_edge=False)
    columns = []
    for index, (heading, *cells) in enumerate(zip(headings, *rows, strict=True)):
        if any(cell is not None for cell in cells):
            is_text = index < text_columns
            grid.add_column(
                str(heading), justify="left" if is_text else "right", overflow="fold", no_wrap=not is_text
            )
            columns.append(["-" if cell is None else _plain(str(cell), sys.stdout) for cell in cells])
    for row in zip(*columns, strict=True):
        grid.add_row(*row)
    width = None if sys.stdout.isatty() else 1000  # In a log, a row stays one line.
    console = Console(markup=False, emoji=False, highlight=False, width=width)
    with console.capture() as drawn:
        console.print(grid)
    _write("\n".join(line.rstrip() for line in drawn.get().splitlines()), sys.stdout)


def say_json(document: object) -> None:
    """Takes dataclasses and arrays too. JSON has no NaN or infinity, so each is null."""
    _write(json.dumps(_jsonable(document)), sys.stdout)


@contextlib.contextmanager
def progress(description: str) -> Iterator[Callable[[int, int], None]]:
    """Shows a bar while stderr is a terminal. Call what it yields with the steps done and in all."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

    columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeRemainingColumn()
    console = Console(stderr=True)
    with Progress(
        *columns, console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task(_plain(description, sys.stderr), total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def figure(value: float | None, style: str) -> str | None:
    return None if value is None else format(value, style)


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _write(text: str, stream: TextIO) -> None:
    """A reader that has seen enough, as `head` or `grep -q` has, must not keep a file from being written."""
    try:
        print(text, file=stream, flush=True)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())  # Python would flush it again at exit.
        if error.errno not in (errno.EPIPE, errno.EINVAL):  # Windows reports a closed pipe with either.
            raise OnnxShiftError(f"cannot write to {stream.name}: {error.strerror}") from None


def _plain(text: str, stream: TextIO) -> str:
    shown = "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
    encoding = stream.encoding or "utf-8"
    return shown.encode(encoding, "backslashreplace").decode(encoding)


def _jsonable(item: Any) -> Any:
    if dataclasses.is_dataclass(item):
        item = vars(item)
    if hasattr(item, "tolist"):
        item = item.tolist()
    if isinstance(item, dict):
        return {key: _jsonable(value) for key, value in item.items()}
    if isinstance(item, list | tuple):
        return list(map(_jsonable, item))
    return None if isinstance(item, float) and not math.isfinite(item) else item
