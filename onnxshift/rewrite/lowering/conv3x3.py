"""Conv3x3 as Conv, Add and activation. ONNX Runtime has no Conv in float64, so that keeps its body."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxshift.graph.read import static_dim
from onnxshift.rewrite.lowering.emitter import Emitter

CONVOLVED = (ir.DataType.FLOAT, ir.DataType.FLOAT16)


def conv3x3(out: Emitter) -> ir.Value | None:
    if out.dtype not in CONVOLVED:
        return None
    y, addend = convolve(out, out.spec.pads), out.optional_input(3, np.zeros((1, 1, 1, 1)))
    has_addend = out.inputs[3] is not None
    addend = out.transposed(addend, to_last=False, needed=has_addend and out.output_channels_last)
    return out.to_layout(out.activate(out.optional(has_addend, "Add", y, addend)))


def convolve(out: Emitter, pads: Sequence[int]) -> ir.Value:
    """The Conv of a node whose first inputs are X, W and B. Its result is channels first."""
    x, w = out.to_channels_first(out.inputs[0]), out.inputs[1]
    bias = out.optional_input(2, np.zeros(filters)) if (filters := static_dim(w, 0)) else out.inputs[2]
    return out.op("Conv", x, w, bias, kernel_shape=[3, 3], pads=pads)
