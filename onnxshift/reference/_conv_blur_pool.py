"""ConvBlurPool."""

import itertools
from typing import Any

import numpy as np

from onnxshift.reference._blur_pool import blur
from onnxshift.reference._common import activate, blocks, evaluate
from onnxshift.spec import ConvBlurPool


def conv_blur_pool(
    x: np.ndarray, w: np.ndarray, b: np.ndarray | None = None, **attributes: Any
) -> np.ndarray:
    """A 3x3 convolution at stride 1, an activation, then a blur."""
    return evaluate(ConvBlurPool, compute, (x, w, b), attributes)


def compute(op: ConvBlurPool, y: np.ndarray, *inputs: Any) -> None:
    x, w, bias = inputs
    top, left, bottom, right = op.conv_pads
    matrices = np.ascontiguousarray(w.transpose(2, 3, 0, 1), np.float64)
    for image, out in zip(x, y, strict=True):
        padded = np.pad(image.astype(np.float64), [(0, 0), (top, bottom), (left, right)])
        height, width = padded.shape[1] - 2, padded.shape[2] - 2
        sums = np.zeros((len(w), height, width))
        for i, j in itertools.product(range(3), repeat=2):
            sums += np.tensordot(matrices[i, j], padded[:, i : i + height, j : j + width], 1)
        if bias is not None:
            sums += bias[:, None, None]
        for channels in blocks(len(w), height * width):
            out[channels] = blur(op, activate(op, sums[channels]))
