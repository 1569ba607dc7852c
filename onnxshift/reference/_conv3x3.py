"""Conv3x3."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from onnxshift.reference._common import activate, evaluate
from onnxshift.spec import Conv3x3
from onnxshift.spec.op import Ints


def conv3x3(
    x: np.ndarray,
    w: np.ndarray,
    b: np.ndarray | None = None,
    addend: np.ndarray | None = None,
    **attributes: Any,
) -> np.ndarray:
    """A 3x3 convolution at stride 1, plus `addend`, then an activation."""
    return evaluate(Conv3x3, compute, (x, w, b, addend), attributes)


def compute(op: Conv3x3, y: np.ndarray, *inputs: Any) -> None:
    x, w, bias, addend = inputs
    for n, sums in enumerate(convolve(channels_first(x, op.channels_last), w, bias, op.pads)):
        laid_out = np.moveaxis(sums, 0, -1) if op.output_channels_last else sums
        y[n] = activate(op, laid_out if addend is None else laid_out + addend[n])


def channels_first(images: np.ndarray, channels_last: int) -> np.ndarray:
    return np.moveaxis(images, -1, 1) if channels_last else images


def convolve(x: np.ndarray, w: np.ndarray, bias: np.ndarray | None, pads: Ints) -> Iterator[np.ndarray]:
    """Yields each channels-first image's result, in float64."""
    matrices = np.ascontiguousarray(w.transpose(2, 3, 0, 1), np.float64)
    for image in x:
        padded = np.pad(image.astype(np.float64), [(0, 0), pads[::2], pads[1::2]])
        height, width = padded.shape[1] - 2, padded.shape[2] - 2
        sums = np.zeros((len(w), height, width))
        for i, j in itertools.product(range(3), repeat=2):
            sums += np.tensordot(matrices[i, j], padded[:, i : i + height, j : j + width], 1)
        yield sums if bias is None else sums + bias[:, None, None]
