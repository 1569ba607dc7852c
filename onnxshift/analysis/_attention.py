"""Where deformable attention samples, and with what weights."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxshift.errors import OnnxShiftError
from onnxshift.graph.read import label
from onnxshift.opset import read_spec
from onnxshift.reference import attention_points
from onnxshift.samples.images import Box


@dataclass(frozen=True)
class AttentionLayer:
    """`levels` holds each level's height and width, and `level_weights` its share of all the weight.

    `reach` is the weighted mean distance from a query to its points, in pixels of the image. `outside` is the
    share of the weight on points that read no pixel.
    """

    name: str
    queries: int
    heads: int
    points: list[int]
    levels: list[list[int]]
    level_weights: list[float]
    reach: float
    outside: float


@dataclass(frozen=True, eq=False)
class QuerySamples:
    """What one query of the layer with index `layer` reads. The arrays have a row for each point.

    `position` and `points` are `(x, y)` in the image's pixels.
    """

    layer: int
    query: int
    position: np.ndarray
    points: np.ndarray
    weights: np.ndarray
    levels: np.ndarray
    heads: np.ndarray


def probed(node: ir.Node) -> list[Any]:
    """The inputs that `Attention` needs: the levels' sizes, locations, weights, reference and scale."""
    return [node.inputs[index] for index in (1, 2, 3, 5, 6)]


class Attention:
    """One DeformAttention's points on one image. Each level is taken to cover all that the model sees."""

    def __init__(self, node: ir.Node, arrays: dict[ir.Value, np.ndarray], box: Box) -> None:
        self.node = node
        spec: Any = read_spec(node)
        self.sizes, *given = (arrays[value] for value in probed(node))
        first: list[Any] = [array[0] if array.ndim > 1 else None for array in given]
        with np.errstate(all="ignore"):
            self.levels, cells, self.weights = attention_points(spec, self.sizes, *first)
        sides = self.sizes[self.levels, ::-1]
        self.is_inside = np.asarray(((cells > -1) & (cells < sides)).all(-1))
        corner, extent = np.array(box[:2]) - 0.5, np.subtract(box[2:], box[:2])
        self.points = corner + (cells + 0.5) / sides * extent
        self.positions = corner + self._anchors(spec, first[2], (cells + 0.5) / sides) * extent

    @property
    def is_encoder(self) -> bool:
        return bool(len(self.weights) == self.sizes.prod(axis=1).sum())

    def _anchors(self, spec: Any, reference: np.ndarray | None, points: np.ndarray) -> np.ndarray:
        """Where each query is, from 0 to 1: its reference point, its pixel, or the median of its points."""
        if reference is not None and len(reference) == len(points):
            mean = reference.mean(axis=(1, 2), dtype=np.float64)
            return (mean + 1) / 2 if spec.coordinates == "grid" else mean
        if self.is_encoder:
            return np.concatenate([(np.indices(s).reshape(2, -1).T + 0.5) / s for s in self.sizes])[:, ::-1]
        return np.median(np.nan_to_num(points, nan=0.5), axis=(1, 2))

    def summary(self) -> AttentionLayer:
        shares = np.abs(np.nan_to_num(self.weights, posinf=0, neginf=0))
        shares /= shares.sum() or 1
        moves = np.where(self.is_inside[..., None], self.points - self.positions[:, None, None], 0)
        inside = shares[self.is_inside].sum()
        return AttentionLayer(
            name=label(self.node),
            queries=len(shares),
            heads=shares.shape[1],
            points=np.bincount(self.levels).tolist(),
            levels=self.sizes.tolist(),
            level_weights=np.bincount(self.levels, shares.sum(axis=(0, 1))).tolist(),
            reach=float((shares * np.hypot(moves[..., 0], moves[..., 1])).sum() / (inside or 1)),
            outside=float(shares[~self.is_inside].sum()),
        )

    def nearest(self, x: float, y: float) -> int:
        """In an encoder, the choice is among the pixels of the largest level."""
        distances = np.nan_to_num(np.hypot(*(self.positions - (x, y)).T), nan=np.inf)
        if self.is_encoder:
            areas = self.sizes.prod(axis=1)
            distances[np.repeat(areas, areas) < areas.max()] = np.inf
        return int(distances.argmin())

    def samples(self, layer: int, query: int, head: int | None) -> QuerySamples:
        queries, heads, _ = self.weights.shape
        if not 0 <= query < queries:
            raise OnnxShiftError(f"expected a query from 0 to {queries - 1}, got {query}")
        if head is not None and not 0 <= head < heads:
            raise OnnxShiftError(f"expected a head from 0 to {heads - 1}, got {head}")
        of_head, of_point = map(np.asarray, np.indices(self.weights.shape[1:]))
        kept = np.isfinite(self.points[query]).all(-1) & (head is None or of_head == head)
        points, weights = self.points[query][kept], self.weights[query][kept]
        levels = self.levels[of_point[kept]]
        return QuerySamples(layer, query, self.positions[query], points, weights, levels, of_head[kept])
