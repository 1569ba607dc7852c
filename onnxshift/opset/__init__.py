"""The `ai.onnxshift` domain: write graphs that use its ops, and make them portable.

`make_node` serves `onnx.helper`. Each op is also a name here, such as `BlurPool`, to call in a `@script`
function. `attach` finishes a model from either. onnxscript is imported only when it is needed.
"""

import importlib
from typing import Any

from onnxshift.opset._authoring import attach, blur_attributes, make_node
from onnxshift.opset._embed import embed, uses_standard_deform_conv
from onnxshift.opset._nodes import VERSION, check_version, complete
from onnxshift.opset._shapes import infer_shapes
from onnxshift.opset._upgrade import raise_opset
from onnxshift.reference import SPECS
from onnxshift.reference._blur_pool import binomial
from onnxshift.reference._op import DOMAIN

__all__ = [
    "DOMAIN",
    "VERSION",
    "attach",
    "binomial",
    "blur_attributes",
    "check_version",
    "complete",
    "embed",
    "infer_shapes",
    "make_node",
    "raise_opset",
    "uses_standard_deform_conv",
]


def __getattr__(name: str) -> Any:
    if name in SPECS:
        return importlib.import_module(f"{__name__}._script").ScriptOp(name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
