"""Times a layer beside its peers, at equal precision, after comparing the results."""

import contextlib
import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torchvision.ops import deform_conv2d

from benchmarks.attention_layers import Attention, TorchLayer
from benchmarks.gpu.kernels import Kernel
from benchmarks.workloads import Layer
from onnxshift.cases import Case

Engine = Callable[[], torch.Tensor]
# torchvision adds offsets to coordinates in float32, which costs it more than 1e-5 on wide images.
TOLERANCES = {"float32": 2e-4, "tf32": 2e-3, "float16": 2e-3}
_CALLS, _ROUNDS = 10, 7
_PAUSE_CYCLES_A_SECOND = 5e9  # over twice any GPU's clock


def _deform_inputs(layer: Layer) -> tuple[list[torch.Tensor], dict[str, Any]]:
    (batch, channels, *sizes), size = layer.shape, layer.size
    attributes = {"strides": [1, 1], "group": 1, "offset_group": 1, "pads": [size // 2] * 4, **layer.settings}
    outputs = [
        (pixels - 1) // stride + 1 for pixels, stride in zip(sizes, attributes["strides"], strict=True)
    ]
    w = torch.randn(layer.filters, channels // attributes["group"], size, size)
    mask = torch.rand(batch, attributes["offset_group"] * size * size, *outputs)
    offset = 2 * torch.randn(batch, 2 * mask.shape[1], *outputs)
    return [
        torch.randn(layer.shape),
        w / w[0].numel() ** 0.5,
        offset,
        torch.randn(layer.filters),
        mask,
    ], attributes


def _deform_engines(inputs: list[torch.Tensor], attributes: dict[str, Any]) -> dict[str, Engine]:
    x, w, offset, bias, mask = inputs
    window = {"stride": attributes["strides"], "padding": attributes["pads"][:2]}
    return {
        "peer": lambda: deform_conv2d(x, offset, w, bias, mask=mask, **window),
        "floor": lambda: F.conv2d(x, w, bias, groups=attributes["group"], **window),
    }


def _blur_engines(inputs: list[torch.Tensor], attributes: dict[str, Any]) -> dict[str, Engine]:
    size, last = attributes["kernel_shape"][0], attributes.get("channels_last")
    x = inputs[0].permute(0, 3, 1, 2) if last else inputs[0]
    taps = torch.tensor([math.comb(size - 1, tap) / 2 ** (size - 1) for tap in range(size)])
    w = torch.outer(taps, taps).to(x).repeat(x.shape[1], 1, 1, 1)
    copy = torch.empty_like(x)

    def peer() -> torch.Tensor:
        y = F.max_pool2d(x, attributes["max_kernel_shape"], 1) if "max_kernel_shape" in attributes else x
        if attributes.get("border") == "zero":
            y = F.conv2d(y, w, stride=2, padding=size // 2, groups=len(w))
        else:
            y = F.conv2d(F.pad(y, [(size - 1) // 2, size // 2] * 2, "reflect"), w, stride=2, groups=len(w))
        return y.permute(0, 2, 3, 1) if last else y

    return {"peer": peer, "floor": lambda: copy.copy_(x)}


def _allow_tf32(allowed: bool) -> None:
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = allowed


def _microseconds(engines: dict[str, Engine], on_gpu: bool) -> dict[str, float]:
    """Each engine's best time, taking turns."""
    for engine in engines.values():
        engine()  # cuDNN picks its algorithm, and lazy modules load
    best = dict.fromkeys(engines, math.inf)
    for _ in range(_ROUNDS if on_gpu else 1):
        for name, engine in engines.items():
            best[name] = min(best[name], 1e6 * (_on_device(engine) if on_gpu else _on_host(engine)))
    return best


def _on_host(engine: Engine) -> float:
    start = time.perf_counter()
    engine()
    return time.perf_counter() - start


def _on_device(engine: Engine) -> float:
    """The calls are queued behind a pause, so that no engine is timed on its host code.

    A captured graph would leave out any kernel that a peer launches on the default stream.
    """
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(int(_PAUSE_CYCLES_A_SECOND * _CALLS * _on_host(engine)))
    start.record()
    for _ in range(_CALLS):
        engine()
    end.record()
    end.synchronize()
    return 1e-3 * start.elapsed_time(end) / _CALLS


def time_attention(library: Path, layer: Attention, precision: str, device: str) -> dict[str, Any]:
    """The peer is PyTorch's `grid_sample` form, with the same softmax and reference points."""
    case = layer.case(precision)
    # The kernel reads the levels' sizes on the host.
    given = [
        x if x is None else torch.from_numpy(x).to("cpu" if x.dtype.kind == "i" else device)
        for x in case.inputs
    ]
    inputs = [torch.from_numpy(x).to(device) for x in case.feeds().values()]
    expected = TorchLayer(layer.levels).to(device)(*(tensor.float() for tensor in inputs))
    peer = TorchLayer(layer.levels).to(device, inputs[0].dtype)
    return compare(library, case, given, precision, expected, {"peer": lambda: peer(*inputs)})


def compare(
    library: Path,
    case: Case,
    given: Sequence[torch.Tensor | None],
    precision: str,
    expected: torch.Tensor,
    peers: dict[str, Engine],
) -> dict[str, Any]:
    with contextlib.closing(Kernel(library, case, given, precision == "tf32")) as ours:
        error = float((ours().float() - expected).norm() / expected.norm())
        times = _microseconds({"ours": ours, **peers}, expected.is_cuda)
    row = {
        "op": case.op_type,
        "layer": case.name,
        "precision": precision,
        "error": error,
        "microseconds": times,
    }
    return row | {"speedup": times["peer"] / times["ours"]}


def time_layer(library: Path, layer: Layer, precision: str, device: str) -> dict[str, Any]:
    """The peer is torchvision, or Pad and a depthwise Conv. The floor is a plain Conv, or a copy."""
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    with torch.device(device):
        if layer.filters:
            op_type, (inputs, attributes), engines_of = "DeformConv", _deform_inputs(layer), _deform_engines
        else:
            op_type = "MaxBlurPool" if "max_kernel_shape" in layer.settings else "BlurPool"
            attributes = {"kernel_shape": [layer.size] * 2, **layer.settings}
            inputs, engines_of = [torch.randn(layer.shape)], _blur_engines
    inputs = [tensor.half() if precision == "float16" else tensor for tensor in inputs]
    _allow_tf32(False)
    expected = engines_of([tensor.float() for tensor in inputs], attributes)["peer"]()
    _allow_tf32(precision == "tf32")

    given = inputs if layer.filters else [*inputs, None, None]
    case = Case(str(layer), op_type, tuple(t if t is None else t.cpu().numpy() for t in given), attributes)
    row = compare(library, case, given, precision, expected, engines_of(inputs, attributes))
    if not layer.filters:
        times = row["microseconds"]
        moved = (1 + expected.numel() / inputs[0].numel()) / 2  # of the bytes that the copy moves
        row |= {"input_bytes": case.x.nbytes, "share_of_copy": moved * times["floor"] / times["ours"]}
    return row
