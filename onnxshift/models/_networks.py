"""Whole networks, laid out as their originals export, with random weights."""

import functools
from collections.abc import Sequence

import onnx
from typing_extensions import Unpack

from onnxshift import opset
from onnxshift.errors import OnnxShiftError
from onnxshift.models._net import Feature, Net, Options

_RESNET_BLOCKS = {10: (1, 1, 1, 1), 18: (2, 2, 2, 2), 34: (3, 4, 6, 3), 50: (3, 4, 6, 3), 101: (3, 4, 23, 3)}
# Expansion, filters, blocks and stride of each stage.
_MOBILENET_STAGES = (
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
)
# A weak residual branch keeps the sum from growing with depth.
_BRANCH_GAIN = 0.25


def resnet(
    shape: Sequence[int] = (1, 3, 224, 224),
    depth: int = 18,
    *,
    blur: int = 3,
    deformable: bool = False,
    width: int = 64,
    classes: int = 1000,
    **options: Unpack[Options],
) -> onnx.ModelProto:
    """timm's resnetblur, with `blur` taps; `blur=0` is its plain ResNet, with the same weights.

    `deformable` makes the 3x3 convolutions of c3 to c5 modulated deformable ones.
    """
    if depth not in _RESNET_BLOCKS:
        raise OnnxShiftError(f"expected a depth among {list(_RESNET_BLOCKS)}, got {depth}")
    net = Net(f"resnet{depth}", **options)
    x = net.conv(net.input("input", shape), width, 7, 2, "relu", gain=0.6)
    x = net.blur(x, **opset.blur_attributes("timm", blur, with_max=True)) if blur else net.max_pool(x, 3, 2)
    for stage, blocks in enumerate(_RESNET_BLOCKS[depth]):
        for block in range(blocks):
            stride = 2 if stage and not block else 1
            x = _residual(net, x, width << stage, stride, blur, depth >= 50, deformable and stage > 0)
    return net.finish(net.classify(x, classes))


def _residual(
    net: Net, x: Feature, width: int, stride: int, blur: int, bottleneck: bool, deformable: bool
) -> Feature:
    filters = 4 * width if bottleneck else width
    y = net.conv(x, width, activation="relu") if bottleneck else x
    step = 1 if blur else stride
    y = net.deform_block(y, width, 3, step) if deformable else net.conv(y, width, 3, step, "relu")
    if step != stride:
        y = net.blur(y, **opset.blur_attributes("timm", blur))
    y = net.conv(y, filters, 1 if bottleneck else 3, gain=_BRANCH_GAIN)
    shortcut = x if x.shape == y.shape else net.conv(x, filters, 1, stride, gain=1.3)
    return net.node("Relu", net.node("Add", y, shortcut))


def mobilenet_v2(
    shape: Sequence[int] = (1, 3, 224, 224), *, blur: int = 4, classes: int = 1000, **options: Unpack[Options]
) -> onnx.ModelProto:
    """MobileNetV2. With `blur` taps, a reflected blur takes over each depthwise Conv's stride."""
    net = Net("mobilenet_v2", **options)
    x = net.conv(net.input("input", shape), 32, 3, 2, "relu6")
    for expansion, filters, blocks, first_stride in _MOBILENET_STAGES:
        for stride in [first_stride] + [1] * (blocks - 1):
            y = x if expansion == 1 else net.conv(x, expansion * x.channels, activation="relu6")
            y = net.conv(y, y.channels, 3, 1 if blur else stride, "relu6", group=y.channels)
            if blur and stride > 1:
                y = net.blur(y, **opset.blur_attributes("antialiased-cnns", blur))
            if stride == 1 and x.channels == filters:
                x = net.node("Add", net.conv(y, filters, gain=_BRANCH_GAIN), x)
            else:
                x = net.conv(y, filters)
    return net.finish(net.classify(net.conv(x, 1280, activation="relu6"), classes))


def centernet_neck(
    shape: Sequence[int] = (1, 128, 96, 96), filters: Sequence[int] = (64, 64, 64), **options: Unpack[Options]
) -> onnx.ModelProto:
    """A chain of modulated deformable blocks, as in CenterNet."""
    net = Net("centernet_neck", **options)
    return net.finish(functools.reduce(net.deform_block, filters, net.input("input", shape)))


def birefnet_pyramid(
    shape: Sequence[int] = (1, 64, 96, 96),
    filters: int = 256,
    sizes: Sequence[int] = (1, 1, 3, 7),
    **options: Unpack[Options],
) -> onnx.ModelProto:
    """Modulated deformable blocks side by side, concatenated, then a 1x1 Conv to the input's channels."""
    net = Net("birefnet_pyramid", **options)
    x = net.input("input", shape)
    branches = [net.deform_block(x, filters, size) for size in sizes]
    joined = net.node("Concat", *branches, shape=(shape[0], filters * len(sizes), *shape[2:]), axis=1)
    return net.finish(net.conv(joined, x.channels, activation="relu"))
