"""Brings a model to the form that the families expect, with its meaning unchanged."""

import onnx_ir as ir
from onnx_ir.passes.common import TopologicalSortPass

from onnxshift._errors import OnnxShiftError
from onnxshift.opset import infer_shapes
from onnxshift.opset._nodes import import_domains, inline_functions_with, set_ir_version
from onnxshift.opset._shapes import infer_outputs, static_shape
from onnxshift.rewrite.constants import constant
from onnxshift.rewrite.graph import is_op

# After its first input, each of these takes sizes, which exporters often compute in the graph.
_TAKE_SIZES = ("Expand", "Pad", "Reshape", "Slice", "Split", "Tile")


def prepare(model: ir.Model) -> None:
    """Sorts the nodes, inlines the model's own functions, tells each node its opset, and infers shapes."""
    set_ir_version(model, 4)
    import_domains(model)
    try:
        TopologicalSortPass()(model)  # The runtime takes any order, and its float16 converter writes one.
        inline_functions_with(model, lambda _: True)
    except (ValueError, ir.passes.PassError) as error:
        raise OnnxShiftError(f"the model is not valid: {error.__cause__ or error}") from error
    nodes = list(model.graph.all_nodes())
    for node in nodes:
        node.version = model.opset_imports.get(node.domain)
    if any(_is_stale(reader) for value in model.graph.inputs for reader in value.consumers()):
        for value in (output for node in nodes for output in node.outputs):
            if not value.is_graph_output() or value.graph is not model.graph:
                value.shape = None
    infer_shapes(model)
    refined: set[ir.Value] = set()
    for node in nodes:
        _refine_shapes(node, refined)


def _is_stale(node: ir.Node) -> bool:
    """People edit the sizes of a file's inputs, and leave the recorded shapes that followed from the old."""
    x, *others = node.inputs
    if x is None or x.shape is None or x.is_initializer() or not x.is_graph_input():
        return False
    if not node.outputs or node.outputs[0].shape is None or (shape := _inferred(node)[0]) is None:
        return False
    # Where another input is computed, the exporter may know more than onnx does.
    depends_on_x = None in (static_shape(x) or ()) and all(
        v is None or constant(v) is not None for v in others
    )
    return any(
        isinstance(recorded, int) and 0 <= recorded != size and (isinstance(size, int) or depends_on_x)
        for recorded, size in zip(node.outputs[0].shape, shape, strict=False)
    )


def _refine_shapes(node: ir.Node, refined: set[ir.Value]) -> None:
    """Infers one node again if its sizes are computed constants, or if one of its inputs is `refined`."""
    sources = (value.producer() for value in node.inputs[1:] if value is not None)
    computed = is_op(node, *_TAKE_SIZES) and any(n and not is_op(n, "Constant") for n in sources)
    if computed or refined.intersection(node.inputs):
        for output, shape in zip(node.outputs, _inferred(node), strict=True):
            if not output.is_graph_output() and _known(shape) > _known(output.shape):
                output.shape = shape
                refined.add(output)


def _inferred(node: ir.Node) -> list[ir.Shape | None]:
    if node.domain != "" or node.version is None:
        return [None] * len(node.outputs)
    data = {
        index: constant(value)
        for index, value in enumerate(node.inputs)
        if index and value is not None and (is_op(node, *_TAKE_SIZES) or value.dtype == ir.DataType.INT64)
    }
    return [shape for _, shape in infer_outputs(node, node.version, data)]


def _known(shape: ir.Shape | None) -> int:
    return -1 if shape is None else sum(isinstance(size, int) for size in shape)
