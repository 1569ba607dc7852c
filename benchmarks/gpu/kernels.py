"""Our kernels as functions of torch tensors, through tests/native/gpu/layers.cc."""

import ctypes
from collections.abc import Sequence
from pathlib import Path

import torch

from onnxshift.cases import Case
from tests.native.driver import encode


class Kernel:
    """One case's node, loaded. A call queues it on torch's current stream, and returns its output."""

    def __init__(self, library: Path, case: Case, inputs: Sequence[torch.Tensor | None], tf32: bool) -> None:
        x = inputs[0]
        assert x is not None
        self._library = ctypes.CDLL(str(library))
        self._library.layer_open.restype = self._library.layer_run.restype = ctypes.c_char_p
        self._output = x.new_empty(case.output_shape())
        self._held = [*inputs, self._output]
        self._allocate = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)(self._take)
        self._layer = ctypes.c_void_p()
        pointers = (ctypes.c_void_p * len(self._held))(
            *(t if t is None else t.data_ptr() for t in self._held)
        )
        job = encode(case)
        arguments = (job, ctypes.c_size_t(len(job)), pointers, self._allocate, self._stream(), int(tf32))
        _check(self._library.layer_open(*arguments, ctypes.byref(self._layer)))

    def __call__(self) -> torch.Tensor:
        kept = len(self._held)
        _check(self._library.layer_run(self._layer, self._stream()))
        del self._held[kept:]
        return self._output

    def close(self) -> None:
        self._library.layer_close(self._layer)
        self._held.clear()

    def _take(self, size: int) -> int:
        self._held.append(memory := self._output.new_empty(size, dtype=torch.uint8))
        return memory.data_ptr()

    def _stream(self) -> ctypes.c_void_p:
        return ctypes.c_void_p(torch.cuda.current_stream().cuda_stream if self._output.is_cuda else None)


def _check(failure: bytes | None) -> None:
    if failure:
        raise RuntimeError(failure.decode())
