"""The whole networks that tests and benchmarks run, with random weights. This folder is not installed.

Those that users can build are in `onnxshift.models`. Each model here has one input, named `input`.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx

from models import published, recurrent
from onnxshift import models as shipped

Builder = Callable[[], onnx.ModelProto]


@dataclass(frozen=True)
class Entry:
    """`twin` builds the same network without anti-aliasing."""

    build: Builder
    twin: Builder | None = None


def _with_twin(build: Callable[..., onnx.ModelProto], **settings: object) -> Entry:
    return Entry(functools.partial(build, **settings), functools.partial(build, blur=0, **settings))


NETWORKS = {
    "resnetblur18": _with_twin(shipped.resnet, depth=18),
    "resnetblur50": _with_twin(shipped.resnet, depth=50),
    "MobileNetV2 with blurs": _with_twin(shipped.mobilenet_v2),
    "mobilenetv4_conv_blur_medium": Entry(lambda: published.from_timm("mobilenetv4_conv_blur_medium")),
    "ResNet-50, deformable c3 to c5": Entry(lambda: shipped.resnet(depth=50, blur=0, deformable=True)),
    "CenterNet-style neck": Entry(shipped.centernet_neck),
    "BiRefNet-style pyramid": Entry(shipped.birefnet_pyramid),
    "The pyramid in the Gather form": Entry(lambda: shipped.gather_form(shipped.birefnet_pyramid())),
}

# These are hard to load: they have thousands of nodes, shared or large weights, or nothing of ours.
HEAVY = {
    "Swin-T with four Gather-form pyramids": Entry(published.swin_with_pyramids),
    "Recurrent video model, 20 frames": Entry(recurrent.video_model),
    "resnetblur101": Entry(lambda: shipped.resnet(depth=101)),
    "Plain ResNet-50": Entry(lambda: shipped.resnet(depth=50, blur=0)),
}


def random_feeds(model: onnx.ModelProto) -> dict[str, np.ndarray]:
    shape = [dim.dim_value for dim in model.graph.input[0].type.tensor_type.shape.dim]
    return {"input": np.random.default_rng(0).standard_normal(shape, np.float32)}
