"""The custom nodes of mmcv and mmdeploy, and InternImage's DCNv3. Stock ONNX Runtime loads none of them."""

from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnxshift import opset
from onnxshift._errors import OnnxShiftError
from onnxshift.opset._nodes import dtype_of
from onnxshift.reference import SPECS
from onnxshift.rewrite.constants import is_absent, static_dim, without_zeros
from onnxshift.rewrite.graph import (
    add_constant,
    attribute,
    input_at,
    replace_node,
    require_supported,
    rewrite_each,
)
from onnxshift.rewrite.report import Declined, Report

_DOMAINS = ("mmcv", "mmdeploy")
_INTERPOLATIONS = {0: "linear", 1: "nearest", 2: "cubic"}
_BORDERS = {0: "zeros", 1: "border", 2: "reflection"}
_INTS, _FLOAT = ir.AttributeType.INTS, ir.AttributeType.FLOAT
_FAR_OUTSIDE = -60000.0  # An offset that float16 holds.

# Standard ops with the output shape of each node. They are for shape inference alone, and never run.
_CONV = '{ y = Einsum <equation = "mcij,nkhw->nmhw"> (w, o) }'
_STAND_INS = {
    "MMCVDeformConv2d": f"(x, o, w) => (y) {_CONV}",
    "MMCVModulatedDeformConv2d": f"(x, o, m, w, b) => (y) {_CONV}",
    "TRTDCNv3": '(x, o, m) => (y) { y = Einsum <equation = "bijc,nhwk->nhwc"> (x, o) }',
    "grid_sampler": "(x, grid) => (y) { y = GridSample (x, grid) }",
    "MMCVDeformRoIPool": """<pooled_height, pooled_width> (x, rois, o) => (y) {
        n = ArgMax <axis = 1, keepdims = 0> (rois)
        y = RoiAlign <output_height: int = @pooled_height, output_width: int = @pooled_width> (x, rois, n)
    }""",
}


def apply(model: ir.Model, report: Report) -> None:
    """Rewrites each node, and fills in the types and shapes that follow it."""
    found = {
        (node.domain, node.op_type)
        for node in model.graph.all_nodes()
        if node.domain in _DOMAINS and node.op_type in _STAND_INS
    }
    if not found:
        return
    _infer_shapes_through(model, found)
    rewrites = {
        "TRTDCNv3": _dcnv3,
        "grid_sampler": lambda node, report: _grid_sampler(model, node, report),
        "MMCVDeformRoIPool": _roi_pool,
    }
    for domain, op_type in sorted(found):
        rewrite_each(model, report, rewrites.get(op_type, _deform_conv), op_type, domain=domain)
    for domain in set(_DOMAINS) - {node.domain for node in model.graph.all_nodes()}:
        model.opset_imports.pop(domain, None)


def _infer_shapes_through(model: ir.Model, ops: set[tuple[str, str]]) -> None:
    """Lends each op a body, so that one pass reaches the end of a network with any number of them."""
    for domain, op_type in ops:
        text = f'<domain: "{domain}", opset_import: ["": 20]> {op_type} {_STAND_INS[op_type]}'
        model.functions[domain, op_type, ""] = ir.serde.deserialize_function(onnx.parser.parse_function(text))
        model.opset_imports.setdefault(domain, 1)
    opset.infer_shapes(model)
    for domain, op_type in ops:
        del model.functions[domain, op_type, ""]


def _deform_conv(node: ir.Node, report: Report) -> None:
    if node.op_type == "MMCVDeformConv2d":
        x, offset, weight = _inputs(node, 3)
        mask = bias = None
    else:
        x, offset, mask, weight = _inputs(node, 4, optional=1)
        bias = input_at(node, 4)
    if attribute(node, "bias"):
        raise Declined("it claims a bias, and has no input for one")
    padding = _required(node, "padding", _INTS)
    if np.size(padding) == 4 and padding[::2] == padding[1::2]:  # mmdeploy writes [h, h, w, w].
        padding = padding[::2]
    attributes: dict[str, Any] = {
        "strides": _pair("stride", _required(node, "stride", _INTS)),
        "dilations": _pair("dilation", _required(node, "dilation", _INTS)),
        "pads": _pair("padding", padding) * 2,
        "group": _required(node, "groups"),
        "offset_group": _required(node, "deform_groups"),
    }
    kernel = [static_dim(weight, axis) or 1 for axis in (2, 3)]
    _require_valid("DeformConv", attributes)
    require_supported(dtype_of(node), kernel, x=x)
    bias = without_zeros(bias, static_dim(weight, 0))
    report.fuse(replace_node(node, "DeformConv", [x, weight, offset, bias, mask], attributes), node.op_type)


