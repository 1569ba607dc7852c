"""Shape inference that sees through our nodes. onnx cannot infer through their bodies."""

import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from onnxshift._errors import OnnxShiftError
from onnxshift.opset._nodes import dtype_of, has_references, import_domains, in_node, our_nodes, present, read
from onnxshift.reference._op import Shape

_FLOATS = (None, ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.DOUBLE)


def infer_shapes(model: ir.Model) -> None:
    """Fills in types and shapes, and refuses a node of ours whose inputs do not fit it.

    The outputs keep the dimensions that they declare.
    """
    import_domains(model)
    declared = [(output, output.shape) for output in model.graph.outputs if output.shape is not None]
    initializers = list(model.graph.initializers.values())
    nodes = [node for node in our_nodes(model) if not has_references(node)]
    # Each round reaches the nodes that follow those of the round before.
    sum(map(_infer, nodes))
    while True:
        ShapeInferencePass(check_type=False, strict_mode=False)(model)
        if not sum(map(_infer, nodes)):
            break
    for output, shape in declared:
        output.shape = shape
    for value in initializers:  # The pass moves the large ones to the end.
        model.graph.initializers.add(model.graph.initializers.pop(str(value.name)))


def static_shape(value: ir.Value | None) -> Shape | None:
    """None for each dynamic dimension; None in all for an absent input or an unknown rank."""
    value = present(value)
    if value is None or value.shape is None:
        return None
    return tuple(size if isinstance(size, int) and size >= 0 else None for size in value.shape)


def _infer(node: ir.Node) -> bool:
    """Tells whether anything was learnt."""
    x, y = node.inputs[0] if node.inputs else None, node.outputs[0]
    known = (y.dtype, static_shape(y))
    dtype = dtype_of(node)
    if dtype is not None:
        y.dtype = dtype
    if x is not None and x.shape is not None:
        spec = read(node)
        shapes = [static_shape(value) for value in node.inputs]
        try:
            if dtype not in _FLOATS:
                raise spec.error("X", "float16, float32 or float64", dtype)
            for name, value in zip(spec.INPUTS, node.inputs, strict=False):
                if value is not None and value.dtype not in (None, dtype):
                    raise spec.error(name, f"{dtype}, like X", value.dtype)
            sizes = spec.output_shape(
                tuple(shapes[0] or (0,)), *shapes[1:], *[None] * (len(spec.INPUTS) - len(shapes))
            )
        except OnnxShiftError as error:
            raise in_node(node, error) from None
        old = y.shape if y.shape is not None and len(y.shape) == len(sizes) else [None] * len(sizes)
        y.shape = ir.Shape([given if size is None else size for size, given in zip(sizes, old, strict=True)])
        batch = node.inputs[spec.BATCH_INPUT]
        if y.shape.is_unknown_dim(0) and batch is not None and batch.shape is not None:
            y.shape[0] = batch.shape[0]
    return known != (y.dtype, static_shape(y))
