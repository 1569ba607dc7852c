"""DeformConv as the standard op, or as GridSample and a matrix product."""

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxshift.graph.read import static_shape
from onnxshift.graph.window import ENDLESS
from onnxshift.rewrite.lowering.emitter import Emitter

# In GridSample's coordinates, this is outside an image of any size.
_OUTSIDE = 3.0


def deform_conv(out: Emitter, standard: bool) -> ir.Value | None:
    """In 3-D no runtime has the standard op, and few have GridSample, so that keeps its body."""
    spec, dtype = out.spec, out.dtype
    w_shape: Any = static_shape(out.inputs[1])
    if spec.rank == 3 or w_shape is None or None in w_shape or dtype is None:
        return None
    if dtype == ir.DataType.DOUBLE and not standard:  # OpenVINO hangs on the GridSample form in float64.
        return None
    inputs = out.inputs
    if dtype == ir.DataType.FLOAT16 and not (standard and spec.offset_scale == 1):  # Positions need float32.
        out.dtype = ir.DataType.FLOAT
        inputs = [value and out.op("Cast", value, to=out.dtype) for value in inputs]
    x, w, offset, bias, mask = inputs
    if out.dtype == dtype:
        bias = out.optional_input(3, np.zeros(w_shape[0]))
    x, offset, mask = (value and out.to_channels_first(value) for value in (x, offset, mask))
    if spec.mask_in_offset:
        offset, mask = part_field(out, offset, out.inputs[1])
    offset, mask = _standard_order(out, offset, mask, w_shape[2:])
    y = (_standard if standard else _grid_sample)(out, x, w, offset, bias, mask, w_shape)
    y = out.to_layout(out.activate(y))
    return y if out.dtype == dtype else out.op("Cast", y, to=dtype)


def without_wild_points(out: Emitter, grid: ir.Value) -> ir.Value:
    """Runtimes differ on a NaN or huge coordinate in GridSample, so it becomes one that samples zero."""
    is_near = out.op("Less", out.op("Abs", grid), np.array(_OUTSIDE))  # False for NaN.
    return out.op("Where", is_near, grid, np.array(_OUTSIDE))


def part_field(out: Emitter, field: ir.Value, w: ir.Value) -> tuple[ir.Value, ir.Value]:
    """The offsets and the mask of a channels-first tensor that holds both."""
    kernel: Any = (static_shape(w) or (None,) * 3)[2:]
    if None in kernel:
        channels = out.op("Slice", out.op("Shape", field), [1], [2])
        first_logit: Any = out.op("Sub", channels, out.op("Div", channels, [out.spec.rank + 1]))
    else:
        first_logit = [out.spec.offset_group * math.prod(kernel) * out.spec.rank]
    logits = out.op("Slice", field, first_logit, [ENDLESS], [1])
    return out.op("Slice", field, [0], first_logit, [1]), out.op("Sigmoid", logits)


def _standard_order(
    out: Emitter, offset: ir.Value, mask: ir.Value | None, kernel: Any
) -> tuple[ir.Value, ir.Value | None]:
    """Takes `offset_order` and `offset_scale` into the tensors."""
    spec = out.spec
    order = np.argsort(np.ravel_multi_index(tuple(spec.kernel_taps(kernel).T), kernel))
    if spec.offset_order == "xy":
        taps = (np.arange(spec.offset_group)[:, None] * len(order) + order).ravel()
        offset = out.op(
            "Gather", offset, (taps[:, None] * spec.rank + np.arange(spec.rank)[::-1]).ravel(), axis=1
        )
        mask = mask and out.op("Gather", mask, taps, axis=1)
    if spec.offset_scale != 1:
        extra = np.tile(
            (spec.tap_shifts(kernel)[order] - _plain_shifts(out, kernel)).ravel(), spec.offset_group
        )
        offset = out.op(
            "Add", out.op("Mul", offset, np.array(spec.offset_scale)), extra.reshape(-1, *[1] * spec.rank)
        )
    return offset, mask


def _plain_shifts(out: Emitter, kernel: Any) -> np.ndarray:
    """`[K, rank]`: where the taps of the first output of a plain convolution read."""
    spec = out.spec
    return np.indices(kernel, float).reshape(spec.rank, -1).T * spec.dilations - spec.pads[: spec.rank]


