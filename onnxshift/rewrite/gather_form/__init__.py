"""The Gather form of DeformConv, which deform-conv2d-onnx-exporter writes: about 70 standard nodes a layer.

The offsets are added to a constant base grid and floored. Four gathers read the corners from the padded
image, and their weighted sum is tiled into patches for a Conv whose strides equal its kernel.
"""

from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from onnxshift.errors import Declined
from onnxshift.graph.build import Builder
from onnxshift.graph.edit import replace_node
from onnxshift.graph.read import attribute, input_at, producer, static_dim
from onnxshift.rewrite.gather_form import anchors, geometry
from onnxshift.rewrite.gather_form.proof import Proof
from onnxshift.rewrite.journal import Journal, rewrite_each
from onnxshift.rewrite.limits import require_supported, without_zeros
from onnxshift.spec import DOMAIN


@dataclass(frozen=True)
class _Layer:
    anchors: anchors.Anchors
    attributes: dict[str, Any]
    dtype: ir.DataType
    values: list[ir.Value]  # What it computes on the way, but for the padded image, which anyone may read.
    nodes: set[ir.Node | None]


def apply(model: ir.Model, journal: Journal) -> None:
    """Turns each layer into one DeformConv."""
    layers: dict[ir.Node, _Layer] = {}

    def prove(conv: ir.Node, _: Journal) -> None:
        if (found := anchors.find(conv)) is not None:
            layers[conv] = _prove(found)

    # All are proved first: onnxslim merges the nodes that several layers have in common.
    rewrite_each(model, journal, prove, "Conv")
    proved = set().union(*(layer.nodes for layer in layers.values()))
    for conv, layer in list(layers.items()):
        for value in layer.values:
            if value.is_graph_output() or not proved.issuperset(value.consumers()):
                journal.decline(conv, f"its intermediate {value.name!r} is used elsewhere")
                del layers[conv]
                break
    # From the last, so that no layer's inputs have been replaced when its turn comes.
    fused = [_replace(layer) for layer in reversed(layers.values())]
    for node in reversed(fused):
        journal.fuse(node, "Gather form")


def _prove(layer: anchors.Anchors) -> _Layer:
    x, weight = layer.pad.inputs[0], layer.conv.inputs[1]
    assert weight is not None and weight.dtype is not None
    require_supported(weight.dtype)
    proof = Proof(layer, weight.dtype)
    attributes: dict[str, Any] = geometry.read(layer, proof.padded)
    require_supported(weight.dtype, layer.kernel, [n for values in attributes.values() for n in values], x)
    if any(v is not None and v.dtype not in (None, weight.dtype) for v in (x, layer.offset, layer.mask)):
        raise Declined("its image, offsets, mask and weights do not have one element type")
    attributes |= {"group": attribute(layer.conv, "group", 1), "offset_group": layer.offset_group}
    values = [value for value, fact in proof.facts.items() if fact.meaning != ("image",)]
    return _Layer(layer, attributes, weight.dtype, values, {layer.conv, *(v.producer() for v in values)})


def _replace(layer: _Layer) -> ir.Node:
    found, conv = layer.anchors, layer.anchors.conv
    depth = found.offset_group * found.kernel[0] * found.kernel[1]
    offset = _as_maps(found, found.offset, 2 * depth)
    mask = None if found.mask is None else _as_maps(found, found.mask, depth)
    bias = without_zeros(input_at(conv, 2), static_dim(conv.inputs[1], 0))
    inputs = [found.pad.inputs[0], conv.inputs[1], offset, bias, mask]
    node = replace_node(conv, "DeformConv", inputs, layer.attributes, DOMAIN)
    node.outputs[0].dtype = layer.dtype
    return node


def _as_maps(layer: anchors.Anchors, value: ir.Value, depth: int) -> ir.Value:
    """Returns the offsets or the mask as `[batch, depth, rows, columns]`: mostly, what the layer reshaped."""
    reshape = producer(value, "Reshape")
    source = (reshape.inputs[0] if reshape is not None else None) or value
    sizes = [static_dim(source, at) for at in range(len(source.shape or ()))]
    # One row or column of output does not tell the stride, so its size must stay pinned.
    if (
        len(sizes) == 4
        and sizes[1] == depth
        and all(
            size == wanted or (size is None and wanted > 1)
            for size, wanted in zip(sizes[2:], layer.output, strict=True)
        )
    ):
        return source
    return Builder(layer.conv).op("Reshape", source, [-1, depth, *layer.output])
