"""Finds what a model says about an image: class scores, or a map."""

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxshift.analysis._geometry import Grid, Shapes
from onnxshift.analysis._network import Network, ancestors
from onnxshift.errors import OnnxShiftError
from onnxshift.graph.read import producer

_ACTIVATIONS = ("Softmax", "Sigmoid")
_CHOICES = ("ArgMax", "TopK")
_COPIES = ("Cast", "DequantizeLinear", "Flatten", "Identity", "QuantizeLinear", "Reshape", "Squeeze")


@dataclass(frozen=True)
class Map:
    """An output with a value for each cell of a grid."""

    name: str
    value: ir.Value
    grid: Grid


@dataclass(frozen=True)
class Scores:
    """A classifier's output. `value` comes before its `activation`, so that every export measures alike."""

    name: str
    value: ir.Value
    activation: str | None
    classes: int

    def logits(self, results: list[np.ndarray]) -> np.ndarray:
        """`[results, classes]`. One score stands for two classes."""
        scores = np.array([result.ravel()[: self.classes] for result in results], np.float64)
        is_single = self.classes == 1
        if self.activation is None and ((scores >= 0) & (scores <= 1)).all():
            shares = np.hstack([1 - scores, scores]) if is_single else scores
            if np.allclose(shares.sum(1), 1, atol=0.01):  # A softmax that is spelled some other way.
                return np.log(np.maximum(shares, np.finfo(np.float32).tiny))
        return np.hstack([0 * scores, scores]) if is_single else scores

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        if self.activation == "Sigmoid" and self.classes > 1:
            return (1 + np.tanh(logits / 2)) / 2
        powers = np.exp(logits - logits.max(1, keepdims=True))
        return powers / powers.sum(1, keepdims=True)


def find_output(
    network: Network, grids: dict[ir.Value, Grid], shapes: Shapes, name: str | None = None
) -> Map | Scores | None:
    """The output of that name, or else the first that is class scores or a map."""
    outputs = list(network.model.graph.outputs)
    if name is not None and not (outputs := [value for value in outputs if value.name == name]):
        raise OnnxShiftError(f"{network.name} has no output {name!r}: {network.describe_outputs()}")
    outputs.sort(key=_is_integer)  # Labels tell less than the scores beside them.
    for value in outputs:
        if value in grids:
            return Map(str(value.name), value, grids[value])
        source, activation = _before_activation(value)
        classes = _count_classes(shapes.get(source), network.batch)
        if classes and not _is_integer(source) and not _lists_detections(source):
            return Scores(str(value.name), source, activation, classes)
    return None


def _before_activation(value: ir.Value) -> tuple[ir.Value, str | None]:
    """Looks back through a softmax or sigmoid, a choice of the top classes, and rounding to 8 bits."""
    found = value
    while (node := producer(value, *_ACTIVATIONS, *_CHOICES, *_COPIES)) and node.inputs[0] is not None:
        value = node.inputs[0]
        if node.op_type in _ACTIVATIONS:
            return value, node.op_type
        if node.op_type in _CHOICES or (node.op_type == "QuantizeLinear" and found is node.outputs[0]):
            found = value
    return found, None


def _count_classes(shape: tuple[int, ...] | None, batch: int) -> int:
    """0 unless the shape holds one row of scores for each image."""
    if shape is None or not (shape[:1] == (batch,) or (batch == 1 and len(shape) <= 1)):
        return 0
    classes = math.prod(shape) // batch
    return classes if classes in (1, *shape) else 0


def _is_integer(value: ir.Value) -> bool:
    return isinstance(value.type, ir.TensorType) and not value.type.dtype.is_floating_point()


def _lists_detections(value: ir.Value) -> bool:
    return any(node.op_type in ("NonMaxSuppression", "NonZero") for node in ancestors(value))