def _dcnv3(node: ir.Node, report: Report) -> None:
    x, offset, mask = _inputs(node, 3)
    kernel, strides, dilations, pads = (
        [_required(node, f"{name}_{axis}") for axis in "hw"]
        for name in ("kernel", "stride", "dilation", "pad")
    )
    groups = _required(node, "group")
    channels = groups * _required(node, "group_channels")
    attributes = {
        "strides": strides,
        "dilations": dilations,
        "pads": pads * 2,
        "group": channels,
        "offset_group": groups,
        "offset_scale": float(_required(node, "offset_scale", _FLOAT)),
        "offset_order": "xy",
        "channels_last": 1,
    }
    dtype = dtype_of(node)
    _require_valid("DeformConv", attributes)
    require_supported(dtype, kernel, x=x)
    assert dtype is not None
    if channels < 1 or static_dim(x, 3) not in (None, channels):
        raise Declined("group times group_channels is not the number of channels")

    taps = kernel[0] * kernel[1]
    # Some exporters leave the attribute out. The mask's depth then tells.
    if attribute(node, "remove_center", static_dim(mask, 3) == groups * (taps - 1)):
        if taps == 1:
            raise Declined("remove_center leaves it no tap")
        centre = kernel[1] // 2 * kernel[0] + kernel[0] // 2
        offset = _with_tap(
            node, "offset", offset, groups, taps, centre, np.full(2, _FAR_OUTSIDE, dtype.numpy())
        )
        mask = _with_tap(node, "mask", mask, groups, taps, centre, np.zeros(1, dtype.numpy()))
    weight = add_constant(node, "unit_weights", np.ones((channels, 1, *kernel), dtype.numpy()))
    report.fuse(replace_node(node, "DeformConv", [x, weight, offset, None, mask], attributes), node.op_type)


def _with_tap(
    node: ir.Node, role: str, value: ir.Value, groups: int, taps: int, at: int, tap: np.ndarray
) -> ir.Value:
    """Inserts `tap`, whose entries are all the same, at place `at` of each group's taps."""

    def op(op_type: str, *operands: Any, **attributes: Any) -> ir.Value:
        inputs = [x if isinstance(x, ir.Value) else add_constant(node, role, np.asarray(x)) for x in operands]
        new = ir.node(op_type, inputs, attributes)
        node.prepend(new)
        return new.outputs[0]

    width = len(tap)
    grouped = op("Reshape", value, [0, 0, 0, groups, (taps - 1) * width])
    before = op("Pad", op("Slice", grouped, [0], [at * width], [4]), [0] * 9 + [width], tap[0])
    after = op("Slice", grouped, [at * width], [taps * width], [4])
    return op("Reshape", op("Concat", before, after, axis=4), [0, 0, 0, groups * taps * width])


def _roi_pool(node: ir.Node, report: Report) -> None:
    x, rois = _inputs(node, 2, optional=1)
    offset = input_at(node, 2)
    require_supported(dtype_of(node), x=x)
    attributes = {
        "pooled_shape": [_required(node, "pooled_height"), _required(node, "pooled_width")],
        "spatial_scale": float(_required(node, "spatial_scale", _FLOAT)),
        "sampling_ratio": max(int(_required(node, "sampling_ratio", _FLOAT)), 0),  # Written as a float.
        "offset_scale": float(_required(node, "gamma", _FLOAT)),
    }
    _require_valid("DeformRoIPool", attributes)
    inputs = [x, rois, None if is_absent(offset) else offset]
    report.fuse(replace_node(node, "DeformRoIPool", inputs, attributes), node.op_type)


def _grid_sampler(model: ir.Model, node: ir.Node, report: Report) -> None:
    x, grid = _inputs(node, 2)
    mode = _INTERPOLATIONS.get(_required(node, "interpolation_mode"))
    border = _BORDERS.get(_required(node, "padding_mode"))
    if mode is None or border is None:
        raise Declined("its interpolation_mode or padding_mode is not 0, 1 or 2")
    attributes = {"padding_mode": border, "align_corners": _required(node, "align_corners")}
    # GridSample has 3-D from opset 20, which also renames the modes. The runtime has float64 from there too.
    is_planar = any(value.shape is not None and len(value.shape) == 4 for value in (x, grid))
    opset.raise_opset(model, 16 if is_planar and dtype_of(node) != ir.DataType.DOUBLE else 20)
    attributes["mode"] = mode if model.opset_imports[""] >= 20 or mode == "nearest" else f"bi{mode}"
    report.fuse(replace_node(node, "GridSample", [x, grid], attributes, domain=""), node.op_type)


def _inputs(node: ir.Node, required: int, optional: int = 0) -> list[ir.Value]:
    """Returns the required inputs."""
    values = [value for value in node.inputs[:required] if value is not None]
    if len(values) < required or any(node.inputs[required + optional :]) or len(node.outputs) != 1:
        raise Declined(f"it does not have the inputs and the output of {node.op_type}")
    return values


def _required(node: ir.Node, name: str, *kinds: ir.AttributeType) -> Any:
    """These ops have no defaults: their exporters write every attribute. `kinds` are taken beside INT."""
    if name not in node.attributes:
        raise Declined(f"it lacks the attribute {name}")
    value = attribute(node, name)
    if node.attributes[name].type not in (ir.AttributeType.INT, *kinds) or not np.isfinite(value).all():
        raise Declined(f"its {name} is {value!r}")
    return value


def _pair(name: str, value: int | list[int]) -> list[int]:
    """mmcv's functions take one number for both axes too, and export it as it came."""
    values = np.ravel(value).tolist()
    if len(values) not in (1, 2):
        raise Declined(f"its {name} is {values}, not a height and a width")
    return [values[0], values[-1]]


def _require_valid(op_type: str, attributes: dict[str, Any]) -> None:
    try:
        SPECS[op_type].create(attributes, 2)
    except OnnxShiftError as error:
        raise Declined(str(error)) from None
