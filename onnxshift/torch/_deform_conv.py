"""`torchvision.ops.deform_conv2d` as `ai.onnxshift::DeformConv`, for both of torch's exporters."""

from collections.abc import Callable
from typing import Any

import torch
import torchvision  # noqa: F401  It defines the op.
from onnx.defs import OpSchema
from onnxscript import values

from onnxshift.opset import DOMAIN, VERSION

_OLDEST_OPSET = 11


def translation_table() -> dict[Callable, Callable]:
    """The `custom_translation_table` for `torch.onnx.export(..., dynamo=True)`."""
    return {torch.ops.torchvision.deform_conv2d.default: _translate}


def register() -> None:
    """Teaches the op to `torch.onnx.export(..., dynamo=False)`, for the rest of the process."""
    torch.onnx.register_custom_op_symbolic("torchvision::deform_conv2d", _symbolic, _OLDEST_OPSET)


class StaticFilters(torch.overrides.TorchFunctionMode):
    """While tracing, fixes the shape of filters that are inputs: the groups, which are attributes, follow."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.torchvision.deform_conv2d:
            for size in args[1].shape:
                int(size)
            args = (*args[:5], *map(int, args[5:-1]), args[-1])
        return func(*args, **(kwargs or {}))


def _node(*arguments: Any) -> tuple[list, dict]:
    """Turns torchvision's arguments into our inputs and attributes."""
    x, weight, offset, mask, bias, *options = arguments
    stride_h, stride_w, pad_h, pad_w, dilation_h, dilation_w, group, offset_group, use_mask = options
    return [x, weight, offset, bias, *([mask] if use_mask else [])], {
        "strides": [stride_h, stride_w],
        "pads": [pad_h, pad_w] * 2,
        "dilations": [dilation_h, dilation_w],
        "group": group,
        "offset_group": offset_group,
    }


def _translate(*arguments: Any) -> Any:
    inputs, attributes = _node(*arguments)
    kinds = {list: OpSchema.AttrType.INTS, int: OpSchema.AttrType.INT}
    schema = OpSchema(
        "DeformConv",
        DOMAIN,
        VERSION,
        inputs=[OpSchema.FormalParameter(f"input{index}", "T") for index in range(len(inputs))],
        outputs=[OpSchema.FormalParameter("Y", "T")],
        type_constraints=[("T", ["tensor(float16)", "tensor(float)", "tensor(double)"], "")],
        attributes=[OpSchema.Attribute(name, kinds[type(value)]) for name, value in attributes.items()],
    )
    return values.Op(values.Opset(DOMAIN, VERSION), "DeformConv", schema)(*inputs, **attributes)


def _symbolic(graph: Any, *arguments: Any) -> Any:
    options = [int(value.node().t("value")) for value in arguments[5:]]  # Each comes as a Constant node.
    inputs, attributes = _node(*arguments[:5], *options)
    y = graph.op(
        f"{DOMAIN}::DeformConv", *inputs, **{f"{name}_i": value for name, value in attributes.items()}
    )
    # Later layers need the shape: the exporter cannot infer through a custom op.
    x, weight, offset = (value.type() for value in inputs[:3])
    batch, _, *sizes = offset.varyingSizes() or [None] * 4
    return y.setType(x.with_sizes([batch, (weight.varyingSizes() or [None])[0], *sizes]))
