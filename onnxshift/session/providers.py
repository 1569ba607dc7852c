"""Chooses the kind of graph that suits the providers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnxruntime

from onnxshift.library import build_info
from onnxshift.session.runtime import CPU, CUDA, HAS_DEFORM_CONV

Providers = dict[str, dict[str, Any]]  # Each with its options, in the order in which they pick nodes.
_AZURE = "AzureExecutionProvider"  # The CPU wheel lists it first, but it runs no standard op.
_TENSORRT = ("TensorrtExecutionProvider", "NvTensorRTRTXExecutionProvider")


@dataclass(frozen=True)
class Target:
    """What a graph is made for. The default is the CPU."""

    on_cpu: bool = True
    has_kernels: bool = True  # Some provider runs our nodes on the device.
    prefers_standard: bool = False  # The first provider does not, and would be cut in pieces by them.
    has_deform_conv: bool = False  # The standard op runs on the device.
    channels_last: bool = False


def requested(providers: Sequence[Any] | None, provider_options: Sequence[Any] | None) -> Providers:
    """Those of the session's arguments that this runtime has. It names what is wrong with the arguments."""
    available, found = onnxruntime.get_available_providers(), {}
    listed = provider_options if isinstance(provider_options, Sequence) else ()
    for index, provider in enumerate(providers or ()):
        name, options = provider if isinstance(provider, tuple) and len(provider) == 2 else (provider, {})
        options = listed[index] if index < len(listed) else options
        if name in available:
            found[name] = dict(options) if isinstance(options, Mapping) else {}
    return found


def target_of(providers: Providers, trusts_cuda: bool = True) -> Target:
    """Without `trusts_cuda`, our CUDA kernels count as absent."""
    names = [name for name in providers if name != _AZURE]
    first = names[0] if names else CPU
    if first == CPU:
        return Target()
    is_nvidia = first in (CUDA, *_TENSORRT)
    on_cuda = is_nvidia and CUDA in names and CPU not in names[: names.index(CUDA)]
    has_kernels = on_cuda and trusts_cuda and build_info()["cuda"] is not None
    is_ours = first == CUDA and has_kernels
    return Target(
        on_cpu=False,
        has_kernels=has_kernels,
        prefers_standard=not is_ours,
        has_deform_conv=is_nvidia and HAS_DEFORM_CONV,  # TensorRT imports it too.
        channels_last=is_ours and str(providers[CUDA].get("prefer_nhwc")).lower() in ("1", "true"),
    )
