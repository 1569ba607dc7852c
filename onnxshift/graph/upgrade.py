"""Raises a model's standard opset, from 7 up, in place.

onnx's converter rebuilds the model: it drops functions and metadata, needs shapes, and stops at custom ops.
Few ops changed their form in this range, so they are adapted here.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxshift.errors import OnnxShiftError
from onnxshift.graph.build import Builder
from onnxshift.graph.constants import constant
from onnxshift.graph.edit import replace_node, set_attributes, set_input
from onnxshift.graph.normalize import set_ir_version
from onnxshift.graph.protos import WITHDRAWN_OPS
from onnxshift.graph.read import attribute, dtype_of, input_at, is_needed, label

PLAIN_OPSET = 11  # From here on Slice, Pad and Clip take inputs, as every rewrite writes them.
_OLDEST = 7
_FLATTENING = ("Softmax", "LogSoftmax", "Hardmax")
_RENAMED = {"DynamicSlice": "Slice", "Scatter": "ScatterElements"}
_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")


def raise_opset(model: ir.Model, target: int) -> None:
    """Brings the standard opset up to `target`, from 11 to 20, in a normalized model. A later one is kept.

    Below opset 11, shapes must have been inferred. A refusal comes before any edit.
    """
    current = model.opset_imports.setdefault("", target)
    if current >= target:
        return
    if current < _OLDEST:
        raise OnnxShiftError(f"the model has opset {current}: export it at opset {_OLDEST} or later")
    nodes = [node for node in model.graph.all_nodes() if node.domain == ""]
    if target == 13 and any(node.op_type in _FLATTENING for node in nodes):
        target = 14  # Their new form has a Reshape with `allowzero`.
    for node in nodes:
        if obstacle := _obstacle(node, current, target):
            raise OnnxShiftError(f"cannot raise opset {current}, as node {label(node)!r} {obstacle}")
    changes = [change for change in _CHANGES if current < change[0] <= target]
    for node in nodes:
        for _, op_types, adapt in changes:
            if node.op_type in op_types:
                adapt(node)
    model.opset_imports[""] = target
    set_ir_version(model, 9 if target >= 19 else 8 if target > PLAIN_OPSET else 6)


def _obstacle(node: ir.Node, current: int, target: int) -> str | None:
    """What later opsets have no way to say."""
    op_type, advice = node.op_type, f"export the model at opset {PLAIN_OPSET} or later"
    if op_type == "BatchNormalization" and current < 14 <= target and any(map(is_needed, node.outputs[3:])):
        return "gives its batch's statistics: export the model in eval mode"
    if op_type == "BatchNormalization" and not attribute(node, "spatial", 1):
        return f"has statistics for each pixel: {advice}"
    if op_type == "Dropout" and current < 10 and any(map(is_needed, node.outputs[1:])):
        return f"gives its mask as floats: {advice}"
    if op_type == "Dropout" and current < 12 <= target and any(map(is_needed, node.outputs[1:])):
        return "gives a mask, whose values changed in opset 12: export the model at opset 12 or later"
    is_withdrawn = op_type in WITHDRAWN_OPS and op_type not in _RENAMED
    is_reformed = op_type == "Scan" or (op_type == "MeanVarianceNormalization" and node.attributes)
    if (is_withdrawn and current < 10) or (is_reformed and current < 9):
        return f"is a kind of {op_type} that ONNX has withdrawn: {advice}"
    has_scalars = op_type == "Clip" or (op_type == "Pad" and attribute(node, "value"))
    if has_scalars and current < PLAIN_OPSET and _float_type(node) is None:
        return f"has an unknown element type: {advice}"
    return None


def _float_type(node: ir.Node) -> np.dtype | None:
    dtype = dtype_of(node)
    return dtype.numpy() if dtype is not None and dtype.is_floating_point() else None


def _to_inputs(node: ir.Node, dtype: Any, **places: int) -> None:
    """Moves each of these attributes that the node has to its place among the inputs."""
    for name, index in places.items():
        if name in node.attributes:
            with np.errstate(over="ignore"):
                set_input(node, index, np.array(node.attributes.pop(name).value, dtype))


def _rename(node: ir.Node) -> None:
    node.op_type = _RENAMED[node.op_type]


def _drop_spatial(node: ir.Node) -> None:
    node.attributes.pop("spatial", None)


def _drop_mask(node: ir.Node) -> None:
    node.resize_outputs(1)  # Its type changes.


def _count_to_input(node: ir.Node) -> None:
    if count := node.attributes.pop("k", None):
        set_input(node, 1, [count.value])


def _pads_to_inputs(node: ir.Node) -> None:
    if not attribute(node, "value"):
        node.attributes.pop("value", None)
    _to_inputs(node, _float_type(node), value=2)
    _to_inputs(node, np.int64, pads=1)


def _keep_sampling(node: ir.Node) -> None:
    """Output `i` read `i / scale`. The runtime's nearest pixel was the one below, or above when shrinking."""
    x, scales, no_region = input_at(node, 0), input_at(node, 1), np.empty(0, np.float32)
    set_attributes(node, coordinate_transformation_mode="asymmetric", nearest_mode="floor")
    if node.op_type == "Resize" and attribute(node, "mode", "nearest") == "nearest":
        known = constant(scales)
        if known is not None and (known < 1).any() and (known <= 1).all():
            set_attributes(node, nearest_mode="ceil")
        elif known is None or (known < 1).any():  # One node shrinks some axes, and one enlarges the others.
            op, one = Builder(node).op, np.ones(1, np.float32)
            shrinking = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "ceil"}
            smaller = op("Resize", x, no_region, op("Min", scales, one), **shrinking)
            scales = op("Max", scales, one)
            set_input(node, 0, smaller)
    node.op_type = "Resize"
    set_input(node, 2, scales)
    set_input(node, 1, no_region)


