"""The two forms of DeformConv that gather: deform-conv2d-onnx-exporter's, and pytorch-deform-conv-v2's.

The offsets are added to a base grid and floored. Four gathers read the corners from the padded image, and
their weighted sum is tiled into patches for a Conv whose strides equal its kernel.
"""

from typing import Any

import numpy as np
import onnx_ir as ir

from onnxshift.errors import Declined
from onnxshift.graph.build import Builder
from onnxshift.graph.constants import constant
from onnxshift.graph.edit import replace_node, replace_value
from onnxshift.graph.read import attribute, input_at, producer, static_dim, static_shape
from onnxshift.graph.sizes import Sizes
from onnxshift.rewrite.limits import require_supported, without_zeros
from onnxshift.rewrite.spelled_out import gather_anchors, views
from onnxshift.rewrite.spelled_out.axes import Mismatch
from onnxshift.rewrite.spelled_out.gather_anchors import Anchors
from onnxshift.rewrite.spelled_out.gather_proof import Proof
from onnxshift.rewrite.spelled_out.geometry import Frame, agreed
from onnxshift.rewrite.spelled_out.layer import Layer, require_deformable
from onnxshift.rewrite.spelled_out.search import sole_reader
from onnxshift.rewrite.spelled_out.trials import fits, trials
from onnxshift.spec import DOMAIN

# The activations of the runtime's FusedConv, and the names of their parameters.
_ACTIVATIONS = {
    "Clip": ("min", "max"),
    "HardSigmoid": ("alpha", "beta"),
    "LeakyRelu": ("alpha",),
    "Relu": (),
    "Sigmoid": (),
    "Tanh": (),
}


def prove(sizes: Sizes, conv: ir.Node, gather: ir.Node) -> Layer:
    found = gather_anchors.find(sizes, conv, gather)
    x, weight = found.pad.inputs[0], conv.inputs[1]
    assert x is not None and weight is not None and weight.dtype is not None
    dtype = weight.dtype
    require_supported(dtype)
    proof = Proof(sizes, found, dtype)
    attributes = _read_geometry(
        sizes, found, Frame(found.pads, [proof.padded[a] for a in (0, 1)], found.output)
    )
    require_deformable(dtype, found.kernel, attributes, x, found.offset, proof.mask)
    attributes |= {"group": attribute(conv, "group", 1), "offset_group": found.offset_group}
    activation = _read_activation(conv)
    taps = found.kernel[0] * found.kernel[1]
    depth = found.offset_group * taps
    try:
        offset = views.source_of(sizes, found.offset, (found.batch, 2 * depth, *found.output))
        mask = proof.mask and views.source_of(sizes, proof.mask, (found.batch, depth, *found.output))
    except Mismatch:
        raise Declined("its offsets or its mask do not come as maps of the output's size") from None

    def replace() -> ir.Node:
        pairs = views.reshape(conv, *offset)
        pairs = _interleaved(conv, pairs, taps) if found.in_halves and taps > 1 else pairs
        bias = without_zeros(input_at(conv, 2), static_dim(weight, 0))
        inputs = [x, weight, pairs, bias, mask and views.reshape(conv, *mask)]
        last = conv if activation is None else _unfuse(conv, dtype, *activation)
        node = replace_node(last, "DeformConv", inputs, attributes, DOMAIN)
        node.outputs[0].dtype = dtype
        return node

    # Anyone may read the padded image.
    values = [value for value, fact in proof.facts.items() if fact.meaning != ("image",)]
    nodes = {conv, *(value.producer() for value in proof.facts)}
    return Layer("four-gather form" if found.in_halves else "Gather form", values, nodes, replace)


def _read_geometry(sizes: Sizes, layer: Anchors, frame: Frame) -> dict[str, Any]:
    taps = layer.kernel[0] * layer.kernel[1]
    full = (layer.batch, *((2 * taps,) if layer.in_halves else (layer.offset_group, taps, 2)), *layer.output)
    readings = []
    for trial in trials(sizes, layer.batch, frame.padded):
        base = trial.array(layer.base, "the base grid")
        if not fits(sizes.shape(layer.base), full):
            raise Declined("the base grid does not have the shape of the offsets")
        output, images = trial.shape(layer.output), base.shape[0] if base.ndim == len(full) else 1
        grid = np.broadcast_to(base, (images, *trial.shape(full[1:])))
        if layer.in_halves:
            grid = np.moveaxis(grid.reshape(images, 2, taps, *output), 1, 2)
        readings.append(frame.read(grid.reshape(-1, *layer.kernel, 2, *output), trial))
    return agreed(readings)


def _interleaved(before: ir.Node, offset: ir.Value, taps: int) -> ir.Value:
    """Turns every dy and then every dx into pairs: where a Conv makes them, by reordering its filters."""
    builder, conv = Builder(before), producer(offset, "Conv")
    arrays = [constant(value) for value in conv.inputs[1:] if value is not None] if conv else []
    filters = [array for array in arrays if array is not None and array.shape[:1] == (2 * taps,)]
    if conv and len(filters) == len(arrays) and attribute(conv, "group", 1) == 1 and sole_reader(offset):
        order = np.arange(2 * taps).reshape(2, taps).T.ravel()
        operands = [conv.inputs[0], *(array[order] for array in filters)]
        pairs = builder.node("Conv", operands, conv.attributes).outputs[0]
    else:
        shape: Any = static_shape(offset) or [None]
        swapped = builder.op("Transpose", builder.op("Reshape", offset, [0, 2, taps, -1]), perm=[0, 2, 1, 3])
        pairs = builder.op("Reshape", swapped, builder.op("Shape", offset) if None in shape else shape)
    pairs.type, pairs.shape = offset.type, offset.shape
    return pairs


def _read_activation(conv: ir.Node) -> tuple[str, dict[str, float]] | None:
    if conv.op_type != "FusedConv":
        return None
    name, parameters = attribute(conv, "activation"), attribute(conv, "activation_params", [])
    if name not in _ACTIVATIONS or len(parameters) != len(_ACTIVATIONS[name]):
        raise Declined(f"the activation of its FusedConv, {name}, is not known")
    return name, dict(zip(_ACTIVATIONS[name], parameters, strict=True))


def _unfuse(fused: ir.Node, dtype: ir.DataType, activation: str, parameters: dict[str, float]) -> ir.Node:
    """Spells a FusedConv out, for the later passes to fold. Returns the Conv."""
    builder, name = Builder(fused, dtype), fused.name
    conv = builder.node("Conv", fused.inputs[:3], {})
    y = conv.outputs[0]
    y.type, y.shape = fused.outputs[0].type, fused.outputs[0].shape
    if (residual := input_at(fused, 3)) is not None:
        y = builder.op("Add", y, residual)
    if activation == "Clip":
        y = builder.op("Clip", y, *map(np.array, parameters.values()))
    else:
        y = builder.node(activation, [y], parameters).outputs[0]
    replace_value(fused.outputs[0], y)
    conv.name = name
    return conv
