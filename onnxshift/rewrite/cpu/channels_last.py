"""Keeps the tensors between our nodes channels last, which is how their kernels work on them.

Next to the runtime's nodes they stay channels first: it converts its own layout to that one faster.
"""

import onnx_ir as ir

from onnxshift.graph.read import attribute, dtype_of, input_at, is_op, producer, static_dim
from onnxshift.rewrite.layout import ADDEND, set_layouts
from onnxshift.spec import DOMAIN

BLURS = ("BlurPool", "MaxBlurPool", "BlurUpsample")
CONVOLUTIONS = ("Conv3x3", "ConvBlurPool", "DeformConv")
# With so few channels to an offset, the kernel works on planes.
_PLANAR_CHANNELS = 2
# Channels last, a blur's vectors run along the channels.
_FEWEST_BLURRED = 16


def apply(model: ir.Model) -> None:
    nodes = [node for node in model.graph if _is_free(node)]
    free = set(nodes)
    readers: set[ir.Node] = set()
    for node in nodes:
        source = producer(node.inputs[0], *BLURS, *CONVOLUTIONS, domain=DOMAIN)
        if source in readers or (is_op(source, *CONVOLUTIONS, domain=DOMAIN) and source in free):
            readers.add(node)
    writers: set[ir.Node] = set()
    for node in reversed(nodes):
        if any(
            reader in (writers if (reader.op_type, index) == ("Conv3x3", ADDEND) else readers)
            for reader, index in node.outputs[0].uses()
        ):
            writers.add(node)
        if node.op_type in BLURS and not (node in readers and node in writers):  # It has one layout.
            readers.discard(node)
            writers.discard(node)
    # An addend is transposed anyway, so its other readers need no copy of their own.
    addends = {input_at(node, ADDEND) for node in writers if node.op_type == "Conv3x3"}
    for node in nodes:
        shares = node.op_type in ("Conv3x3", "ConvBlurPool") and node.inputs[0] in addends
        set_layouts(node, node in readers or shares, node in writers)


def works_on_planes(node: ir.Node) -> bool:
    """Tells that a convolution of ours gains nothing from having its channels side by side."""
    channels = (static_dim(node.inputs[1], 1) or 0) * attribute(node, "group", 1)
    return channels <= _PLANAR_CHANNELS * attribute(node, "offset_group", 1)


def is_channels_first_2d(node: ir.Node) -> bool:
    is_2d = node.op_type == "Conv3x3" or len(attribute(node, "strides", ())) == 2
    return is_2d and not attribute(node, "channels_last") and not attribute(node, "transpose_output")


def _is_free(node: ir.Node) -> bool:
    """Tells that the layout of this node is ours to choose."""
    if not is_op(node, *BLURS, *CONVOLUTIONS, domain=DOMAIN) or dtype_of(node) != ir.DataType.FLOAT:
        return False
    if node.op_type in BLURS:
        return is_channels_first_2d(node) and (static_dim(node.inputs[0], 1) or 0) >= _FEWEST_BLURRED
    return is_channels_first_2d(node) and not works_on_planes(node)
