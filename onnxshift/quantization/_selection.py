"""Chooses the nodes that work on 8-bit data. Every other one computes in float."""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass

import onnx_ir as ir

from onnxshift.graph.constants import constant
from onnxshift.graph.read import attribute, input_at, is_op, sole_consumer, static_shape
from onnxshift.opset import present
from onnxshift.quantization._integers import has_integer_form
from onnxshift.rewrite.fold import read_activation
from onnxshift.spec import DOMAIN

BLURS = ("BlurPool", "MaxBlurPool")
# These give float at no cost, so their results are rounded only for a reader that needs it.
MATRIX_PRODUCTS = ("Gemm", "MatMul")
_JOINS = ("Add", "Concat", "Mul")
# The runtime has an 8-bit kernel for these. They are worth it only between layers that are quantized.
_LINKS = (
    "AveragePool", "Flatten", "GlobalAveragePool", "LeakyRelu", "MaxPool", "Reshape", "Resize", "Sigmoid",
    "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze",
)  # fmt: skip
# The inputs that say where an op samples, and how much of each sample it takes.
_STEERING = {
    ("", "Floor"): (0,),  # A layer that is spelled out, and not fused, finds its pixels with this.
    ("", "GridSample"): (1,),
    ("", "DeformConv"): (2, 4),
    (DOMAIN, "DeformConv"): (2, 4),
    (DOMAIN, "DeformAttention"): (2, 3, 5, 6),
    (DOMAIN, "DeformPSRoIPool"): (1, 2),
    (DOMAIN, "DeformRoIPool"): (1, 2),
}


@dataclass(frozen=True)
class Selection:
    """`nodes` read 8-bit data, in the graph's order. Those in `gives_float` leave their result unrounded."""

    nodes: list[ir.Node]
    gives_float: set[ir.Node]

    def is_ours(self, node: ir.Node) -> bool:
        """Tells that the runtime's quantizer has no form for the node."""
        return node.domain == DOMAIN or (node.op_type == "Conv" and node in self.gives_float)


def select(graph: ir.Graph, kept: Collection[ir.Node]) -> Selection:
    """Takes each layer with constant weights that is not `kept`, and the nodes that link such layers."""
    steering = steering_nodes(graph.all_nodes())
    products = {node for node in graph if node not in kept and _is_product(node, node in steering)}
    gives_float = {node for node in products if node in steering or is_op(node, *MATRIX_PRODUCTS)}
    chosen = set(products)
    rounded = {node.inputs[0] for node in products}

    def is_integer(value: ir.Value) -> bool:
        return value.producer() in chosen and value.producer() not in gives_float

    def is_read_as_integer(value: ir.Value) -> bool:
        return any(node in chosen and value in data_inputs(node) for node in value.consumers())

    links = []
    for node in graph:
        if node in kept or node in steering or not _is_link(node):
            continue
        inputs = data_inputs(node)
        follows = any(map(is_integer, inputs)) and all(x in rounded or is_integer(x) for x in inputs)
        if follows or is_op(node, *BLURS, domain=DOMAIN):
            chosen.add(node)
            links.append(node)
    for node in reversed(links):
        x = data_inputs(node)[0]
        if is_op(node, *BLURS, domain=DOMAIN):
            is_free = is_integer(x) or not products
        else:
            is_free = is_op(node, "Clip", "Relu") and x.producer() in products
        if not is_free and not any(map(is_read_as_integer, node.outputs)):
            chosen.remove(node)
    return Selection([node for node in graph if node in chosen], gives_float)


def data_inputs(node: ir.Node) -> list[ir.Value]:
    """The inputs that are rounded when the node is quantized. They come first."""
    return [value for value in (node.inputs if is_op(node, *_JOINS) else node.inputs[:1]) if value]


def bias_index(node: ir.Node) -> int:
    return 3 if node.op_type == "DeformConv" else 2


def has_weights(node: ir.Node) -> bool:
    return is_op(node, "Conv", *MATRIX_PRODUCTS) or is_op(node, "DeformConv", domain=DOMAIN)


def _is_product(node: ir.Node, steers: bool) -> bool:
    if not has_weights(node) or not _takes_activations(node):
        return False
    if node.op_type == "DeformConv" and steers:  # Its integer form would round the offsets that it makes.
        return False
    if (node.op_type == "DeformConv" or (node.op_type == "Conv" and steers)) and not has_integer_form(node):
        return False
    weights, bias = constant(input_at(node, 1)), present(input_at(node, bias_index(node)))
    if weights is None or not weights.size or (is_op(node, *MATRIX_PRODUCTS) and weights.ndim != 2):
        return False
    filters = weights.shape[int(is_op(node, *MATRIX_PRODUCTS) and not attribute(node, "transB"))]
    is_unscaled = not is_op(node, "Gemm") or attribute(node, "alpha", 1) == attribute(node, "beta", 1) == 1
    return is_unscaled and (bias is None or (constant(bias) is not None and static_shape(bias) == (filters,)))


def _is_link(node: ir.Node) -> bool:
    if is_op(node, *BLURS, domain=DOMAIN):
        vectors = filter(None, map(present, node.inputs[1:]))
        is_fixed = all(constant(vector) is not None for vector in vectors)
        return is_fixed and _takes_activations(node) and has_integer_form(node)
    if not is_op(node, *_JOINS, *_LINKS, "Clip", "Relu") or not _takes_activations(node):
        return False
    if is_op(node, "Clip", "Relu"):  # The range of the layer before does their work, and a range holds zero.
        bounds = read_activation(node)
        holds_zero = bounds is not None and bounds.get("alpha", 0) <= 0 < bounds.get("beta", math.inf)
        return holds_zero and sole_consumer(data_inputs(node)[0]) is node
    if is_op(node, "Resize"):
        extrapolates = attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize"
        return attribute(node, "mode") != "cubic" and not extrapolates
    return not is_op(node, "MaxPool") or len(node.outputs) == 1


def _takes_activations(node: ir.Node) -> bool:
    inputs = data_inputs(node)
    return bool(inputs) and all(x.dtype == ir.DataType.FLOAT and constant(x) is None for x in inputs)


def steering_nodes(samplers: Iterable[ir.Node]) -> set[ir.Node]:
    """The nodes that compute offsets, masks and grids, back to the nearest layers with weights."""
    pending = [
        input_at(node, index) for node in samplers for index in _STEERING.get((node.domain, node.op_type), ())
    ]
    found: set[ir.Node] = set()
    while pending:
        value = pending.pop()
        if value is None or (node := value.producer()) is None or node in found:
            continue
        if value.dtype is None or value.dtype.is_floating_point():
            found.add(node)
            pending += () if has_weights(node) else node.inputs
    return found
