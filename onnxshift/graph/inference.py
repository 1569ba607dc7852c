"""The output types and shapes of one standard node."""

import contextlib
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnxshift.errors import Declined
from onnxshift.graph import runtime_ops
from onnxshift.graph.arithmetic import is_partial, range_length
from onnxshift.graph.constants import held_tensor
from onnxshift.graph.read import attribute, input_at, static_dim
from onnxshift.graph.window import read_window

Described = tuple[ir.TypeProtocol | None, ir.Shape | None]
# onnx's rules for these differ from what the runtime computes, for some pads and some `ceil_mode`s.
_CONVOLUTIONS, _POOLS = ("Conv", "DeformConv", "FusedConv"), ("AveragePool", "LpPool", "MaxPool")
# These copy or multiply the sizes that they are given. So an unknown size can go through as a huge one.
_TAKE_SIZES = ("ConstantOfShape", "Expand", "Resize", "Tile")
_HUGE = 1 << 40
_REFUSALS = (onnx.defs.SchemaError, onnx.checker.ValidationError, onnx.shape_inference.InferenceError)


def describe(node: ir.Node, version: int, data: Sequence[np.ndarray | None]) -> Sequence[Described]:
    """`data` has what is known of each small input's values. An output that is left out is unknown."""
    x = node.inputs[0] if node.inputs else None
    if node.op_type == "Constant":
        tensor = held_tensor(node)
        return [(ir.TensorType(tensor.dtype), ir.Shape(tensor.shape.numpy()))] if tensor is not None else []
    if runtime_ops.is_runtime_op(node):
        return _of_runtime_op(node)
    if x is not None and x.shape and (cut := _open_cuts(node, data)):
        # onnx gives up on the other axes too.
        sizes = [None if {axis, axis - len(x.shape)} & cut else size for axis, size in enumerate(x.shape)]
        return [(x.type, ir.Shape(sizes)) for _ in node.outputs]
    if x is not None and node.op_type in _CONVOLUTIONS + _POOLS:
        return _windowed(node, x)
    if x is not None and x.shape is None and node.op_type == "Transpose" and attribute(node, "perm"):
        return [(x.type, ir.Shape([None] * len(attribute(node, "perm"))))]
    if x is not None and node.op_type == "Reshape" and len(data) == 2 and np.ndim(data[1]) == 1:  # type: ignore[arg-type]
        return [(x.type, _reshaped(x, np.asarray(data[1]).tolist(), attribute(node, "allowzero")))]
    if x is not None and x.shape and node.op_type == "Compress" and data[-1] is not None:
        # onnx does not count the flags, with which tf2onnx writes a symmetric border.
        kept = [
            int(data[-1].sum()) if attribute(node, "axis") in (axis, axis - len(x.shape)) else size
            for axis, size in enumerate(x.shape)
        ]
        return [(x.type, ir.Shape(kept) if "axis" in node.attributes else None)]
    return ask_onnx(node, version, [value.shape if value else None for value in node.inputs], data)


def ask_onnx(
    node: ir.Node, version: int, shapes: Sequence[ir.Shape | None], data: Sequence[np.ndarray | None]
) -> list[Described]:
    """What onnx's own rule makes of inputs with these shapes."""
    if any(value is not None and value.type is None for value in node.inputs):
        return []
    attributes = b"".join(
        onnx.NodeProto(attribute=[ir.serde.serialize_attribute(each)]).SerializeToString()
        for each in node.attributes.values()
    )
    inputs: Any = tuple(
        value and (value.type, None if shape is None else shape.dims, _frozen(node, array))
        for value, shape, array in zip(node.inputs, shapes, data, strict=True)
    )
    found = _ask_onnx(node.domain, node.op_type, version, attributes, inputs, len(node.outputs))
    return [(kind, shape and _undisputed(node, data, shape.copy())) for kind, shape in found]


def _of_runtime_op(node: ir.Node) -> list[Described]:
    given = [None if x is None or x.shape is None else x.shape.dims for x in node.inputs]
    shapes = runtime_ops.output_shapes(node, given)
    found: list[Described] = [(None, None)] * (max(shapes) + 1)
    for index, shape in shapes.items():
        found[index] = runtime_ops.output_type(node), None if shape is None else ir.Shape(shape)
    return found


def _open_cuts(node: ir.Node, data: Sequence[np.ndarray | None]) -> set[int]:
    """The axes of a Split or a Slice, if they are known and only a run tells where it cuts them."""
    if node.op_type not in ("Split", "Slice"):
        return set()
    known = [None if is_partial(array) else array for array in data]
    if all(x is None or array is not None for x, array in zip(node.inputs[1:], known[1:], strict=True)):
        return set()
    if node.op_type == "Split":
        return {attribute(node, "axis", 0)}
    axes = known[3] if len(known) > 3 else None
    return set() if axes is None else set(axes.ravel().tolist())


