"""A quantized depthwise convolution that is a blur, its padding and a dense MaxPool: a QuantizedBlurPool.

It reads the QDQ form and the QOperator form. The file's own integers go into the node, so its sums are those
of the runtime's kernel, and only the last rounding may differ.
"""

import contextlib
import dataclasses
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxshift.errors import Declined
from onnxshift.graph.build import Builder
from onnxshift.graph.constants import require_constant
from onnxshift.graph.edit import replace_value
from onnxshift.graph.read import attribute, input_at, is_op, producer, sole_consumer, static_dim, static_shape
from onnxshift.graph.window import Padding, read_pad, read_window
from onnxshift.rewrite import filters
from onnxshift.rewrite.blur import read_max
from onnxshift.rewrite.depthwise import RESEMBLANCE
from onnxshift.rewrite.fold import read_activation
from onnxshift.rewrite.journal import Journal, rewrite_each
from onnxshift.rewrite.limits import declining
from onnxshift.rewrite.quantized.placing import add_node, transposed
from onnxshift.rewrite.quantized.rounding import (
    DEQUANTIZE,
    QUANTIZE,
    Filters,
    Rounding,
    read_bias,
    read_filters,
    read_rounding,
)
from onnxshift.spec import SPECS


@dataclass(frozen=True)
class _Layer:
    """A convolution on integers, in either form. In the QDQ form, `x` is float."""

    x: ir.Value
    x_rounding: Rounding
    bias: np.ndarray | None
    y: ir.Value
    y_rounding: Rounding
    after: tuple[ir.Node, ...] = ()


@dataclass(frozen=True)
class _Input:
    """What a blur reads once the nodes in `absorbed` are part of it."""

    x: ir.Value
    is_integer: bool
    padding: Padding
    max_stage: dict[str, list[int]] = field(default_factory=dict)
    absorbed: tuple[ir.Node, ...] = ()


def apply(model: ir.Model, journal: Journal) -> None:
    """Rewrites each 2-D blur whose input, filter and output the file has quantized."""
    rewrite_each(model, journal, _rewrite, "Conv", "QLinearConv")


def _rewrite(conv: ir.Node, journal: Journal) -> None:
    if (weights := _blur_filters(conv)) is None:
        return
    window = read_window(conv, weights.integers.shape[2:])
    if window.rank != 2:
        raise Declined("it is quantized, and not 2-D")
    if max(window.dilations) > 1:
        raise Declined("the filter is dilated")
    layer = _read_operator(conv, weights) if conv.op_type == "QLinearConv" else _read_qdq(conv)
    own = Padding("zero", np.reshape(window.pads, (2, 2)))
    source = _read_input(layer, own)
    x, padding, max_stage = source.x, source.padding, source.max_stage
    if window.pads_by_size and (padding is not own or np.greater(window.strides, window.kernel).any()):
        raise Declined("SAME padding follows another padding, or has a stride that exceeds the filter")
    attributes = {
        "kernel_shape": window.kernel,
        "strides": window.strides,
        "pads": padding.sides.ravel().tolist(),
        "auto_pad": window.same if window.pads_by_size else "NOTSET",
        "border": padding.border,
        **max_stage,
        **(read_activation(layer.after[0]) or {} if layer.after else {}),
        **layer.x_rounding.attributes("x"),
        **layer.y_rounding.attributes("y"),
    }
    op_type, dtype = "QuantizedMaxBlurPool" if max_stage else "QuantizedBlurPool", layer.x_rounding.dtype
    if layer.y_rounding.dtype != dtype:
        raise Declined("its input and its output have different integer types")
    channels = len(weights.integers)
    bias = layer.bias.astype(np.float32) if layer.bias is not None and layer.bias.any() else None
    # A scale for each channel tells their number where no shape does.
    operands = [_shared(weights.integers), weights.scale, bias, None]
    if weights.zero_point.any():
        operands[3] = _shared(weights.zero_point)
    with declining():
        shape = static_dim(x, 0), static_dim(x, 2), static_dim(x, 3), channels
        shapes = (None if each is None else each.shape for each in operands)
        SPECS[op_type].create(attributes, 2).output_shape(shape, *shapes)

    last = (conv, *layer.after)[-1]
    x = x if source.is_integer else layer.x_rounding.quantize(Builder(last), x)
    x.dtype = dtype
    node = add_node(conv, op_type, [transposed(last, x, True), *operands], attributes, dtype, last)
    replace_value(layer.y, transposed(last, node.outputs[0], False))
    replaced = *source.absorbed, conv, *layer.after
    journal.fuse(node, *(each.op_type for each in replaced if not _only_rounds(each)))


