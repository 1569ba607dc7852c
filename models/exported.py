"""Networks that PyTorch exports, most of them from their own package's code. They need the `peers` extra."""

from collections.abc import Callable

import onnx
import timm
import torch
import torchvision
from torch import nn
from torchvision.ops import DeformConv2d

from models import from_transformers
from models.exporting import export, randomize, register_gather_form
from models.stylegan2 import Generator


def from_timm(name: str) -> onnx.ModelProto:
    return _exported(lambda: timm.create_model(name), 3, 224, 224)


def detector(kind: str, size: int, dynamo: bool = False) -> onnx.ModelProto:
    return _exported(lambda: from_transformers.detector(kind), 3, size, size, dynamo=dynamo)


def rt_detr_r18() -> onnx.ModelProto:
    return _exported(from_transformers.rt_detr_r18, 3, 640, 640)


def mask2former() -> onnx.ModelProto:
    """Only the older exporter can write it. The float64 that it makes up would stop the peers."""
    model = _exported(from_transformers.mask2former, 3, 384, 384)
    attributes = [attribute for node in model.graph.node for attribute in node.attribute]
    for attribute in attributes:
        if attribute.name == "to" and attribute.i == onnx.TensorProto.DOUBLE:
            attribute.i = onnx.TensorProto.FLOAT
    for tensor in (*model.graph.initializer, *(attribute.t for attribute in attributes)):
        if tensor.data_type == onnx.TensorProto.DOUBLE:
            narrow = onnx.numpy_helper.to_array(tensor).astype("float32")
            tensor.CopyFrom(onnx.numpy_helper.from_array(narrow, tensor.name))
    return model


def bigvgan() -> onnx.ModelProto:
    return _exported(from_transformers.bigvgan, 80, 100, dynamo=True)


def stylegan2() -> onnx.ModelProto:
    return _exported(Generator, 512, dynamo=True)


def deformable_resnet50() -> onnx.ModelProto:
    """torchvision's ResNet-50, with its DeformConv2d for each 3x3 convolution of c3 to c5, as in DCNv2."""

    def build() -> nn.Module:
        network = torchvision.models.resnet50()
        for block in (*network.layer2, *network.layer3, *network.layer4):
            block.conv2 = _Modulated(block.conv2.in_channels, block.conv2.out_channels, 3, block.stride)
        return network

    return _exported(build, 3, 224, 224, dynamo=True)


def _exported(build: Callable[[], nn.Module], *shape: int, dynamo: bool = False) -> onnx.ModelProto:
    """The older exporter is several times faster, but stock ONNX Runtime refuses some of its files."""
    torch.manual_seed(0)
    example = torch.randn(1, *shape)
    return export(randomize(build(), example), example, dynamo=dynamo)


class _Modulated(nn.Module):
    """A deformable layer with the convolutions that predict its offsets and mask."""

    def __init__(self, channels: int, filters: int, kernel: int, stride: int = 1) -> None:
        super().__init__()
        window = kernel, stride, kernel // 2
        self.offset, self.mask = (nn.Conv2d(channels, n * kernel**2, *window) for n in (2, 1))
        self.deform = DeformConv2d(channels, filters, *window, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.deform(x, self.offset(x), 2 * self.mask(x).sigmoid())


def swin_with_pyramids(size: int = 320) -> onnx.ModelProto:
    """timm's Swin-T under a decoder of ours in BiRefNet's style, exported like it in the Gather form."""

    def branch(kernel: int) -> nn.Module:
        return nn.Sequential(_Modulated(64, 256, kernel), nn.BatchNorm2d(256), nn.ReLU())

    class Network(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.swin = timm.create_model("swin_tiny_patch4_window7_224", features_only=True, img_size=size)
            self.entries = nn.ModuleList(nn.Conv2d(96 << level, 64, 3, padding=1) for level in range(4))
            self.pyramids = nn.ModuleList(nn.ModuleList(map(branch, (1, 1, 3, 7))) for _ in range(4))
            self.exits = nn.ModuleList(nn.Conv2d(1024, 64, 1) for _ in range(4))

        def forward(self, image: torch.Tensor) -> torch.Tensor:
            y = None
            for level, feature in reversed(list(enumerate(self.swin(image)))):
                side = size >> (level + 2)  # The exporter needs to see sizes, which Swin's graph hides.
                x = self.entries[level](
                    feature.reshape(1, side, side, 96 << level).permute(0, 3, 1, 2)
                ).relu()
                x = self.exits[level](torch.cat([branch(x) for branch in self.pyramids[level]], 1))
                y = x if y is None else x + nn.functional.interpolate(y, scale_factor=2.0)
            return y

    torch.manual_seed(0)
    register_gather_form()
    return export(Network(), torch.randn(1, 3, size, size))
