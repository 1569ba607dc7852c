"""Writing graphs with `onnx.helper`."""

from collections.abc import Sequence
from typing import Any

import onnx

from onnxshift.errors import OnnxShiftError
from onnxshift.graph.load import ModelSource, load_model
from onnxshift.graph.save import to_proto
from onnxshift.opset._embed import embed
from onnxshift.opset._nodes import written
from onnxshift.spec import DOMAIN, spec_of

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
