"""Folds the batch norm, per-channel arithmetic and activation that follow one of our ops into it."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxshift.errors import Declined
from onnxshift.graph.constants import constant, require_constant
from onnxshift.graph.edit import replace_value, set_attributes, set_input
from onnxshift.graph.read import attribute, dtype_of, input_at, is_op, sole_consumer, static_dim
from onnxshift.opset import present
from onnxshift.rewrite.journal import Journal, rewrite_each
from onnxshift.spec import DOMAIN

# In a blur's `meta`: its channel count, which the shapes around it may not give.
CHANNELS = "onnxshift.channels"
AFFINE_OPS = ("Add", "BatchNormalization", "Div", "Identity", "Mul", "Sub")
ACTIVATIONS = ("Clip", "LeakyRelu", "Relu")


@dataclass(frozen=True)
class Affine:
    """`y * scale + shift`, with one float64 value of each a channel."""

    scale: np.ndarray
    shift: np.ndarray

    @classmethod
    def identity(cls, channels: int) -> "Affine":
        return cls(np.ones(channels), np.zeros(channels))

    def then(self, node: ir.Node, y: ir.Value, axis: int, rank: int) -> "Affine | None":
        """Appends `node`, which reads `y`; None if it does not scale and shift the channels on `axis`."""
        with np.errstate(all="ignore"):
            step = _read_affine(node, y, len(self.scale), axis, rank)
            return None if step is None else Affine(self.scale * step[0], self.shift * step[0] + step[1])

    def fold_into(self, node: ir.Node, weight_at: int, bias_at: int, dtype: ir.DataType) -> None:
        """Updates the two inputs of `node`. An absent weight counts as ones, and an absent bias as zeros."""
        weight, bias = (present(input_at(node, index)) for index in (weight_at, bias_at))
        scales = (self.scale != 1).any()
        updates = {}
        with np.errstate(all="ignore"):
            if scales:
                old = np.ones(len(self.scale)) if weight is None else require_constant(weight, "the weight")
                updates[weight_at] = _scaled(old, self.scale, dtype)
            if self.shift.any() or (scales and bias is not None):
                old = np.zeros(len(self.scale)) if bias is None else require_constant(bias, "the bias")
                if old.shape != self.scale.shape:
                    raise Declined("the bias does not have one value a channel")
                updates[bias_at] = (old * self.scale + self.shift).astype(dtype.numpy())
        if not all(np.isfinite(array).all() for array in updates.values()):
            raise Declined("the folded weights would not be finite")
        for index, array in updates.items():
            set_input(node, index, array)


def apply(model: ir.Model, journal: Journal) -> None:
    """Extends each of our ops that has no activation yet."""
    rewrite_each(
        model,
        journal,
        _rewrite,
        "BlurPool",
        "MaxBlurPool",
        "BlurUpsample",
        "DeformConv",
        "Conv3x3",
        domain=DOMAIN,
    )


def read_activation(node: ir.Node) -> dict[str, Any] | None:
    """Returns our attributes for an activation node, or None."""
    if not is_op(node, *ACTIVATIONS):
        return None
    if node.op_type == "Relu":
        return {"activation": "relu"}
    if node.op_type == "LeakyRelu":
        return {"activation": "leaky_relu", "alpha": attribute(node, "alpha", 0.01)}
    bounds = []
    for index, name, default in ((1, "min", -math.inf), (2, "max", math.inf)):
        given = input_at(node, index)
        bound = np.array(attribute(node, name, default)) if given is None else constant(given)
        # Attributes are float32, which a float64 bound may not fit. NaN fails the comparison too.
        with np.errstate(over="ignore"):
            if bound is None or bound.size != 1 or float(bound.astype(np.float32).item()) != bound.item():
                return None
        bounds.append(bound.item())
    return {"activation": "clip", "alpha": bounds[0], "beta": bounds[1]}


def _rewrite(node: ir.Node, journal: Journal) -> None:
    if attribute(node, "activation", "none") != "none":
        return
    y = node.outputs[0]
    followers = _fold_affine(node, journal)
    last = followers[-1].outputs[0] if followers else y
    reader = sole_consumer(last)
    if reader is not None and (activation := read_activation(reader)):
        set_attributes(node, **activation)
        followers.append(reader)
    if followers:
        replace_value(followers[-1].outputs[0], y)
        journal.fuse(node, *(follower.op_type for follower in followers))


def _fold_affine(node: ir.Node, journal: Journal) -> list[ir.Node]:
    """Folds the longest run of affine nodes into the inputs of `node`. Returns them, still in the graph."""
    y = node.outputs[0]
    deformable, is_3x3 = node.op_type == "DeformConv", node.op_type == "Conv3x3"
    if is_3x3 and present(input_at(node, 3)):  # A scale would have to reach the addend too.
        return []
    rank = 4 if is_3x3 else len(attribute(node, "strides", ())) + 2
    axis = rank - 1 if attribute(node, "channels_last") else 1
    channels = static_dim(node.inputs[1], 0) if deformable or is_3x3 else static_dim(node.inputs[0], axis)
    channels = channels or node.meta.get(CHANNELS)
    dtype = dtype_of(node)
    if not channels or dtype is None or rank == 2:
        return []

    affine, followers = Affine.identity(channels), []
    while (reader := sole_consumer(y)) is not None:
        try:
            longer = affine.then(reader, y, axis, rank)
        except Declined as refusal:
            journal.decline(reader, str(refusal))
            break
        if longer is None:
            break
        affine, y = longer, reader.outputs[0]
        followers.append(reader)
    try:
        affine.fold_into(node, 1, 3 if deformable else 2, dtype)
    except Declined as refusal:
        journal.decline(followers[0], str(refusal))
        return []
    return followers


def _read_affine(node: ir.Node, y: ir.Value, channels: int, axis: int, rank: int) -> tuple[Any, Any] | None:
    if not is_op(node, *AFFINE_OPS):
        return None
    if node.op_type == "Identity":
        return 1, 0
    first = node.inputs[0] is y
    if node.op_type == "BatchNormalization":
        if attribute(node, "training_mode") or len(node.outputs) > 1:
            raise Declined("the batch norm is in training mode")
        if not first or axis != 1:
            return None
        arrays = [require_constant(value, "a batch norm parameter") for value in node.inputs[1:]]
        if [array.shape for array in arrays] != [(channels,)] * 4:
            return None
        gamma, beta, mean, variance = (array.astype(np.float64) for array in arrays)
        scale = gamma / np.sqrt(variance + attribute(node, "epsilon", 1e-5))
        return scale, beta - mean * scale

    operand = constant(input_at(node, int(first)))
    if operand is None or operand.ndim > rank:
        return None
    shape = (1,) * (rank - operand.ndim) + operand.shape
    if shape[axis] != operand.size or operand.size not in (1, channels):
        return None
    values = operand.astype(np.float64).ravel()
    if node.op_type == "Div":
        return (1 / values, 0) if first else None
    if node.op_type == "Sub":
        return (1, -values) if first else (-1, values)
    return (values, 0) if node.op_type == "Mul" else (1, values)


def _scaled(weight: np.ndarray, scale: np.ndarray, dtype: ir.DataType) -> np.ndarray:
    if weight.shape[:1] != scale.shape:
        raise Declined("the weight does not have one row a channel")
    wide = np.promote_types(dtype.numpy(), np.float32)
    exact = weight.reshape(len(scale), -1).astype(wide, copy=False) * scale.astype(wide)[:, None]
    rounded = exact.astype(dtype.numpy(), copy=False)
    if dtype == ir.DataType.FLOAT16 and np.linalg.norm(rounded - exact) > 1e-3 * np.linalg.norm(exact):
        raise Declined("the folded weights would not fit float16")
    return rounded.reshape(weight.shape)
