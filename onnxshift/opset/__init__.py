"""The `ai.onnxshift` domain: write graphs that use its ops, and make them portable.

`make_node` serves `onnx.helper`. Each op is also a name here, such as `BlurPool`, to call in a `@script`
function. `attach` finishes a model from either. onnxscript is imported only when it is needed.
"""

import importlib
from typing import Any

from onnxshift.opset._authoring import (
    alias_free_attributes,
    attach,
    blur_attributes,
    make_node,
    quantize_weights,
)
from onnxshift.opset._embed import embed, inline_body, nested_nodes, uses_standard_deform_conv
from onnxshift.opset._nodes import (
    BODY_OPSET,
    complete,
    has_our_nodes,
    infer_shapes,
    normalize,
    our_nodes,
    present,
    read_spec,
    written,
)
from onnxshift.spec import DOMAIN, SPECS, VERSION
from onnxshift.spec.blur_pool import binomial

__all__ = [
    "BODY_OPSET",
    "DOMAIN",
    "VERSION",
    "alias_free_attributes",
    "attach",
    "binomial",
    "blur_attributes",
    "complete",
    "embed",
    "has_our_nodes",
    "infer_shapes",
    "inline_body",
    "make_node",
    "nested_nodes",
    "normalize",
    "our_nodes",
    "present",
    "quantize_weights",
    "read_spec",
    "uses_standard_deform_conv",
    "written",
]


def __getattr__(name: str) -> Any:
    if name in SPECS:
        return importlib.import_module(f"{__name__}._script").ScriptOp(name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
