"""`offsets` on layers of deformable attention whose points are known."""

import numpy as np
import onnx
import pytest

from onnxshift import OnnxShiftError, analysis, models

Image = pytest.importorskip("PIL.Image")

# Two queries, two heads, and a point on each of two levels.
REFERENCE = np.float32([[0.25, 0.5], [0.75, 0.25]]).reshape(1, 2, 1, 1, 2)
MOVES = np.float32([[[[1, 0], [0, 1]], [[-2, 1], [9, 0]]], [[[0, 0]] * 2] * 2])[None]
SHARES = np.float32([[[0.75, 0.25], [0.5, 0.5]], [[1, 1e-9], [1, 1e-9]]])[None]


@pytest.fixture
def image(tmp_path):
    Image.fromarray(np.zeros((80, 160, 3), np.uint8)).save(path := tmp_path / "image.png")
    return path


def decoder():
    """Its logits depend on `pixel_mask`, and are right only if that is all ones."""
    model = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["": 19, "ai.onnxshift": 1]>
        g (float[1,3,20,40] x, int64[N,H,W] pixel_mask) => (float[1,2,60] y) {
            value = Reshape(x, by_head)
            mask = Cast<to=1>(pixel_mask) mean = ReduceMean(mask) gated = Mul(logits, mean)
            y = ai.onnxshift.DeformAttention<softmax=1>(value, levels, moves, gated, "", reference, scale)
        }""")
    model.graph.node[-1].name = "$cross^$"
    constants = {
        "by_head": np.array([1, 40, 2, 30]),
        "levels": np.array([[4, 8], [2, 4]]),
        "moves": MOVES,
        "logits": np.log(SHARES),
        "reference": REFERENCE,
        "scale": 1 / np.float32([[8, 4], [4, 2]]).reshape(1, 1, 1, 2, 2),
    }
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in constants.items())
    return model


def test_a_querys_points_are_in_the_images_own_pixels(image):
    report = analysis.offsets(decoder(), image, positions=[(30, 50)])
    (query,), (layer,) = report.queries, report.attention
    assert (query.query, query.levels.tolist(), query.heads.tolist()) == (0, [0, 1, 0, 1], [0, 0, 1, 1])
    np.testing.assert_allclose(query.position, [39.5, 39.5])
    # A cell is 20 pixels wide on the first level, and 40 on the second.
    np.testing.assert_allclose(query.points - query.position, [[20, 0], [0, 40], [-40, 20], [360, 0]])
    np.testing.assert_allclose(query.weights, SHARES[0, 0].ravel(), rtol=1e-6)
    assert (layer.name, layer.queries, layer.heads, layer.points) == ("$cross^$", 2, 2, [1, 1])
    assert layer.level_weights == pytest.approx([3.25 / 4, 0.75 / 4])
    assert layer.outside == pytest.approx(0.5 / 4)
    assert layer.reach == pytest.approx((0.75 * 20 + 0.25 * 40 + 0.5 * np.hypot(40, 20)) / 3.5)

    panels = analysis.plot_offsets(report).axes
    assert len(panels) == 2
    for level, axes in enumerate(panels):
        np.testing.assert_allclose(axes.collections[0].get_offsets(), query.points[query.levels == level])
    larger, smaller = panels[0].collections[0].get_sizes()
    assert larger > smaller


def test_an_encoders_query_is_the_nearest_pixel_of_its_largest_level(image):
    """The position is the very centre of a pixel of the second level."""
    model = models.deformable_attention((1, 3, 8, 16), levels=2, heads=1, fused=True)
    (query,) = analysis.offsets(model, image, positions=[(49.6, 29.6)]).queries
    assert query.query == 3 * 16 + 5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"queries": [2]}, "query from 0 to 1, got 2"),
        ({"group": -1}, "head from 0 to 1, got -1"),
        ({"depth": 2}, "one layer at a time"),
        ({"layer": 1}, "no deformable layer 1"),
    ],
)
def test_refusals(image, options, message):
    with pytest.raises(OnnxShiftError, match=message):
        analysis.offsets(decoder(), image, **options)


def test_a_convolution_has_no_queries(image):
    with pytest.raises(OnnxShiftError, match="no deformable attention"):
        analysis.offsets(models.deformable_block((1, 3, 8, 8), 2, fused=True), image, queries=[0])
