"""The values of constant chains, computed on demand. The model is not changed."""

import math

import numpy as np
import onnx
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator

from onnxshift.opset._nodes import FLOATS
from onnxshift.opset._shapes import detached, infer_outputs
from onnxshift.rewrite.report import Declined

# What exporters build constants from. DequantizeLinear is left out: a quantized weight must stay one.
_EVALUATED = frozenset({
    "Abs", "Add", "Cast", "CastLike", "Ceil", "Clip", "Concat", "ConstantOfShape", "Div", "Equal", "Expand",
    "Flatten", "Floor", "Gather", "Greater", "Identity", "Less", "Max", "Min", "Mod", "Mul", "Neg", "Not",
    "Pow", "Range", "Reciprocal", "ReduceProd", "ReduceSum", "Reshape", "Slice", "Split", "Sqrt", "Squeeze",
    "Sub", "Tile", "Transpose", "Unsqueeze", "Where",
})  # fmt: skip
_PLAIN_TYPES = (*FLOATS, ir.DataType.INT64)
_MAX_ELEMENTS = 1 << 26
_KEY = "onnxshift.constant"


def constant(value: ir.Value | None) -> np.ndarray | None:
    """Returns the array that `value` holds in every run, or None. Do not write to it.

    An initializer that is also a graph input can be overridden, so it is not constant. Static dimensions
    read through Shape are.
    """
    if value is None:
        return None
    # Each node is settled once, from a stack of our own: a chain can be as deep as the network.
    pending = [value]
    while pending:
        if _is_settled(pending[-1]):
            pending.pop()
            continue
        node = pending[-1].producer()
        assert node is not None
        operands = [operand for operand in node.inputs if operand is not None]
        if unsettled := [operand for operand in operands if not _is_settled(operand)]:
            pending.extend(unsettled)
            continue
        for output, result in zip(node.outputs, _evaluate(node), strict=True):
            output.meta[_KEY] = result
    return _read(value) if _is_known(value) else None


def require_constant(value: ir.Value | None, what: str) -> np.ndarray:
    """Returns `constant(value)`, or declines with a reason that starts with `what`."""
    if (array := constant(value)) is not None:
        return array
    if value is not None and value.is_initializer():
        raise Declined(
            f"{what} can be overridden: it is a graph input too (export without keep_initializers_as_inputs)"
        )
    raise Declined(f"{what} is not constant")


def is_absent(value: ir.Value | None) -> bool:
    """Tells whether an optional input of one of our ops is omitted or has shape `[0]`."""
    return value is None or static_dim(value, 0) == 0


def without_zeros(bias: ir.Value | None, channels: int | None) -> ir.Value | None:
    """Returns None for the zeros that exporters write for a layer with no bias, and otherwise the bias."""
    values = constant(bias)
    return None if values is not None and values.shape == (channels,) and not values.any() else bias


def static_dim(value: ir.Value | None, axis: int) -> int | None:
    """Returns the size of an axis, or None where it is not known."""
    if value is None or value.shape is None or not -len(value.shape) <= axis < len(value.shape):
        return None
    size = value.shape[axis]
    return size if isinstance(size, int) and size >= 0 else None


def _is_settled(value: ir.Value) -> bool:
    node = value.producer()
    return _KEY in value.meta or node is None or node.domain != "" or node.op_type not in _EVALUATED


def _is_known(value: ir.Value) -> bool:
    """Tells whether a settled value is constant, without reading any tensor."""
    node = value.producer()
    if node is None:
        return value.const_value is not None and not value.is_graph_input()
    if node.domain == "" and node.op_type == "Constant":
        return len(node.attributes) == 1 and "sparse_value" not in node.attributes
    dims = _dims(value)
    return value.meta.get(_KEY) is not None if dims is None else bool((dims >= 0).all())


def _read(value: ir.Value) -> np.ndarray:
    if (dims := _dims(value)) is not None:
        return dims
    if value.meta.get(_KEY) is not None:
        return value.meta[_KEY]
    tensor = ir.convenience.get_const_tensor(value)
    assert tensor is not None
    return tensor.numpy()


def _dims(value: ir.Value | None) -> np.ndarray | None:
    """Returns the output of a Shape node, with -1 for each dynamic dimension; None for any other value."""
    node = value.producer() if value is not None else None
    if node is None or (node.domain, node.op_type) != ("", "Shape"):
        return None
    source = node.inputs[0]
    if source is None or source.shape is None:
        return None
    sizes = [size if isinstance(size, int) else -1 for size in source.shape]
    return np.array(sizes[node.attributes.get_int("start") : node.attributes.get_int("end")], np.int64)


def _evaluate(node: ir.Node) -> list[np.ndarray | None]:
    unknown: list[np.ndarray | None] = [None] * len(node.outputs)
    if node.op_type == "CastLike":  # The second input gives only its type, so it need not be constant.
        x, like = (*node.inputs, None, None)[:2]
        if x is None or like is None or like.dtype not in _PLAIN_TYPES or not _is_known(x):
            return unknown
        with np.errstate(all="ignore"):
            return [_read(x).astype(like.dtype.numpy())] if x.dtype in _PLAIN_TYPES else unknown
    # Picking the static dimensions out of a partly dynamic shape gives a constant.
    picks_dims = node.op_type in ("Gather", "Slice") and _dims(node.inputs[0]) is not None
    if not all(operand is None or _is_known(operand) for operand in node.inputs[int(picks_dims) :]):
        return unknown
    data = {i: _read(operand) for i, operand in enumerate(node.inputs) if operand is not None}
    version = node.version or onnx.defs.onnx_opset_version()
    # The results are sized before any memory is taken for them.
    for _, shape in infer_outputs(node, version, data):
        if shape is None or not shape.is_static() or math.prod(shape.numpy()) > _MAX_ELEMENTS:
            return unknown
    try:
        evaluator = ReferenceEvaluator(detached(node), opsets={"": version})
        with np.errstate(all="ignore"):
            results = [np.asarray(y) for y in evaluator.run(None, {f"x{i}": x for i, x in data.items()})]
    except Exception:  # A malformed node stays in the model, for the runtime to name.
        return unknown
    if len(results) != len(unknown) or (picks_dims and (results[0] < 0).any()):
        return unknown
    return list(results)
