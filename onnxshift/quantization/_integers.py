"""Turns the layers that the runtime's quantizer has no form for into our integer nodes."""

import contextlib
import dataclasses
import functools
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxshift import opset
from onnxshift.errors import Declined
from onnxshift.graph.constants import constant, require_constant
from onnxshift.graph.edit import replace_value, set_attributes
from onnxshift.graph.read import attribute, input_at, sole_consumer, static_dim
from onnxshift.graph.window import read_window
from onnxshift.opset import present
from onnxshift.rewrite.limits import declining
from onnxshift.rewrite.quantized.placing import add_node, transposed
from onnxshift.rewrite.quantized.rounding import Rounding, read_rounding
from onnxshift.spec import SPECS
from onnxshift.spec.quantized import MAX_DEPTH

Range = tuple[float, float]
_LARGEST = 127


def has_integer_form(node: ir.Node) -> bool:
    """Takes a Conv, or a blur or a DeformConv of ours."""
    with contextlib.suppress(Declined), declining():
        spec: Any = SPECS[_op_type(node)].create(_attributes(node), 2)
        weights = None if "Blur" in node.op_type else require_constant(node.inputs[1], "W")
        return spec.rank == 2 and (weights is None or (weights.ndim == 4 and weights[0].size <= MAX_DEPTH))
    return False


def state_pads(conv: ir.Node) -> None:
    """SAME padding follows from the input's size, which the runtime's quantizer does not hand on."""
    set_attributes(conv, pads=_pads(conv), auto_pad="NOTSET")


def convert(node: ir.Node, samples: Range | None) -> None:
    """Replaces a node that reads a DequantizeLinear. Unless it is a Conv, it feeds a QuantizeLinear alone.

    `samples` is the range of a DeformConv's samples, where that is not the range of its input.
    """
    before: Any = node.inputs[0] and node.inputs[0].producer()
    x_rounding, y, dtype = read_rounding(before), node.outputs[0], ir.DataType.FLOAT
    attributes = _attributes(node) | x_rounding.attributes("x")
    if node.op_type != "Conv":
        after: Any = sole_consumer(y)
        y, dtype = after.outputs[0], x_rounding.dtype
        attributes |= read_rounding(after).attributes("y")
    is_last = attribute(node, "channels_last", 0)

    def image(value: ir.Value | None) -> ir.Value | None:
        return value if value is None or is_last else transposed(node, value, to_last=True)

    operands: list[Any] = [image(before.inputs[0])]
    if node.op_type == "DeformConv":
        attributes |= _sample_rounding(x_rounding, samples).attributes("sample")
        weights = opset.quantize_weights(require_constant(node.inputs[1], "W"))
        offset, bias, mask = map(present, node.inputs[2:])
        operands += [*weights, image(offset), bias, image(mask)]
    elif node.op_type == "Conv":
        operands += [*opset.quantize_weights(require_constant(node.inputs[1], "W")), input_at(node, 2)]
    else:
        operands += [*_round_blur(node), present(input_at(node, 2))]
    result = add_node(node, _op_type(node), operands, attributes, dtype).outputs[0]
    replace_value(y, result if is_last else transposed(node, result, to_last=False))


def _op_type(node: ir.Node) -> str:
    return "QuantizedConvToFloat" if node.op_type == "Conv" else f"Quantized{node.op_type}"


def _attributes(node: ir.Node) -> dict[str, Any]:
    """Those that the integer op shares with the float one."""
    if node.op_type != "Conv":
        names = {field.name for field in dataclasses.fields(SPECS[_op_type(node)])}
        return {name: value for name, value in opset.written(opset.read_spec(node)).items() if name in names}
    window = read_window(node)
    geometry = {"strides": window.strides, "dilations": window.dilations, "pads": _pads(node)}
    return geometry | {"group": attribute(node, "group", 1)}


def _pads(conv: ir.Node) -> list[int]:
    window = read_window(conv)
    sizes: list[Any] = [static_dim(conv.inputs[0], 2 + axis) for axis in range(window.rank)]
    if window.pads_by_size and None in sizes:
        raise Declined("its padding depends on the input's size")
    return window.pads_for(sizes)


def _round_blur(node: ir.Node) -> tuple[np.ndarray, np.ndarray]:
    """Of all the scales for the filter, takes the one that fits best. A binomial one of 6 taps is exact."""
    spec: Any = opset.read_spec(node)
    taps = functools.reduce(np.multiply.outer, spec.axis_taps)
    steps = (np.abs(taps).max() or 1) / np.arange(1, _LARGEST + 1).reshape(-1, 1, 1)
    candidates = np.rint(taps / steps)
    best = np.abs(candidates * steps - taps).sum(axis=(1, 2)).round(6).argmin()
    integers, step = candidates[best].astype(np.int8)[None, None], steps[best].ravel()
    if (gains := constant(present(input_at(node, 1)))) is None:
        return integers, step.astype(np.float32)
    if (gains <= 0).any():  # Other runtimes take only positive scales.
        integers = integers * np.sign(gains).astype(np.int8).reshape(-1, 1, 1, 1)
    return integers, (step * np.where(gains == 0, 1, np.abs(gains))).astype(np.float32)


def _sample_rounding(x: Rounding, samples: Range | None) -> Rounding:
    if samples is None:
        return x
    low, high = min(samples[0], 0), max(samples[1], 0)
    if (scale := float(np.float32((high - low) / 255))) < np.finfo(np.float32).tiny:
        return x
    return Rounding(scale, round(-low / scale), x.dtype)
