"""Finds what a model says about an image: class scores, or a map."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxshift.analysis._geometry import WINDOWS, Grid, Shapes
from onnxshift.analysis._meaning import before_activation, count_classes, holds_classes, is_integer
from onnxshift.analysis._network import Network
from onnxshift.errors import OnnxShiftError
from onnxshift.graph.selection import after_selection


@dataclass(frozen=True)
class Map:
    """An output with a value for each cell of a grid."""

    name: str
    value: ir.Value
    grid: Grid


@dataclass(frozen=True)
class Scores:
    """A classifier's output, or an embedding.

    `value` comes before its `activation`, so that every export measures alike.
    """

    name: str
    value: ir.Value
    activation: str | None
    classes: int
    is_classifier: bool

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
    outputs.sort(key=is_integer)  # Labels tell less than the scores beside them.
    listed = after_selection(network.model.graph)
    for value in outputs:
        if value in grids:
            return Map(str(value.name), value, grids[value])
        source, activation = before_activation(value)
        classes = count_classes(shapes.get(source), network.batch)
        if classes and not is_integer(source) and source.producer() not in listed:
            return Scores(str(value.name), source, activation, classes, holds_classes(value, classes))
    return None


def last_feature_map(network: Network, grids: dict[ir.Value, Grid]) -> Map | None:
    """The last convolution's or pool's result that has room for a shift in both directions."""
    for node in reversed(network.model.graph):
        if node.op_type in WINDOWS and (grid := grids.get(node.outputs[0])) and grid.size.min() > 1:
            return Map(str(node.outputs[0].name), node.outputs[0], grid)
    return None
