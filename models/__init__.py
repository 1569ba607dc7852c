"""The whole networks that tests and benchmarks run, with random weights. This folder is not installed.

Those that users can build are in `onnxshift.models`. Each model here has one input, named `input`.
`python -m models` writes the files of `HEADLINE`.
"""

import importlib
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from models import recurrent
from onnxshift import models as shipped

Builder = Callable[[], onnx.ModelProto]
FOLDER = Path(__file__).parents[1] / "build" / "models"


@dataclass(frozen=True)
class Entry:
    """`source` is the package that defines it."""

    build: Builder
    source: str = "ours"


def _exported(source: str, function: str, *arguments: object) -> Entry:
    """Imports PyTorch only when the model is built."""
    return Entry(lambda: getattr(importlib.import_module("models.exported"), function)(*arguments), source)


# The networks of the tests, and of the benchmarks of int8, saved files and loading.
NETWORKS = {
    "resnetblur18": Entry(lambda: shipped.resnet(depth=18)),
    "resnetblur50": Entry(lambda: shipped.resnet(depth=50)),
    "MobileNetV2 with blurs": Entry(shipped.mobilenet_v2),
    "mobilenetv4_conv_blur_medium": _exported("timm", "from_timm", "mobilenetv4_conv_blur_medium"),
    "ResNet-50, deformable c3 to c5": Entry(lambda: shipped.resnet(depth=50, blur=0, deformable=True)),
    "CenterNet-style neck": Entry(shipped.centernet_neck),
    "BiRefNet-style pyramid": Entry(shipped.birefnet_pyramid),
    "The pyramid in the Gather form": Entry(lambda: shipped.gather_form(shipped.birefnet_pyramid())),
}

# These are hard to load: they have thousands of nodes, shared or large weights, or nothing of ours.
HEAVY = {
    "Swin-T with four Gather-form pyramids": _exported("ours", "swin_with_pyramids"),
    "Recurrent video model, 20 frames": Entry(recurrent.video_model),
    "resnetblur101": Entry(lambda: shipped.resnet(depth=101)),
    "Plain ResNet-50": Entry(lambda: shipped.resnet(depth=50, blur=0)),
}

_BLURRED = ("resnetblur18", "resnetblur50", "efficientnet_blur_b0", "mobilenetv4_conv_blur_medium")
_OURS = ("CenterNet-style neck", "BiRefNet-style pyramid", "The pyramid in the Gather form")
HEADLINE = {
    "BigVGAN, 100 frames": _exported("transformers", "bigvgan"),
    "Deformable DETR, 512 px": _exported("transformers", "detector", "deformable_detr", 512, True),
    "Mask2Former, 384 px": _exported("transformers", "mask2former"),
    "RT-DETR R18, 640 px": _exported("transformers", "rt_detr_r18"),
    "D-FINE, 640 px": _exported("transformers", "detector", "d_fine", 640),
    "RF-DETR, 560 px": _exported("transformers", "detector", "rf_detr", 560, True),
    "Deformable ResNet-50": _exported("torchvision", "deformable_resnet50"),
    **{name: _exported("timm", "from_timm", name) for name in _BLURRED},
    **{name: NETWORKS[name] for name in _OURS},
    "Recurrent video model, 20 frames": HEAVY["Recurrent video model, 20 frames"],
    "StyleGAN2 generator, 256 px": _exported("ours", "stylegan2"),
}


def headline_file(name: str, folder: Path = FOLDER) -> Path:
    """Builds the model, unless the folder holds it already."""
    path = folder / (re.sub(r"\W+", "_", name).lower() + ".onnx")
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        onnx.save(HEADLINE[name].build(), unfinished := path.with_suffix(".part"), "protobuf")
        unfinished.rename(path)
    return path


def random_feeds(model: onnx.ModelProto) -> dict[str, np.ndarray]:
    shape = [dim.dim_value for dim in model.graph.input[0].type.tensor_type.shape.dim]
    return {"input": np.random.default_rng(0).standard_normal(shape, np.float32)}