def _undisputed(node: ir.Node, data: Sequence[np.ndarray | None], shape: ir.Shape) -> ir.Shape:
    """Drops each size on which onnx and the runtime disagree: they make 6 and 7 of 10 pixels at scale 0.7."""
    if node.op_type == "Range" and all(x is not None and x.size == 1 and x.dtype.kind == "f" for x in data):
        return ir.Shape([range_length(*data)])
    factors: Any = None
    axes: Any = range(len(shape))
    if node.op_type in ("Resize", "Upsample"):
        axes = attribute(node, "axes") or axes
        factors = data[min(len(data), 3) - 1] if len(data) > 1 else attribute(node, "scales")
    elif node.op_type == "ConvTranspose" and attribute(node, "auto_pad", "").startswith("SAME"):
        axes = [] if "output_shape" in node.attributes else axes[2:]
        factors = attribute(node, "strides") or [1] * len(axes)
    for axis, factor in zip(axes, () if factors is None else factors, strict=False):
        size = static_dim(node.inputs[0], axis)
        if size is not None and shape[axis] != np.floor(np.float32(size) * np.float32(factor)):
            shape[axis] = None
    return shape


def _frozen(node: ir.Node, array: np.ndarray | None) -> tuple[np.dtype, bytes] | None:
    if array is not None and is_partial(array):
        # Expand keeps a size over 1, whatever it is told.
        own = [
            static_dim(node.inputs[0], at) if node.op_type == "Expand" else 1 for at in range(-array.size, 0)
        ]
        pairs = zip(array.flat, own, strict=True)
        sizes = [size if isinstance(size, int) else _HUGE if kept in (1, None) else 1 for size, kept in pairs]
        array = np.array(sizes, np.int64) if node.op_type in _TAKE_SIZES else None
    return None if array is None else (array.dtype, array.tobytes())


@functools.lru_cache(4096)  # Networks repeat their blocks. The key is all that the answer depends on.
def _ask_onnx(
    domain: str, op_type: str, version: int, attributes: bytes, inputs: tuple[Any, ...], count: int
) -> list[Described]:
    node, types, data = onnx.NodeProto.FromString(attributes), {}, {}
    node.domain, node.op_type = domain, op_type
    node.output.extend(f"y{index}" for index in range(count))
    for index, given in enumerate(inputs):
        node.input.append(name := f"x{index}" if given else "")
        if given:
            kind, dims, values = given
            shape = None if dims is None else ir.Shape(dims)
            types[name] = ir.serde.serialize_value(ir.Value(name=name, type=kind, shape=shape)).type
            if values:
                data[name] = onnx.numpy_helper.from_array(np.frombuffer(values[1], values[0]).reshape(dims))
    found = {}
    with contextlib.suppress(*_REFUSALS, ValueError):  # The runtime has the last word.
        schema = onnx.defs.get_schema(op_type, version, domain)
        imports = [onnx.helper.make_opsetid(domain, version)]
        found = onnx.shape_inference.infer_node_outputs(schema, node, types, data, opset_imports=imports)
    return [_described(found.get(name, onnx.TypeProto())) for name in node.output]


def _described(proto: onnx.TypeProto) -> Described:
    try:
        kind = ir.serde.deserialize_type_proto_for_type(proto)
        shape = ir.serde.deserialize_type_proto_for_shape(proto)
    except ir.serde.SerdeError:  # The IR has no maps.
        return None, None
    sizes = [None if isinstance(size, int) and not 0 <= size < _HUGE else size for size in shape or ()]
    return kind, shape and ir.Shape(sizes)


def _windowed(node: ir.Node, x: ir.Value) -> list[Described]:
    kind = x.type or next((value.type for value in node.inputs if value is not None and value.type), None)
    shape = None
    with contextlib.suppress(Declined):
        window = read_window(node)
        known = x.shape if x.shape is not None and len(x.shape) == window.rank + 2 else [None, None]
        channels = static_dim(input_at(node, 1), 0) if node.op_type in _CONVOLUTIONS else known[1]
        sizes = [window.output_size(axis, static_dim(x, 2 + axis)) for axis in range(window.rank)]
        shape = ir.Shape([known[0], channels, *sizes])
    return [(kind, shape), (ir.TensorType(ir.DataType.INT64), shape and shape.copy())]


def _reshaped(x: ir.Value, target: list[Any], allows_zero: bool) -> ir.Shape:
    """Resolves -1 even beside a dynamic size, where that size has one name on both sides."""
    dims: list[Any] = list(x.shape or ())
    copied = [] if allows_zero else [axis for axis, size in enumerate(target) if size == 0]
    for axis in copied:
        target[axis] = dims[axis] if axis < len(dims) else None
    rest = [size for axis, size in enumerate(target) if size != -1 and axis not in copied]
    left = [size for axis, size in enumerate(dims) if axis not in copied]
    for size in [size for size in rest if isinstance(size, ir.SymbolicDim) and size.value]:
        if left.count(size) == 1:
            rest.remove(size)
            left.remove(size)
    is_solved = x.shape is not None and all(isinstance(size, int) and size > 0 for size in rest + left)
    missing = math.prod(left) // math.prod(rest) if is_solved else None
    return ir.Shape([missing if isinstance(size, int) and size < 0 else size for size in target])
