"""Writing graphs with `onnx.helper`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from onnxshift.errors import OnnxShiftError
from onnxshift.graph.load import ModelSource, load_model
from onnxshift.graph.save import to_proto
from onnxshift.opset._embed import embed
from onnxshift.opset._nodes import written
from onnxshift.spec import DOMAIN, spec_of
from onnxshift.spec.op import MAX_KERNEL

_FRAMEWORKS = ("antialiased-cnns", "timm", "kornia", "tensorflow")


def make_node(
    op_type: str, inputs: Sequence[str], outputs: Sequence[str], name: str | None = None, **attributes: Any
) -> onnx.NodeProto:
    """Like `onnx.helper.make_node`, but the attributes are checked, and each default is written out."""
    spec = spec_of(op_type).create(attributes)
    spec.check_presence([bool(value) for value in inputs])
    return onnx.helper.make_node(op_type, inputs, outputs, name, domain=DOMAIN, **written(spec))


def attach(model: ModelSource) -> onnx.ModelProto:
    """Returns a copy that runs with the library or without: our nodes are complete, and have their bodies."""
    copy = load_model(model)
    embed(copy)
    return to_proto(copy)


def blur_attributes(
    framework: str, size: int = 3, stride: int = 2, *, rank: int = 2, with_max: bool = False
) -> dict[str, Any]:
    """The attributes of BlurPool that pad as a framework does; with `with_max`, those of MaxBlurPool.

    `framework` is antialiased-cnns, timm, kornia or tensorflow. The last is channels last.
    """
    if framework not in _FRAMEWORKS:
        raise OnnxShiftError(f"expected a framework among {', '.join(_FRAMEWORKS)}, got {framework!r}")
    attributes: dict[str, Any] = {
        "kernel_shape": [size] * rank,
        "strides": [stride] * rank,
        "border": "zero" if framework in ("kornia", "tensorflow") else "reflect",
    }
    if framework == "tensorflow":
        attributes |= {"auto_pad": "SAME_UPPER", "channels_last": 1}
    elif framework == "timm":
        attributes["pads"] = [(stride + size - 2) // 2] * 2 * rank
    else:
        attributes["pads"] = [(size - 1) // 2] * rank + [size // 2] * rank
    if with_max:
        window, before, after = {"timm": (3, 1, 1), "tensorflow": (2, 0, 1)}.get(framework, (2, 0, 0))
        attributes |= {"max_kernel_shape": [window] * rank, "max_pads": [before] * rank + [after] * rank}
    return attributes


def alias_free_attributes(size: int = 12, ratio: int = 2) -> dict[str, Any]:
    """The attributes of AliasFreeActivation that resample as BigVGAN does, with a Kaiser-windowed sinc."""
    if not 1 <= ratio <= size <= MAX_KERNEL:
        raise OnnxShiftError(
            f"expected 1 <= ratio <= size <= {MAX_KERNEL}, got ratio {ratio} and size {size}"
        )
    # Kaiser's formulas, for a transition band that reaches 0.6 / ratio to either side of the cutoff.
    decibels = 2.285 * (size // 2 - 1) * np.pi * 2.4 / ratio + 7.95
    excess = max(decibels - 21, 0)
    shape = 0.1102 * (decibels - 8.7) if decibels > 50 else 0.5842 * excess**0.4 + 0.07886 * excess
    taps = np.kaiser(size, shape) * np.sinc((np.arange(size) - (size - 1) / 2) / ratio)
    taps, pad = taps / taps.sum(), size // ratio - 1
    blur = {"kernel_shape": [size], "taps": taps.tolist(), "strides": [ratio], "border": "edge"}
    return (
        blur
        | {f"up_{name}": value for name, value in blur.items()}
        | {
            "up_taps": (taps * ratio).tolist(),
            "up_pads": [pad, pad],
            "up_crops": [pad * ratio + (size - ratio + odd) // 2 for odd in (0, 1)],
        }
    )


def quantize_weights(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`W` and `w_scale` of the integer ops: symmetric int8 weights, and the scale of each filter."""
    if weights.ndim < 2 or not weights.size or not np.isfinite(weights).all():
        raise OnnxShiftError(f"expected finite filters along the first axis, got shape {list(weights.shape)}")
    rows = weights.reshape(len(weights), -1).astype(np.float32)
    scale = np.abs(rows).max(axis=1) / np.float32(127)
    scale[scale < np.finfo(np.float32).tiny] = 1
    return np.rint(rows / scale[:, None]).astype(np.int8).reshape(weights.shape), scale
