"""Architectures from other packages, exported from their own code. They need the `peers` extra."""

import io

import onnx


def from_timm(name: str) -> onnx.ModelProto:
    import timm
    import torch

    torch.manual_seed(0)
    network = timm.create_model(name).eval()
    example = (torch.randn(1, 3, 224, 224),)
    return torch.onnx.export(network, example, input_names=["input"], verbose=False).model_proto


def register_gather_form(gather_nd: bool = True) -> None:
    """Has torch's legacy exporter write deformable layers through deform-conv2d-onnx-exporter."""
    import deform_conv2d_onnx_exporter as exporter
    from torch.onnx._internal.torchscript_exporter._type_utils import JitScalarType

    exporter.JitScalarType = JitScalarType  # It looks for this where torch no longer keeps it.
    exporter.register_deform_conv2d_onnx_op(gather_nd)


def swin_with_pyramids(size: int = 320) -> onnx.ModelProto:
    """timm's Swin-T under a decoder of ours in BiRefNet's style, exported like it in the Gather form."""
    import timm
    import torch
    from torch import nn
    from torchvision.ops import DeformConv2d

    class Branch(nn.Module):
        def __init__(self, kernel: int) -> None:
            super().__init__()
            self.offset, self.mask = (
                nn.Conv2d(64, n * kernel**2, kernel, padding=kernel // 2) for n in (2, 1)
            )
            self.deform = DeformConv2d(64, 256, kernel, padding=kernel // 2, bias=False)
            self.norm = nn.BatchNorm2d(256)

        def forward(self, x: torch.Tensor) -> torch.Tensor:
            return self.norm(self.deform(x, self.offset(x), 2 * self.mask(x).sigmoid())).relu()

    class Network(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.swin = timm.create_model("swin_tiny_patch4_window7_224", features_only=True, img_size=size)
            self.entries = nn.ModuleList(nn.Conv2d(96 << level, 64, 3, padding=1) for level in range(4))
            self.pyramids = nn.ModuleList(nn.ModuleList(map(Branch, (1, 1, 3, 7))) for _ in range(4))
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
    file, example = io.BytesIO(), torch.randn(1, 3, size, size)
    torch.onnx.export(Network().eval(), example, file, input_names=["input"], opset_version=17, dynamo=False)
    return onnx.load_from_string(file.getvalue())
