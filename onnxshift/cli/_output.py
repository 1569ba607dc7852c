"""Prints. Names come from users' files, so no markup or control character in them takes effect."""

import contextlib
import dataclasses
import json
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TextIO


def say(line: str = "") -> None:
    print(_plain(line, sys.stdout), flush=True)


def complain(line: str) -> None:
    print(_plain(line, sys.stderr), file=sys.stderr, flush=True)


def table(headings: Sequence[str], rows: Iterable[Sequence[object]], text_columns: int = 1) -> None:
    """The columns after the first `text_columns` hold figures, and are set to the right."""
    from rich import box
    from rich.console import Console
    from rich.table import Table

    grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, heading in enumerate(headings):
        grid.add_column(heading, justify="left" if index < text_columns else "right", overflow="fold")
    for row in rows:
        grid.add_row(*(_plain(str(cell), sys.stdout) for cell in row))
    width = None if sys.stdout.isatty() else 1000  # In a log, a row stays one line.
    Console(markup=False, emoji=False, highlight=False, width=width).print(grid)


def say_json(document: object) -> None:
    """Takes dataclasses and arrays too. JSON has no NaN or infinity, so each is null."""
    print(json.dumps(_jsonable(document)))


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


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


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
