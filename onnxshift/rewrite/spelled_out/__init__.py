"""Deformable layers that are spelled out in standard ops.

Every matcher names the loops of its layer (`axes`) and follows them through reshapes and transposes
(`views`). It computes the base grid (`trials`), and reads the layer's `geometry` from that.
"""

import contextlib

import onnx_ir as ir

from onnxshift.errors import Declined
from onnxshift.graph.read import is_op
from onnxshift.rewrite.journal import Journal
from onnxshift.rewrite.sizes import OurSizes
from onnxshift.rewrite.spelled_out import attention, dcnv3, gather_anchors, gather_forms
from onnxshift.rewrite.spelled_out.layer import Layer
from onnxshift.rewrite.spelled_out.search import used_elsewhere


def apply(model: ir.Model, journal: Journal) -> None:
    """Turns each layer into one DeformConv or DeformAttention."""
    sizes, gathers = OurSizes(model), gather_anchors.readers(model)
    tracer = attention.Tracer(sizes)
    layers: dict[ir.Node, Layer] = {}
    # All are proved first: onnxslim merges the nodes that several layers have in common.
    for node in model.graph.all_nodes():
        try:
            if node in gathers:
                layers[node] = gather_forms.prove(sizes, node, gathers[node])
            elif is_op(node, "GridSample") and (layer := _sampled_layer(tracer, node)):
                layers[node] = layer
        except Declined as refusal:
            journal.decline(node, str(refusal))
    proved = set().union(*(layer.nodes for layer in layers.values()))
    for node, layer in list(layers.items()):
        if (value := used_elsewhere(layer.values, proved)) is not None:
            journal.decline(node, f"its intermediate {value.name!r} is used elsewhere")
            del layers[node]
    # From the last, so that no layer's inputs have been replaced when its turn comes.
    fused = [(layer.replace(), layer.form) for layer in reversed(layers.values())]
    for node, form in reversed(fused):
        journal.fuse(node, form)


def _sampled_layer(tracer: attention.Tracer, sampler: ir.Node) -> Layer | None:
    """What is nearly DCNv3 is often still attention with one level."""
    try:
        return dcnv3.prove(tracer.sizes, sampler) or attention.prove(tracer, sampler)
    except Declined:
        with contextlib.suppress(Declined):
            if layer := attention.prove(tracer, sampler):
                return layer
        raise
