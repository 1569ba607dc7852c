"""Raises a model's standard opset, from 11 up, in place.

onnx's converter rebuilds the model: it drops functions and metadata, needs shapes, and stops at custom ops.
Few ops changed their form in this range, so they are adapted here.
"""

import numpy as np
import onnx_ir as ir

from onnxshift._errors import OnnxShiftError
from onnxshift.opset._nodes import (
    fix_names,
    has_references,
    import_domains,
    in_node,
    inline_functions_with,
    scopes,
    set_ir_version,
)

_OLDEST = 11
_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")


def raise_opset(model: ir.Model, target: int) -> None:
    """Brings the standard opset up to `target`, from 14 to 20. A later one is kept."""
    import_domains(model)
    current = model.opset_imports.setdefault("", target)
    if current >= target:
        return
    if current < _OLDEST:
        raise OnnxShiftError(f"the model has opset {current}: export it at opset {_OLDEST} or later")
    changes = [change for change in _CHANGES if current < change[0] <= target]
    changed = {op_type for _, op_types, _ in changes for op_type in op_types}
    inline_functions_with(model, lambda node: node.op_type in changed and has_references(node))
    for scope in scopes(model):
        for node in list(scope.all_nodes()):
            if node.domain == "":
                node.version = target
                for _, op_types, adapt in changes:
                    if node.op_type in op_types:
                        adapt(node)
        scope.opset_imports[""] = target
    set_ir_version(model, 9 if target >= 19 else 8)
    fix_names(model)


def _insert(before: ir.Node, op_type: str, *inputs: ir.Value | None, **attributes: object) -> ir.Value:
    node = ir.node(op_type, inputs, attributes)  # type: ignore[arg-type]
    before.prepend(node)
    return node.outputs[0]


def _set_input(node: ir.Node, index: int, values: object) -> None:
    node.resize_inputs(max(len(node.inputs), index + 1))
    node.replace_input_with(index, _insert(node, "Constant", value=ir.tensor(np.array(values, np.int64))))


def _list_to_input(node: ir.Node) -> None:
    attribute = node.attributes.pop("split" if node.op_type == "Split" else "axes", None)
    if attribute is not None and attribute.value:
        _set_input(node, 1, attribute.value)


def _drop_ratio(node: ir.Node) -> None:
    node.attributes.pop("ratio", None)  # It has no effect outside training.


def _flatten_around(node: ir.Node) -> None:
    """Softmax and its kin worked over all the axes from `axis` on."""
    x = node.inputs[0]
    axis = node.attributes.get_int("axis", 1)
    node.attributes["axis"] = ir.AttrInt64("axis", -1)
    if axis != -1 and (x is None or x.shape is None or axis != len(x.shape) - 1):
        flat = _insert(node, node.op_type, _insert(node, "Flatten", x, axis=axis), axis=-1)
        shape = _insert(node, "Shape", x)
        node.op_type = "Reshape"
        node.attributes.clear()
        node.attributes["allowzero"] = ir.AttrInt64("allowzero", 1)
        node.resize_inputs(2)
        node.replace_input_with(0, flat)
        node.replace_input_with(1, shape)


def _drop_empty_scales(node: ir.Node) -> None:
    if len(node.inputs) > 3 and node.inputs[3] is not None:
        node.replace_input_with(2, None)


def _refuse_training(node: ir.Node) -> None:
    if any(output.name for output in node.outputs[1:]):
        raise in_node(node, "it is a BatchNormalization in training mode: export the model in eval mode")
    node.resize_outputs(1)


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
    _set_input(node, 2, node.attributes.pop("axis", ir.AttrInt64("axis", 1)).value)


# The opset that changed some ops, and what keeps their meaning.
_CHANGES = (
    (12, ("Dropout",), _drop_ratio),
    (13, ("ReduceSum", "Split", "Squeeze", "Unsqueeze"), _list_to_input),
    (13, ("Softmax", "LogSoftmax", "Hardmax"), _flatten_around),
    (13, ("Resize",), _drop_empty_scales),
    (14, ("BatchNormalization",), _refuse_training),
    (16, ("RoiAlign",), _keep_roi_grid),
    (18, tuple(f"Reduce{kind}" for kind in _REDUCTIONS), _list_to_input),
    (18, ("Split",), _count_outputs),
    (20, ("GridSample",), _rename_mode),
    (20, ("DFT",), _axis_to_input),
)
