"""The runtime copies a rounding across nodes that only move data. This stops it where that harms."""

from collections.abc import Iterable

import onnx_ir as ir

from onnxshift.graph.build import Builder
from onnxshift.graph.read import input_at, is_op, producer, sole_consumer
from onnxshift.rewrite.quantized.rounding import DEQUANTIZE, QUANTIZE

# Its optimizer copies a rounding across these, or removes them.
CARRIERS = (
    "Cast", "Dropout", "Flatten", "Identity", "MaxPool", "Pad", "Reshape", "Slice", "Squeeze", "Transpose",
    "Unsqueeze",
)  # fmt: skip
_STATES_ITS_TYPE = 21  # the first opset whose QuantizeLinear has `output_dtype`


def shield(reader: ir.Node, index: int, before: ir.Node) -> None:
    """None of the optimizer's passes looks through a Sum of one tensor, or removes it."""
    reader.replace_input_with(index, Builder(before).op("Sum", reader.inputs[index]))


def shield_signed(model: ir.Model, nodes: Iterable[ir.Node]) -> None:
    """Parts these nodes from each int8 rounding that the runtime would copy across them.

    Its copy states the type int8, and a later pass gives it a uint8 zero point, so the file fails to load.
    """
    if model.opset_imports.get("", 0) < _STATES_ITS_TYPE:
        return
    for node in [node for node in nodes if is_op(node, *CARRIERS)]:
        source, y = producer(node.inputs[0], DEQUANTIZE), node.outputs[0]
        if source is not None and is_op(sole_consumer(y), QUANTIZE):
            continue
        if source is not None and _is_signed(input_at(source, 0)):
            shield(node, 0, node)
        for reader in y.consumers():
            if is_op(reader, QUANTIZE) and _is_signed(reader.outputs[0]):
                shield(reader, 0, reader)


def _is_signed(value: ir.Value | None) -> bool:
    return value is not None and value.dtype == ir.DataType.INT8
