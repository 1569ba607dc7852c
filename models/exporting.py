"""Gives a PyTorch module random weights that behave like trained ones, and exports it."""

import io
import warnings

import deform_conv2d_onnx_exporter
import onnx
import torch
from torch import Tensor, nn
from torch.onnx._internal.torchscript_exporter._type_utils import JitScalarType

_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.ConvTranspose1d, nn.ConvTranspose2d)


def randomize(network: nn.Module, *inputs: Tensor) -> nn.Module:
    """Draws each layer's weights, scaled so that its output has unit spread on these inputs.

    The packages' own defaults set offsets and residual branches to zero, which hides errors. They also let
    activations fade into denormal numbers, which are slow.
    """

    def rescale(layer: nn.Module, _: object, output: Tensor) -> Tensor:
        spread = output.std().nan_to_num(1).clamp(min=1e-6)
        for parameter in layer.parameters(recurse=False):
            parameter /= spread
        hooks.pop(layer).remove()
        return output / spread

    hooks = {}
    with torch.no_grad():
        for layer in network.modules():
            if isinstance(layer, _LAYERS):
                layer.weight.normal_(std=layer.weight[0].numel() ** -0.5)
                hooks[layer] = layer.register_forward_hook(rescale)
            elif isinstance(layer, nn.BatchNorm2d):
                layer.weight.uniform_(0.5, 1)
                layer.bias.normal_(std=0.1)
        network.eval()(*inputs)
    for hook in hooks.values():
        hook.remove()
    return network


def export(
    module: nn.Module, *inputs: Tensor, dynamo: bool = False, dynamic: dict[int, str] | None = None
) -> onnx.ModelProto:
    """`dynamic` names the axes, of every input, whose sizes are left open."""
    names = ["input", "offset", "mask"][: len(inputs)]
    with warnings.catch_warnings(action="ignore"):
        if dynamo:
            shapes = dynamic and tuple(dict.fromkeys(dynamic, torch.export.Dim.AUTO) for _ in inputs)
            settings = {"input_names": names, "dynamic_shapes": shapes, "verbose": False}
            return torch.onnx.export(module.eval(), inputs, **settings).model_proto
        file, axes = io.BytesIO(), dynamic and dict.fromkeys(names, dynamic)
        torch.onnx.export(
            module.eval(), inputs, file, input_names=names, dynamic_axes=axes, dynamo=False, opset_version=17
        )
        return onnx.load_from_string(file.getvalue())


def register_gather_form(gather_nd: bool = True) -> None:
    """Has torch's legacy exporter write deformable layers through deform-conv2d-onnx-exporter."""
    deform_conv2d_onnx_exporter.JitScalarType = JitScalarType  # It looks where torch no longer keeps this.
    deform_conv2d_onnx_exporter.register_deform_conv2d_onnx_op(gather_nd)
