"""A temporary folder for weights that the runtime maps into memory.

Windows refuses to delete a mapped file, and a session can last until the process ends. Such a folder is
marked as spent, and is removed at exit or else by the next process that needs one.
"""

import atexit
import contextlib
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

_PREFIX, _SPENT = "onnxshift-", ".spent"


@contextlib.contextmanager
def temporary_folder() -> Iterator[Path]:
    _sweep()
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX))
    try:
        yield folder
    finally:
        try:
            shutil.rmtree(folder)
        except PermissionError:
            folder.with_suffix(_SPENT).touch()
            atexit.register(_sweep)


def _sweep() -> None:
    if sys.platform != "win32":  # Elsewhere nothing is left, and other users can write to that folder.
        return
    for mark in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*{_SPENT}"):
        shutil.rmtree(mark.with_suffix(""), ignore_errors=True)
        if not mark.with_suffix("").exists():
            mark.unlink(missing_ok=True)