def _blur_filters(conv: ir.Node) -> Filters | None:
    """The quantized filters of a depthwise layer that has about a blur's filter, or its border."""
    node, at = (conv, 3) if conv.op_type == "QLinearConv" else (producer(input_at(conv, 1), DEQUANTIZE), 0)
    shape = (node and static_shape(input_at(node, at))) or ()
    if node is None or shape[:2] != (attribute(conv, "group", 1), 1) or set(shape[2:]) <= {1}:
        return None
    with contextlib.suppress(Declined):
        weights, x = read_filters(node, at), conv.inputs[0]
        while rounder := producer(x, QUANTIZE, DEQUANTIZE):
            x = rounder.inputs[0]
        has_border = (pad := producer(x, "Pad")) and attribute(pad, "mode", "constant") != "constant"
        return weights if has_border or _is_one_filter(weights.real[:, 0]) else None
    return None


def _is_one_filter(weights: np.ndarray) -> bool:
    """Under one scale for all, a faint channel is rounded coarsely. So they are judged together."""
    rows = weights.reshape(len(weights), -1)
    rest = np.linalg.svd(rows, compute_uv=False)[1:]
    strongest = weights[np.abs(rows).sum(axis=1).argmax()]
    is_shared = np.linalg.norm(rest) <= RESEMBLANCE * np.linalg.norm(rows)
    return bool(is_shared) and filters.factor(strongest[None], RESEMBLANCE) is not None


def _read_operator(conv: ir.Node, weights: Filters) -> _Layer:
    x, rounding, bias = conv.inputs[0], read_rounding(conv, 1), None
    if input_at(conv, 8) is not None:
        bias = require_constant(conv.inputs[8], "the bias")
        if bias.shape != weights.scale.shape:
            raise Declined("the bias does not have one value a channel")
        bias = bias.astype(np.float64) * weights.scale * rounding.scale
    assert x is not None
    return _Layer(x, rounding, bias, conv.outputs[0], read_rounding(conv, 6))


def _read_qdq(conv: ir.Node) -> _Layer:
    x = source = conv.inputs[0]
    while pad := producer(source, "Pad"):
        source = pad.inputs[0]
    after = [sole_consumer(conv.outputs[0])]
    if after[0] is not None and after[0].inputs[0] is conv.outputs[0] and read_activation(after[0]):
        after.append(sole_consumer(after[0].outputs[0]))
    first, last = producer(source, DEQUANTIZE), after[-1]
    if x is None or first is None or last is None or not is_op(last, QUANTIZE):
        raise Declined("its filter is quantized, and its input or its output is not")
    bias = None if (given := input_at(conv, 2)) is None else read_bias(given)
    return _Layer(
        x, read_rounding(first), bias, last.outputs[0], read_rounding(last), tuple(filter(None, after))
    )


def _read_input(layer: _Layer, padding: Padding) -> _Input:
    """Walks up through Pads, as far as a MaxPool, for as long as the integers keep their meaning.

    Rounding commutes with both, so those in front of a QuantizeLinear are taken too.
    """
    here = _Input(layer.x, is_integer=not layer.after, padding=padding)
    found, is_shared = here if here.is_integer else None, False
    while (node := here.x.producer()) is not None and (operand := input_at(node, 0)) is not None:
        is_shared = is_shared or sole_consumer(here.x) is None
        step: dict[str, Any]
        try:
            if _only_rounds(node) and read_rounding(node) == layer.x_rounding:
                step = {"is_integer": node.op_type == DEQUANTIZE}
            elif is_op(node, "Pad") and not here.max_stage:
                zero = layer.x_rounding.zero_point if here.is_integer else 0
                step = {"padding": here.padding.after(read_pad(node, [2, 3], zero))}
            # A max that another node reads too would be computed twice.
            elif (
                is_op(node, "MaxPool") and not (here.max_stage or is_shared) and (stage := read_max(node, 2))
            ):
                step = {"max_stage": stage}
            else:
                break
        except Declined:
            if found is None:
                raise
            break
        here = dataclasses.replace(here, x=operand, absorbed=(node, *here.absorbed), **step)
        if here.is_integer or (found and not is_shared and not _only_rounds(node)):
            found = here
    assert found is not None
    return found


def _only_rounds(node: ir.Node) -> bool:
    return is_op(node, QUANTIZE, DEQUANTIZE)


def _shared(rows: np.ndarray) -> np.ndarray:
    """One row, where it serves every channel."""
    return rows[:1] if (rows == rows[0]).all() else rows