def _standard(out: Emitter, x: Any, w: Any, offset: Any, bias: Any, mask: Any, w_shape: Any) -> ir.Value:
    spec = out.spec
    out.opset = 19
    kernel, strides, dilations, pads = w_shape[2:], spec.strides, spec.dilations, spec.pads
    if spec.rank == 1:  # An image of one row, whose vertical offsets are zero.
        x, w, offset, mask = (
            v and out.op("Transpose", out.op("Reshape", v, [0, 0, 0, 1]), perm=[0, 1, 3, 2])
            for v in (x, w, offset, mask)
        )
        pairs = out.op("Pad", offset, [0, 0, 1, 0, 0, 0, 0, 0])
        offset = out.op("Reshape", pairs, [0, 2 * spec.offset_group * kernel[0], 1, 0])
        kernel, strides, dilations, pads = (
            (1, *kernel),
            (1, *strides),
            (1, *dilations),
            (0, pads[0], 0, pads[1]),
        )
    geometry = {"kernel_shape": kernel, "strides": strides, "dilations": dilations, "pads": pads}
    if bias is None and mask is not None:  # Some importers take no empty input in the middle.
        bias = np.zeros(w_shape[0])
    y = out.op(
        "DeformConv", x, w, offset, bias, mask, group=spec.group, offset_group=spec.offset_group, **geometry
    )
    return y if spec.rank == 2 else out.op("Reshape", out.op("Transpose", y, perm=[0, 1, 3, 2]), [0, 0, 0])


def _grid_sample(out: Emitter, x: Any, w: Any, offset: Any, bias: Any, mask: Any, w_shape: Any) -> ir.Value:
    """Each offset group is an image. One GridSample fills the columns, and one MatMul sums them."""
    spec, rank = out.spec, out.spec.rank
    out.opset = 16
    filters, depth, *kernel = w_shape
    taps = math.prod(kernel)
    sizes = out.dims(x, out.shape(0, rank + 2)[2:], 2)
    counts = out.dims(offset, out.shape(2, rank + 2)[2:], 2)
    pixels = out.op("Shape", out.op("Flatten", offset, axis=2))
    pixels = out.op("Slice", pixels, [1], [2])

    # The grid is [images, K, output..., rank], with x first, from -1 to 1 across the image.
    grid = out.op("Reshape", offset, out.op("Concat", [-1, taps, rank], counts, axis=0))
    grid = out.op(
        "Transpose", out.op("Gather", grid, range(rank)[::-1], axis=2), perm=[0, 1, *range(3, rank + 3), 2]
    )
    base: Any = (_plain_shifts(out, kernel)[:, ::-1] + 0.5).reshape(taps, *[1] * rank, rank)
    for axis, stride in enumerate(spec.strides):
        count = out.op("Cast", out.op("Gather", counts, np.array(axis)), to=out.dtype)
        index = out.op(
            "Reshape", out.op("Range", np.array(0.0), count, np.array(1.0)), [-1] + [1] * (rank - axis)
        )
        base = out.op("Add", base, out.op("Mul", index, np.eye(rank)[rank - 1 - axis] * stride))
    half = out.op(
        "Mul", out.op("Cast", out.op("Gather", sizes, range(rank)[::-1]), to=out.dtype), np.array(0.5)
    )
    grid = out.op("Div", out.op("Sub", out.op("Add", grid, base), half), half)
    grid = without_wild_points(out, grid)
    grid = out.op("Reshape", grid, out.op("Concat", [-1, taps], pixels, [rank], axis=0))

    image_shape = [-1, depth * spec.group // spec.offset_group]
    if rank == 1:  # An image of one row, sampled along its middle.
        image_shape.append(1)
        grid = out.op("Pad", grid, [0, 0, 0, 0, 0, 0, 0, 1])
    columns = out.op("GridSample", out.op("Reshape", x, out.op("Concat", image_shape, sizes, axis=0)), grid)
    if mask is not None:
        mask_shape = out.op("Concat", [-1, 1, taps], pixels, axis=0)
        columns = out.op("Mul", columns, out.op("Reshape", mask, mask_shape))
    columns = out.op("Reshape", columns, out.op("Concat", [-1, spec.group, depth * taps], pixels, axis=0))
    w = out.op("Reshape", w, [spec.group, -1, depth * taps])
    if not out.shape(0, rank + 2)[0]:  # ONNX Runtime 1.20 cannot broadcast against an empty batch.
        w = out.op("Expand", w, out.op("Concat", out.dims(x, [None], 0), [1, 1, 1], axis=0))
    y = out.op("MatMul", w, columns)
    y = out.op("Reshape", y, out.op("Concat", [-1, filters], counts, axis=0))
    return y if bias is None else out.op("Add", y, out.per_channel(bias))