def _list_to_input(node: ir.Node) -> None:
    listed = node.attributes.pop("split" if node.op_type == "Split" else "axes", None)
    if listed is not None and listed.value:
        set_input(node, 1, list(listed.value))


def _drop_ratio(node: ir.Node) -> None:
    node.attributes.pop("ratio", None)  # It has no effect outside training.


def _flatten_around(node: ir.Node) -> None:
    """Softmax and its kin worked over all the axes from `axis` on."""
    x = node.inputs[0]
    axis = node.attributes.get_int("axis", 1)
    node.attributes["axis"] = ir.AttrInt64("axis", -1)
    if axis != -1 and (x is None or x.shape is None or axis != len(x.shape) - 1):
        build = Builder(node)
        flat = build.op(node.op_type, build.op("Flatten", x, axis=axis), axis=-1)
        replace_node(node, "Reshape", [flat, build.op("Shape", x)], {"allowzero": 1})


def _drop_empty_scales(node: ir.Node) -> None:
    if len(node.inputs) > 3 and node.inputs[3] is not None:
        node.replace_input_with(2, None)


def _state_training(node: ir.Node) -> None:
    """Further outputs meant training mode. NFNet standardizes its weights that way."""
    is_training = any(output.name for output in node.outputs[1:])
    node.resize_outputs(3 if is_training else 1)
    if is_training:
        set_attributes(node, training_mode=1)
        for output in node.outputs:
            output.name = output.name or None  # All three are required now.


def _keep_roi_grid(node: ir.Node) -> None:
    name = "coordinate_transformation_mode"
    node.attributes[name] = ir.AttrString(name, "output_half_pixel")


def _count_outputs(node: ir.Node) -> None:
    if len(node.inputs) < 2 or node.inputs[1] is None:
        node.resize_inputs(1)
        node.attributes["num_outputs"] = ir.AttrInt64("num_outputs", len(node.outputs))


def _rename_mode(node: ir.Node) -> None:
    mode = node.attributes.get_string("mode", "bilinear")
    node.attributes["mode"] = ir.AttrString("mode", mode.removeprefix("bi"))


def _axis_to_input(node: ir.Node) -> None:
    set_input(node, 2, np.array(node.attributes.pop("axis", ir.AttrInt64("axis", 1)).value, np.int64))


# The opset that changed some ops, and what keeps their meaning.
_CHANGES: tuple[tuple[int, tuple[str, ...], Callable[[ir.Node], None]], ...] = (
    (9, ("BatchNormalization",), _drop_spatial),
    (9, ("Upsample",), lambda node: _to_inputs(node, np.float32, scales=1)),
    (10, ("Dropout",), _drop_mask),
    (10, ("Slice",), lambda node: _to_inputs(node, np.int64, starts=1, ends=2, axes=3)),
    (10, ("TopK",), _count_to_input),
    (11, ("Clip",), lambda node: _to_inputs(node, _float_type(node), min=1, max=2)),
    (11, ("Pad",), _pads_to_inputs),
    (11, ("Resize", "Upsample"), _keep_sampling),
    (11, tuple(_RENAMED), _rename),
    (12, ("Dropout",), _drop_ratio),
    (13, ("ReduceSum", "Split", "Squeeze", "Unsqueeze"), _list_to_input),
    (13, _FLATTENING, _flatten_around),
    (13, ("Resize",), _drop_empty_scales),
    (14, ("BatchNormalization",), _state_training),
    (16, ("RoiAlign",), _keep_roi_grid),
    (18, tuple(f"Reduce{kind}" for kind in _REDUCTIONS), _list_to_input),
    (18, ("Split",), _count_outputs),
    (20, ("GridSample",), _rename_mode),
    (20, ("DFT",), _axis_to_input),
)
