"""The RoI ops, as our own nodes with no bodies and as mmcv's."""

import numpy as np

from tests.graphs.builder import Builder, Shape
from tests.graphs.patterns.layers import conv, epilogue, require


def roi_pool(g: Builder, x: str) -> str:
    pooled, scale, ratio = g.per_axis(1, 2, 3), g.pick(1.0, 0.5), g.pick(0, 1, 2)
    inputs = x, *_boxes(g, x, scale, [2, *pooled])
    if g.chance(0.5):
        sizes = {"pooled_height": pooled[0], "pooled_width": pooled[1], "sampling_ratio": float(ratio)}
        y = g.op("MMCVDeformRoIPool", *inputs, domain="mmcv", spatial_scale=scale, gamma=0.1, **sizes)
    else:
        sizes = {"pooled_shape": pooled, "sampling_ratio": ratio}
        y = g.op("DeformRoIPool", *inputs, domain="ai.onnxshift", spatial_scale=scale, **sizes)
    return epilogue(g, y)


def position_sensitive_pool(g: Builder, x: str) -> str:
    pooled, classes = g.per_axis(1, 2, 3), g.pick(1, 2)
    boxes = _boxes(g, x, 1, [2 * classes, *g.per_axis(1, 2)])
    scores = conv(g, x, 2 * pooled[0] * pooled[1], [1, 1])
    sizes = {"pooled_shape": pooled, "sampling_ratio": g.pick(1, 2)}
    return g.op("DeformPSRoIPool", scores, *boxes, domain="ai.onnxshift", **sizes)


def _boxes(g: Builder, x: str, scale: float, offset_shape: list[int]) -> tuple[str, str | None]:
    require(g.rank == 2)
    batch, _, *sizes = g.shapes(x)[0]

    def draw(shape: Shape) -> np.ndarray:
        corners = np.sort(g.arrays.uniform(-1, max(sizes) + 1, (shape[0], 2, 2)), axis=1) / scale
        return np.column_stack([g.arrays.integers(batch, size=shape[0]), corners.reshape(-1, 4)]).astype(
            g.dtype
        )

    counts = g.pick(1, 3), g.pick(2, 3)
    rois = g.input(draw, [(count, 5) for count in counts])
    return rois, g.input(g.pixels, [(count, *offset_shape) for count in counts]) if g.chance(0.7) else None
