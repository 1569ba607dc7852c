"""Raises a model's standard opset, from 11 up, in place.

onnx's converter rebuilds the model: it drops functions and metadata, needs shapes, and stops at custom ops.
Few ops changed their form in this range, so they are adapted here.
"""

import numpy as np
import onnx_ir as ir

from onnxshift.errors import OnnxShiftError
from onnxshift.graph.build import Builder
from onnxshift.graph.edit import replace_node, set_attributes, set_input
from onnxshift.graph.normalize import set_ir_version
from onnxshift.graph.read import is_needed, label

_OLDEST = 11
_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")


def raise_opset(model: ir.Model, target: int) -> None:
    """Brings the standard opset up to `target`, from 14 to 20, in a normalized model. A later one is kept."""
    current = model.opset_imports.setdefault("", target)
    if current >= target:
        return
    if current < _OLDEST:
        raise OnnxShiftError(f"the model has opset {current}: export it at opset {_OLDEST} or later")
    changes = [change for change in _CHANGES if current < change[0] <= target]
    for node in [node for node in model.graph.all_nodes() if node.domain == ""]:
        for _, op_types, adapt in changes:
            if node.op_type in op_types:
                adapt(node)
    model.opset_imports[""] = target
    set_ir_version(model, 9 if target >= 19 else 8)


def _list_to_input(node: ir.Node) -> None:
    attribute = node.attributes.pop("split" if node.op_type == "Split" else "axes", None)
    if attribute is not None and attribute.value:
        set_input(node, 1, list(attribute.value))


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
    if any(map(is_needed, node.outputs[3:])):
        raise OnnxShiftError(
            f"node {label(node)!r} gives its batch's statistics: export the model in eval mode"
        )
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
_CHANGES = (
    (12, ("Dropout",), _drop_ratio),
    (13, ("ReduceSum", "Split", "Squeeze", "Unsqueeze"), _list_to_input),
    (13, ("Softmax", "LogSoftmax", "Hardmax"), _flatten_around),
    (13, ("Resize",), _drop_empty_scales),
    (14, ("BatchNormalization",), _state_training),
    (16, ("RoiAlign",), _keep_roi_grid),
    (18, tuple(f"Reduce{kind}" for kind in _REDUCTIONS), _list_to_input),
    (18, ("Split",), _count_outputs),
    (20, ("GridSample",), _rename_mode),
    (20, ("DFT",), _axis_to_input),
)
