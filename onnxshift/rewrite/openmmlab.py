"""mmcv's RoI pooling and grid sampler, and InternImage's DCNv3. Stock ONNX Runtime loads none of them."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxshift.errors import Declined
from onnxshift.graph.edit import replace_node
from onnxshift.graph.inference import Described
from onnxshift.graph.read import attribute, dtype_of, input_at, static_dim
from onnxshift.graph.upgrade import raise_opset
from onnxshift.opset import present
from onnxshift.rewrite.dcnv3 import dcnv3_operands
from onnxshift.rewrite.journal import Journal, rewrite_each
from onnxshift.rewrite.limits import declining, require_supported
from onnxshift.spec import DOMAIN, SPECS
from onnxshift.spec.dialects import OPENMMLAB, OPENMMLAB_OPS

_INTERPOLATIONS = {0: "linear", 1: "nearest", 2: "cubic"}
_BORDERS = {0: "zeros", 1: "border", 2: "reflection"}
_FLOAT = ir.AttributeType.FLOAT


def apply(model: ir.Model, journal: Journal) -> None:
    """Rewrites each node."""
    rewrites: dict[str, Callable[[ir.Node, Journal], None]] = {
        "TRTDCNv3": _dcnv3,
        "grid_sampler": lambda node, journal: _grid_sampler(model, node, journal),
        "MMCVDeformRoIPool": _roi_pool,
    }
    for domain, op_type in itertools.product(OPENMMLAB, OPENMMLAB_OPS):
        rewrite_each(model, journal, rewrites[op_type], op_type, domain=domain)


def describe(node: ir.Node) -> list[Described] | None:
    """The type and shape of a node's output."""
    if node.domain not in OPENMMLAB:
        return None
    x, field = (list((value and value.shape) or [None] * 4) for value in _inputs(node, 2, len(node.inputs)))
    if node.op_type == "TRTDCNv3":
        sizes = [*field[:3], x[-1]]
    elif node.op_type == "MMCVDeformRoIPool":
        sizes = [field[0], *x[1:2], _required(node, "pooled_height"), _required(node, "pooled_width")]
    elif node.op_type == "grid_sampler":
        sizes = [*x[:2], *field[1:-1]] if (grid := node.inputs[1]) and grid.shape else []
    else:
        return None
    dtype = dtype_of(node)
    return [(ir.TensorType(dtype) if dtype else None, ir.Shape(sizes) if sizes else None)]


def _dcnv3(node: ir.Node, journal: Journal) -> None:
    x, offset, mask = _inputs(node, 3)
    kernel, strides, dilations, pads = (
        [_required(node, f"{name}_{axis}") for axis in "hw"]
        for name in ("kernel", "stride", "dilation", "pad")
    )
    groups, depth = _required(node, "group"), _required(node, "group_channels")
    channels = groups * depth
    attributes = {
        "strides": strides,
        "dilations": dilations,
        "pads": pads * 2,
        "group": channels,
        "offset_group": groups,
        "offset_scale": float(_required(node, "offset_scale", _FLOAT)),
    }
    dtype = dtype_of(node)
    _require_valid("DeformConv", attributes)
    require_supported(dtype, kernel, x=x)
    assert dtype is not None
    if channels < 1 or static_dim(x, 3) not in (None, channels):
        raise Declined("group times group_channels is not the number of channels")

    taps = kernel[0] * kernel[1]
    # Some exporters leave the attribute out. The mask's depth then tells.
    has_centre = not attribute(node, "remove_center", static_dim(mask, 3) == groups * (taps - 1))
    if taps == 1 and not has_centre:
        raise Declined("remove_center leaves it no tap")
    inputs, grouping = dcnv3_operands(node, x, offset, mask, kernel, groups, depth, dtype, has_centre)
    journal.fuse(replace_node(node, "DeformConv", inputs, attributes | grouping, DOMAIN), node.op_type)


def _roi_pool(node: ir.Node, journal: Journal) -> None:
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
    inputs = [x, rois, present(offset)]
    journal.fuse(replace_node(node, "DeformRoIPool", inputs, attributes, DOMAIN), node.op_type)


def _grid_sampler(model: ir.Model, node: ir.Node, journal: Journal) -> None:
    x, grid = _inputs(node, 2)
    mode = _INTERPOLATIONS.get(_required(node, "interpolation_mode"))
    border = _BORDERS.get(_required(node, "padding_mode"))
    if mode is None or border is None:
        raise Declined("its interpolation_mode or padding_mode is not 0, 1 or 2")
    attributes = {"padding_mode": border, "align_corners": _required(node, "align_corners")}
    # GridSample has 3-D from opset 20, which also renames the modes. The runtime has float64 from there too.
    is_planar = any(value.shape is not None and len(value.shape) == 4 for value in (x, grid))
    raise_opset(model, 16 if is_planar and dtype_of(node) != ir.DataType.DOUBLE else 20)
    attributes["mode"] = mode if model.opset_imports[""] >= 20 or mode == "nearest" else f"bi{mode}"
    journal.fuse(replace_node(node, "GridSample", [x, grid], attributes), node.op_type)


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


def _require_valid(op_type: str, attributes: dict[str, Any]) -> None:
    with declining():
        SPECS[op_type].create(attributes, 2)
