"""Reads a custom node by its row of the table, and checks that its tensors fit what it says."""

from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from onnxshift.errors import Declined
from onnxshift.graph.constants import require_constant
from onnxshift.graph.read import attribute, dtype_of, input_at, static_dim, static_shape
from onnxshift.graph.window import Window
from onnxshift.opset import present
from onnxshift.rewrite.dialects.settings import Settings
from onnxshift.rewrite.limits import declining, require_supported
from onnxshift.spec import DeformConv
from onnxshift.spec.dialects import TENSORS, Dialect
from onnxshift.spec.op import Shape, product

_FIELD_DEPTHS = {"offset": 2, "mask": 1, "offset_logits": 3}  # Channels for each sample.


@dataclass(frozen=True)
class Layer:
    """`tensors` has those that the node uses. `samples` counts the taps of all offset groups."""

    tensors: dict[str, ir.Value]
    attributes: dict[str, Any]
    window: Window | None  # None where only a run will tell the kernel's size.
    samples: int | None
    output: Shape


def read_layer(node: ir.Node, dialect: Dialect) -> Layer:
    if dialect.refusal:
        raise Declined(dialect.refusal)
    if dialect.plugin and (name := attribute(node, "name")) != dialect.plugin:
        raise Declined(f"it is the plugin {name!r}, and only {dialect.plugin!r} is known")
    inputs = _named_inputs(node, dialect)
    tensors = {role: inputs.pop(role) for role in TENSORS if role in inputs}
    settings = Settings(node, dialect, [(n, require_constant(v, f"its {n}")) for n, v in inputs.items()])
    if settings.number("bias", 0) and "bias" not in tensors:
        raise Declined("it claims a bias, and has no input for one")
    if not settings.number("use_mask", 1):
        if "offset_logits" in tensors:
            raise Declined("it has a mask, and says that it uses none")
        tensors.pop("mask", None)
    strides, dilations, pads = (
        settings.pair("stride"),
        settings.pair("dilation"),
        settings.pair("padding") * 2,
    )
    attributes: dict[str, Any] = {"strides": strides, "dilations": dilations, "pads": pads}
    attributes |= {"group": settings.number("groups", 1), "offset_group": settings.number("deform_groups")}
    with declining():
        spec = DeformConv.create(attributes, 2)
        x, weight, bias = (static_shape(tensors.get(role)) for role in ("x", "weight", "bias"))
        require_supported(next((v.dtype for v in tensors.values() if v.dtype), None) or dtype_of(node))
        output = spec.output_shape(x or (None,) * 4, weight, None, bias, None)
    if len({value.dtype for value in tensors.values()} - {None}) > 1:
        raise Declined("its tensors differ in their element types")
    kernel: Any = [static_dim(tensors["weight"], axis) for axis in (2, 3)]
    if any(a and b and a != b for a, b in zip(kernel, settings.pair("kernel_size", 0), strict=True)):
        raise Declined("its kernel size disagrees with the weights")
    samples = product(attributes["offset_group"], *kernel)
    if samples is None and "offset_logits" in tensors:
        raise Declined("its kernel size is not known")
    for role, depth in _FIELD_DEPTHS.items():
        shape = static_shape(tensors.get(role))
        sizes = shape[2:] if shape and dialect.reads_flat and _covers(shape[2:], output[2:]) else output[2:]
        with declining():
            spec.check_shape(role, shape, (output[0], product(samples, depth), *sizes))
    window = None if samples is None else Window(kernel, strides, dilations, pads)
    return Layer(tensors, attributes, window, samples, output)


def _named_inputs(node: ir.Node, dialect: Dialect) -> dict[str, ir.Value]:
    roles = dialect.inputs.split()
    given = {role: input_at(node, index) for index, role in enumerate(roles)}
    given["bias"] = present(given.get("bias"))  # mmcv passes an empty tensor for none.
    inputs = {role: value for role, value in given.items() if value is not None}
    if {*roles} - {*inputs, "bias"} or any(node.inputs[len(roles) :]) or len(node.outputs) != 1:
        raise Declined(f"it does not have one output and the inputs {', '.join(roles)}")
    return inputs


def _covers(sizes: Shape, needed: Shape) -> bool:
    """Tells whether a map may hold as many pixels as are needed."""
    has, needs = product(*sizes), product(*needed)
    return len(sizes) == len(needed) and (has is None or needs is None or has >= needs)
