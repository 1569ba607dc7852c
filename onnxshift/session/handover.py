"""Hands a model to the runtime: as bytes, or through a file where its weights are large."""

import contextlib
import gc
import io
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import onnx_ir as ir

from onnxshift.graph.atomic import unwinding_on_signals
from onnxshift.graph.read import weight_bytes
from onnxshift.graph.save import runnable, stream
from onnxshift.graph.temporary import temporary_folder

LARGE_BYTES = 16 << 20
# One protobuf message holds under 2 GiB. Past this, the weights go over as external data.
MAX_MESSAGE_BYTES = (2 << 30) - (128 << 20)


def hand_over(
    model: ir.Model, files: contextlib.ExitStack, data_folder: Path | None = None, name: str | None = None
) -> str | bytes:
    """Returns what a session takes. A path holds until `files` closes.

    With `data_folder`, external data is not copied, and the session's options must name that folder. With
    `name`, the model goes over as a file of that name, whatever its size.
    """
    if weight_bytes(model) > MAX_MESSAGE_BYTES:
        return files.enter_context(runnable(model))
    if name or weight_bytes(model) > LARGE_BYTES:
        with contextlib.suppress(OSError), contextlib.ExitStack() as attempt:  # No room, or no folder.
            path = attempt.enter_context(scratch_file(name))
            with Path(path).open("wb") as file:
                stream(model, file, data_folder)
                file.seek(0)  # On macOS, every opening of a descriptor's path shares its position.
            files.enter_context(attempt.pop_all())
            return path
    stream(model, content := io.BytesIO(), data_folder)
    return content.getvalue()


@contextlib.contextmanager
def scratch_file(name: str | None = None) -> Iterator[str]:
    """Yields the path for a new file. Where it can do without a name, even a kill leaves nothing."""
    if name or sys.platform == "win32":  # There the runtime cannot open a file that is deleted on closing.
        with unwinding_on_signals(), temporary_folder() as folder:
            yield str(folder / (name or "model.onnx"))
    else:
        with tempfile.TemporaryFile() as file:
            yield f"/dev/fd/{file.fileno()}"


def discard(model: ir.Model, source: str | bytes) -> None:
    """Frees the weights of a model that was handed over as `source`, before the runtime loads its own."""
    if isinstance(source, str) or len(source) > LARGE_BYTES:
        model.graph = ir.Graph([], [], nodes=[])
        gc.collect()  # The IR has cycles, and any one of its tensors keeps the whole parsed file.
