"""Deformable RoI pooling, as one layer."""

from collections.abc import Sequence
from typing import Any

import onnx
import onnx_ir as ir

from onnxshift.models._layers import start


def deform_roi_pool(
    shape: Sequence[int] = (1, 256, 100, 168), boxes: int = 1000, size: int = 7, **settings: Any
) -> onnx.ModelProto:
    """DeformRoIPool into `size` bins on each axis, with the inputs `input`, `rois` and `offset`.

    Any attribute of the op may be set.
    """
    return _pool("DeformRoIPool", shape, boxes, 1, {"pooled_shape": [size] * 2, **settings})


def deform_ps_roi_pool(
    shape: Sequence[int] = (1, 21 * 49, 100, 168),
    boxes: int = 1000,
    size: int = 7,
    *,
    classes: int = 1,
    **settings: Any,
) -> onnx.ModelProto:
    """The same with DeformPSRoIPool, and an offset for each of `classes`. It takes 4 samples unless set."""
    settings = {"pooled_shape": [size] * 2, "sampling_ratio": 4, **settings}
    return _pool("DeformPSRoIPool", shape, boxes, classes, settings)


def _pool(
    op_type: str, shape: Sequence[int], boxes: int, classes: int, settings: dict[str, Any]
) -> onnx.ModelProto:
    net, x, attributes = start(op_type, shape, settings)
    dynamic, net.dynamic = net.dynamic, False  # Of the other tensors, only the number of boxes varies.
    rois = net.input("rois", (boxes, 5))
    offset = net.input("offset", (boxes, 2 * classes, *attributes["pooled_shape"]))
    for each in (rois, offset) if dynamic else ():
        each.value.shape = ir.Shape(["boxes", *each.shape[1:]])
    model = net.finish(net.ours(op_type, x, rois, offset, **attributes))
    if dynamic:
        model.graph.output[0].type.tensor_type.shape.dim[0].dim_param = "boxes"
    return model
