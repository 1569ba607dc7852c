"""Keeps samples so that they can be read many times, however they arrived."""

import os
import pickle
import tempfile
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from onnxshift.errors import OnnxShiftError
from onnxshift.samples.fit import Feeds
from onnxshift.samples.images import evenly_spread

_MEMORY_BYTES = 256 << 20
_MAX_GIB = 8
_HELD_OUT_SHARE = 5


@dataclass(frozen=True)
class Sample:
    """The input of one run. `name` is for messages, and `feeds()` returns a fresh copy of the arrays."""

    name: str
    feeds: Callable[[], Feeds]
    normalization: str | None = None  # If it was an image.


class Store:
    """Copies each sample, as a generator may refill one buffer. Much data moves to a nameless file."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_MEMORY_BYTES)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def add(self, name: str, feeds: Feeds) -> Sample:
        offset = self._file.seek(0, os.SEEK_END)
        if offset > _MAX_GIB << 30:
            raise OnnxShiftError(
                f"the data passes {_MAX_GIB} GiB at {name}: a hundred samples are often enough"
            )
        pickle.dump(feeds, self._file, pickle.HIGHEST_PROTOCOL)
        return Sample(name, lambda: self._load(offset))

    def _load(self, offset: int) -> Feeds:
        self._file.seek(offset)
        return pickle.load(self._file)


def split(samples: Sequence[Sample], most: int = 16) -> tuple[list[Sample], list[Sample]]:
    """Returns those to calibrate on, and a fifth (at least 1, at most `most`) to judge the result on.

    A single sample calibrates, and none is held out.
    """
    held_out = evenly_spread(samples, min(max(len(samples) // _HELD_OUT_SHARE, 1), most, len(samples) - 1))
    return [sample for sample in samples if sample not in held_out], held_out
