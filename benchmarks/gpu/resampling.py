"""Times upsampling and the alias-free activation beside their PyTorch forms."""

import functools
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

from benchmarks.gpu.layers import compare
from benchmarks.workloads import Layer
from onnxshift.cases import Case
from onnxshift.spec import AliasFreeActivation, BlurUpsample

_MODES = {"reflect": "reflect", "edge": "replicate", "zero": "constant", "wrap": "circular"}


def _padded(x: torch.Tensor, op: Any) -> torch.Tensor:
    return F.pad(
        x, [pad for a in reversed(range(op.rank)) for pad in op.pads[a :: op.rank]], _MODES[op.border]
    )


def _filters(x: torch.Tensor, op: Any) -> torch.Tensor:
    taps = functools.reduce(torch.outer, map(torch.from_numpy, op.axis_taps))
    return taps.to(x).repeat(x.shape[1], 1, *[1] * op.rank)


def _peer(op: Any, x: torch.Tensor, frequency: Any, amplitude: Any) -> Any:
    up = getattr(op, "upsampling", op)
    up_filters, down_filters = _filters(x, up), _filters(x, op)
    transposed = F.conv_transpose2d if up.rank == 2 else F.conv_transpose1d
    kept = [slice(up.crops[a], -up.crops[up.rank + a] or None) for a in range(up.rank)]

    def run() -> torch.Tensor:
        u = transposed(_padded(x, up), up_filters, stride=up.strides, groups=x.shape[1])[(..., *kept)]
        if up is op:
            return u
        if frequency is None:
            u = F.leaky_relu(u, op.alpha)
        else:
            u = u + amplitude[:, None] * torch.sin(frequency[:, None] * u) ** 2
        return F.conv1d(_padded(u, op), down_filters, stride=op.strides, groups=x.shape[1])

    return run


def time_resampling(library: Path, table: str, layer: Layer, precision: str, device: str) -> dict[str, Any]:
    """`table` is upsample or activation. The filters are binomial, which changes no time."""
    torch.manual_seed(0)
    settings, rank = dict(layer.settings), len(layer.shape) - 2
    attributes = {
        "kernel_shape": [layer.size] * rank,
        "strides": [settings.pop("ratio", 2)] * rank,
        "border": "edge",
    }
    if table == "activation":
        attributes |= {f"up_{name}": value for name, value in attributes.items()}
    attributes |= settings
    op = (AliasFreeActivation if table == "activation" else BlurUpsample).create(attributes)
    is_snake = table == "activation" and op.activation == "none"
    drawn = [torch.randn(layer.shape), *(torch.rand(layer.shape[1]) if is_snake else None for _ in range(2))]
    given: list[Any] = [x if x is None else x.to(device, getattr(torch, precision)) for x in drawn]
    expected = _peer(op, *(x if x is None else x.float() for x in given))()
    case = Case(
        str(layer), type(op).__name__, tuple(x if x is None else x.cpu().numpy() for x in given), attributes
    )
    return compare(library, case, given, precision, expected, {"peer": _peer(op, *given)})
