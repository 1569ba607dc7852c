"""Architectures from transformers, as modules that take one tensor and give a tuple of tensors."""

import os
from typing import Any

import transformers
from torch import Tensor, nn
from transformers.models.qwen2_5_omni import configuration_qwen2_5_omni, modeling_qwen2_5_omni

# The newer exporter cannot write the assertions that transformers makes on tensors.
os.environ["TRANSFORMERS_DISABLE_TORCH_CHECK"] = "1"


class Outputs(nn.Module):
    """Picks the named tensors from what a transformers model returns."""

    def __init__(self, network: nn.Module, *names: str) -> None:
        super().__init__()
        self.network, self.names = network, names

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        found = self.network(image)
        return tuple(found[name] for name in self.names)


def detector(kind: str, **settings: Any) -> nn.Module:
    """`kind` is a model type of transformers, such as `deformable_detr` or `rt_detr`."""
    config = transformers.AutoConfig.for_model(kind, **settings)
    return Outputs(transformers.AutoModelForObjectDetection.from_config(config), "logits", "pred_boxes")


def rt_detr_r18() -> nn.Module:
    backbone = transformers.RTDetrResNetConfig(
        depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], layer_type="basic", out_indices=[2, 3, 4]
    )
    sizes = {"encoder_in_channels": [128, 256, 512], "hidden_expansion": 0.5, "decoder_layers": 3}
    return detector("rt_detr", backbone_config=backbone, num_labels=80, **sizes)


def mask2former(**settings: Any) -> nn.Module:
    network = transformers.Mask2FormerForUniversalSegmentation(transformers.Mask2FormerConfig(**settings))
    return Outputs(network, "masks_queries_logits", "class_queries_logits")


def bigvgan(channels: int = 512) -> nn.Module:
    """The vocoder of Qwen2.5-Omni."""
    config = configuration_qwen2_5_omni.Qwen2_5OmniBigVGANConfig(upsample_initial_channel=channels)
    return modeling_qwen2_5_omni.Qwen2_5OmniToken2WavBigVGANModel(config)
