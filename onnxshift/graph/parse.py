"""Turns a path or bytes into a ModelProto, or says what the file is instead."""

import mmap
import os
import stat
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from onnxshift.errors import OnnxShiftError
from onnxshift.graph import external

ModelSource = str | os.PathLike[str] | bytes | onnx.ModelProto

_CHECKPOINT = "not an ONNX model: export the network to ONNX first"
_IMAGE = "is an image, not an ONNX model"
# (offset, magic bytes, cause)
_OTHER_FORMATS = (
    (0, external.LFS_POINTER, external.LFS_ADVICE),
    (0, b"PK\x03\x04", f"is a zip archive such as a PyTorch or Keras checkpoint, {_CHECKPOINT}"),
    (0, b"\x80", f"is a Python pickle such as a PyTorch checkpoint, {_CHECKPOINT}"),
    (8, b'{"', f"is a safetensors checkpoint, {_CHECKPOINT}"),
    (0, b"\x89HDF", f"is an HDF5 checkpoint, {_CHECKPOINT}"),
    (4, b"TFL3", f"is a TensorFlow Lite file, {_CHECKPOINT}"),
    (4, b"ORTM", "is in ONNX Runtime's own .ort format: give the .onnx file that it was made from"),
    (0, b"\xff\xd8\xff", _IMAGE),
    (0, b"\x89PNG", _IMAGE),
    (0, b"\x1f\x8b", "is compressed with gzip: unpack it first"),
    (0, b"<", "is a web page or XML, not an ONNX model: if it was downloaded, use the raw file's link"),
    (0, b"\x08", "is cut off or damaged: copy or download it again"),  # A model begins with its IR version.
)


class Parsed:
    """Parses a source once for two readers: one that only looks, and one that takes the message over."""

    def __init__(self, source: ModelSource) -> None:
        self.path = os.fspath(source) if isinstance(source, str | os.PathLike) else None
        self._source = source
        self._message: onnx.ModelProto | None = None

    def look(self) -> onnx.ModelProto:
        if self._message is None:
            self._message = _parse(self._source)
        return self._message

    def take(self) -> onnx.ModelProto:
        """The message shares nothing with the source. A later call parses again."""
        message, self._message = self.look(), None
        return message


def _parse(source: ModelSource) -> onnx.ModelProto:
    if isinstance(source, bytes):
        return _decode(memoryview(source))
    if isinstance(source, onnx.ModelProto):
        if not source.HasField("graph"):
            raise OnnxShiftError("has no graph")
        (proto := onnx.ModelProto()).CopyFrom(source)  # The IR writes through to the messages that it wraps.
        return proto
    status = Path(source).stat()
    if stat.S_ISDIR(status.st_mode):
        raise OnnxShiftError("is a folder: give the .onnx file")
    if not stat.S_ISREG(status.st_mode):
        raise OnnxShiftError("is not a regular file")
    if status.st_size > onnx.checker.MAXIMUM_PROTOBUF:
        raise OnnxShiftError("is not an ONNX model: one holds under 2 GB, and the rest as external data")
    if not status.st_size:
        raise OnnxShiftError("is empty")
    with (
        Path(source).open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped,
        memoryview(mapped) as content,
    ):
        return _decode(content)


def _decode(content: memoryview) -> onnx.ModelProto:
    proto, head = onnx.ModelProto(), bytes(content[:64])
    try:
        proto.ParseFromString(content)
    except DecodeError:
        proto.Clear()
    # A cut between two fields still parses, and the opset list comes after the graph.
    if not (proto.HasField("graph") and proto.opset_import):
        causes = (cause for offset, magic, cause in _OTHER_FORMATS if head.startswith(magic, offset))
        raise OnnxShiftError(next(causes, "is not an ONNX model") if head else "is empty")
    return proto
