"""ConvBlurPool."""

from typing import Any

import numpy as np

from onnxshift.reference._blur_pool import blur
from onnxshift.reference._common import activate, blocks, evaluate
from onnxshift.reference._conv3x3 import channels_first, convolve
from onnxshift.spec import ConvBlurPool


def conv_blur_pool(
    x: np.ndarray, w: np.ndarray, b: np.ndarray | None = None, **attributes: Any
) -> np.ndarray:
    """A 3x3 convolution at stride 1, an activation, then a blur."""
    return evaluate(ConvBlurPool, compute, (x, w, b), attributes)


def compute(op: ConvBlurPool, y: np.ndarray, *inputs: Any) -> None:
    x, w, bias = inputs
    convolved = convolve(channels_first(x, op.channels_last), w, bias, op.conv_pads)
    for sums, out in zip(convolved, channels_first(y, op.output_channels_last), strict=True):
        for channels in blocks(len(w), sums[0].size):
            out[channels] = blur(op, activate(op, sums[channels]))
