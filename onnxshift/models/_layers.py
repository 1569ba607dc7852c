"""Single layers, and small blocks around one."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from typing_extensions import Unpack

from onnxshift import opset
from onnxshift.models._net import Net, Options
from onnxshift.spec import DeformConv
from onnxshift.spec.op import image_shape


def start(name: str, shape: Sequence[int], settings: dict[str, Any]) -> tuple[Net, Any, dict[str, Any]]:
    """Splits a layer's keywords into the builder's options and the op's attributes."""
    net = Net(name, **{key: value for key, value in settings.items() if key in Options.__annotations__})
    attributes = {key: value for key, value in settings.items() if key not in Options.__annotations__}
    return net, net.input("input", shape, bool(attributes.get("channels_last"))), attributes


def blur_pool(shape: Sequence[int] = (1, 128, 56, 56), size: int = 3, **settings: Any) -> onnx.ModelProto:
    """A blur of `size` taps on each axis. Any attribute of the op may be set."""
    net, x, attributes = start("blur_pool", shape, settings)
    return net.finish(net.blur(x, **{"kernel_shape": [size] * (len(shape) - 2), **attributes}))


def max_blur_pool(
    shape: Sequence[int] = (1, 64, 112, 112), size: int = 3, **settings: Any
) -> onnx.ModelProto:
    """A dense max, 2 wide unless set, then a blur. Any attribute of the op may be set."""
    return blur_pool(shape, size, **{"max_kernel_shape": [2] * (len(shape) - 2), **settings})


def conv_blur_pool(
    shape: Sequence[int] = (1, 128, 56, 56), filters: int = 128, size: int = 3, **settings: Any
) -> onnx.ModelProto:
    """A 3x3 Conv, a ReLU unless set, then a blur. Any attribute of the op may be set."""
    net, x, attributes = start("conv_blur_pool", shape, settings)
    attributes = {"kernel_shape": [size] * 2, "activation": "relu", **attributes}
    w = net.weights(filters, x.channels, 3, 3)
    return net.finish(net.ours("ConvBlurPool", x, w, net.bias(filters), **attributes))


def conv3x3(shape: Sequence[int] = (1, 64, 56, 56), filters: int = 64, **settings: Any) -> onnx.ModelProto:
    """A 3x3 Conv and, unless set, a ReLU. Any attribute of the op may be set."""
    net, x, attributes = start("conv3x3", shape, settings)
    w = net.weights(filters, x.channels, 3, 3)
    return net.finish(
        net.ours("Conv3x3", x, w, net.bias(filters), None, **{"activation": "relu", **attributes})
    )


def deform_conv(
    shape: Sequence[int] = (1, 64, 128, 128),
    filters: int = 64,
    size: int = 3,
    *,
    mask: bool = True,
    bias: bool = True,
    **settings: Any,
) -> onnx.ModelProto:
    """DeformConv with the inputs `input`, `offset` and `mask`. Any attribute of the op may be set.

    It pads by half the dilated kernel unless `pads` is set.
    """
    net, x, attributes = start("deform_conv", shape, settings)
    rank = len(shape) - 2
    spec = DeformConv.create(attributes, rank)
    attributes = {
        "strides": spec.strides,
        "pads": [step * (size // 2) for step in spec.dilations] * 2,
        **attributes,
    }
    spec = DeformConv.create(attributes, rank)
    w = net.weights(filters, x.channels // spec.group, *[size] * rank)
    _, _, counts = spec.split_image(
        spec.output_shape(x.shape, w.shape, None, None, None), rank, spec.output_channels_last
    )

    def field(name: str, per_tap: int) -> Any:
        field_shape: Any = image_shape(
            shape[0], spec.offset_group * size**rank * per_tap, counts, spec.channels_last
        )
        return net.input(name, field_shape, x.channels_last)

    offset, gains = field("offset", rank + spec.mask_in_offset), None
    if mask and not spec.mask_in_offset:
        gains = field("mask", 1)
    return net.finish(net.deform(x, w, offset, net.bias(filters) if bias else None, gains, **attributes))


def tensorflow_block(
    shape: Sequence[int] = (1, 112, 112, 64), size: int = 3, **options: Unpack[Options]
) -> onnx.ModelProto:
    """Channels last: a 2x2 max at stride 1 and a blur at stride 2, both SAME, then batch norm."""
    net = Net("tensorflow_block", **options)
    x = net.input("input", shape, channels_last=True)
    attributes = opset.blur_attributes("tensorflow", size, with_max=True)
    scale, shift = net.batch_norm(x.channels).folded()
    if net.fused:
        return net.finish(net.ours("MaxBlurPool", x, scale, shift, **attributes))
    return net.finish(net.node("Add", net.node("Mul", net.blur(x, **attributes), scale), shift))


def deformable_block(
    shape: Sequence[int] = (1, 64, 64, 64),
    filters: int = 64,
    size: int = 3,
    stride: int = 1,
    *,
    modulated: bool = True,
    offset_group: int = 1,
    **options: Unpack[Options],
) -> onnx.ModelProto:
    """DeformConv with its offset Conv, batch norm and ReLU. Only version 2 is `modulated`."""
    net = Net("deformable_block", **options)
    x = net.input("input", shape)
    return net.finish(
        net.deform_block(x, filters, size, stride, modulated=modulated, offset_group=offset_group)
    )


def per_channel_block(
    shape: Sequence[int] = (1, 32, 64, 64), filters: int = 64, **options: Unpack[Options]
) -> onnx.ModelProto:
    """An offset field twice as deep as the input warps each channel, and a plain 3x3 Conv follows."""
    net = Net("per_channel_block", **options)
    x = net.input("input", shape)
    offset = net.conv(x, 2 * x.channels, 3, gain=2)
    ones = np.ones((x.channels, 1, 1, 1))
    warped = net.deform(
        x, ones, offset, None, None, strides=[1, 1], group=x.channels, offset_group=x.channels
    )
    return net.finish(net.conv(warped, filters, 3, activation="relu"))
