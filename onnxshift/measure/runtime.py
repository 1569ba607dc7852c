"""Opens ONNX Runtime sessions that fail with one line and never change provider on the quiet."""

import contextlib
import re
from collections.abc import Callable, Iterator
from typing import Any

import onnxruntime

from onnxshift.errors import OnnxShiftError
from onnxshift.session.runtime import CPU, StockSession

# The status prefix, a dump of the node, and the C++ source line with its function's signature or name.
_NOISE = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : |Load model from .*? failed: ?"
    r"|Non-zero status code returned while running |Status Message: |In Node, \(.*? , Error "
    r"|\S+\.(cc|cpp|h):\d+ ((\S+ ){0,3}?\S+::[^ (]+\(([^()]|\([^()]*\))*\)( const)?( \[with .*?\])?|\S+) "
)
_FATAL = 4


class RuntimeFailure(OnnxShiftError):
    """ONNX Runtime could not load or run a model."""


def find_provider(name: str) -> str:
    """Returns the full name of an available provider: `cuda` stands for CUDAExecutionProvider."""
    available = onnxruntime.get_available_providers()
    for provider in available:
        if name.lower() in (provider.lower(), provider.lower().removesuffix("executionprovider")):
            return provider
    advice = "; CUDA needs the onnxruntime-gpu package" if name.lower().startswith("cuda") else ""
    raise OnnxShiftError(f"this ONNX Runtime has no provider {name!r}: it has {', '.join(available)}{advice}")


def quiet_options(threads: int = 0) -> onnxruntime.SessionOptions:
    """Options that log nothing: errors arrive as exceptions anyway. 0 threads is the runtime's default."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL
    options.intra_op_num_threads = threads
    return options


@contextlib.contextmanager
def runtime_errors(context: str = "") -> Iterator[None]:
    """The runtime's exceptions share no base class but `Exception`."""
    try:
        yield
    except Exception as error:
        cause = _NOISE.sub("", " ".join(str(error).split())) or type(error).__name__
        raise RuntimeFailure(f"{context}: {cause}" if context else cause) from error


def open_session(
    source: str | bytes,
    options: onnxruntime.SessionOptions,
    provider: str = CPU,
    create: Callable[..., Any] = StockSession,
    **provider_options: str,
) -> Any:
    """Creates a session on `provider`, where the runtime would fall back to the CPU with only a warning."""
    with runtime_errors():
        session = create(source, options, providers=[(provider, provider_options)], enable_fallback=0)
    if session.get_providers()[0] != provider:
        raise OnnxShiftError(f"{provider} did not start: check that its driver and libraries are installed")
    session.disable_fallback()
    return session
