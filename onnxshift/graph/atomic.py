"""Writes a file so that its path holds either the old content or all of the new."""

import contextlib
import os
import secrets
import shutil
import signal
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

from onnxshift.errors import OnnxShiftError


def check_writable(path: Path) -> None:
    """Refuses an output that cannot be written, so that long work need not be done first."""
    with write_errors(path):
        if path.is_dir():
            cause = "it is a folder; give a file name"
        elif not path.parent.is_dir():
            cause = f"there is no folder {path.parent}"
        # A rename would replace the device or its link in /dev, not write to it.
        elif (path.exists() and not path.is_file()) or path.parent == Path("/dev"):
            cause = "it is not a regular file"
        elif not os.access(path.parent, os.W_OK | os.X_OK):
            cause = "its folder is read-only"
        elif path.exists() and not os.access(path, os.W_OK):
            cause = "it is read-only"
        else:
            return
    raise OnnxShiftError(f"cannot write {path}: {cause}")


@contextlib.contextmanager
def write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OnnxShiftError(f"cannot write {path}: {error.strerror or error}") from None


@contextlib.contextmanager
def scratch_beside(path: Path) -> Iterator[Path]:
    """Yields an unused name in the same folder, and removes whatever it names at the end."""
    scratch = path.with_name(f".onnxshift-{secrets.token_hex(6)}.tmp")
    try:
        yield scratch
    finally:
        scratch.unlink(missing_ok=True)


def publish(scratch: Path, path: Path) -> None:
    """Renames a finished file over `path`. A symbolic link is replaced, so a cache behind it is unharmed."""
    with scratch.open("r+b") as file:  # Windows flushes only a handle that can write.
        os.fsync(file.fileno())
    if path.exists():
        shutil.copymode(path, scratch)
    scratch.replace(path)


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yields a scratch path, which becomes `path` if the block ends without an exception."""
    check_writable(path)
    with write_errors(path), scratch_beside(path) as scratch:
        yield scratch
        publish(scratch, path)


@contextlib.contextmanager
def unwinding_on_signals() -> Iterator[None]:
    """Turns the signals that would end the process at once into an exit, which removes scratch files."""
    numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    is_main = threading.current_thread() is threading.main_thread()  # No other may set a handler.
    taken = [number for number in numbers if is_main and signal.getsignal(number) == signal.SIG_DFL]
    for number in taken:
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        for number in taken:
            signal.signal(number, signal.SIG_DFL)
