"""Blurred upsampling and the alias-free activation, as one layer each."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from onnxshift import opset
from onnxshift.models._layers import start


def blur_upsample(shape: Sequence[int] = (1, 128, 32, 32), size: int = 4, **settings: Any) -> onnx.ModelProto:
    """Upsampling with `size` taps on each axis, and an edge border unless set. Any attribute may be set."""
    net, x, attributes = start("blur_upsample", shape, settings)
    attributes = {"kernel_shape": [size] * (len(shape) - 2), "border": "edge", **attributes}
    return net.finish(net.ours("BlurUpsample", x, None, None, **attributes))


def alias_free_activation(
    shape: Sequence[int] = (1, 128, 2000), size: int = 12, ratio: int = 2, **settings: Any
) -> onnx.ModelProto:
    """BigVGAN's layer, with SnakeBeta unless `activation` is set. Any attribute of the op may be set."""
    net, x, attributes = start("alias_free_activation", shape, settings)
    factors = [None] * 2 if "activation" in attributes else np.exp(net.rng.normal(0, 0.5, (2, x.channels)))
    attributes = opset.alias_free_attributes(size, ratio) | attributes
    return net.finish(net.ours("AliasFreeActivation", x, *factors, **attributes))
