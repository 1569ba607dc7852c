"""The RoI ops against other implementations, worked values, and what docs/roi-ops.md promises."""

import math
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnxshift import OnnxShiftError, models, opset
from onnxshift.measure.error import relative_error
from tests.forms import FORMS, case_of, kernel, run, session

OPS = ("DeformRoIPool", "DeformPSRoIPool")
every_form = pytest.mark.parametrize("form", FORMS.values(), ids=list(FORMS))
both_ops = pytest.mark.parametrize("op_type", OPS)
seeded = settings(max_examples=40, derandomize=True, deadline=None, database=None)


def random_boxes(rng, shape, count, scale):
    """Some reach past the map."""
    corners = np.sort(rng.uniform(-0.3, 1.3, (count, 2, 2)), axis=1) * shape[:1:-1] / scale
    return np.column_stack([rng.integers(shape[0], size=count), corners.reshape(-1, 4)])


def roi_align(x, rois, pooled, scale, ratio):
    kind = "float" if x.dtype == np.float32 else "double"
    model = onnx.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["": 19]>
        align ({kind}[N, C, H, W] x, {kind}[R, 4] boxes, int64[R] images) => (y) {{
            y = RoiAlign<output_height={pooled[0]}, output_width={pooled[1]}, spatial_scale={scale},
                         sampling_ratio={ratio}>(x, boxes, images)
        }}""")
    return run(model, {"x": x, "boxes": rois[:, 1:].copy(), "images": rois[:, 0].astype(np.int64)})


@seeded
@given(st.integers(0, 2**32), st.integers(0, 3), st.sampled_from([1.0, 0.25, 0.3]), st.booleans())
def test_without_offsets_it_is_roi_align(seed, ratio, scale, whole):
    rng = np.random.default_rng(seed)
    shape, pooled = (2, *rng.integers(1, 30, 3)), rng.integers(1, 8, 2).tolist()
    x = rng.standard_normal(shape, np.float32)
    rois = random_boxes(rng, shape, rng.integers(1, 30), scale).astype(np.float32)
    rois = np.round(rois) if whole else rois
    case = case_of("DeformRoIPool", x, rois, pooled_shape=pooled, spatial_scale=scale, sampling_ratio=ratio)
    expected = roi_align(x, rois, pooled, scale, ratio)
    assert relative_error(case.expected(), expected) < 1e-5
    assert relative_error(kernel(case), expected) < 1e-5


@every_form
@pytest.mark.parametrize("ratio", [0, 3])
def test_a_bin_is_that_of_roi_align_on_the_moved_box(form, ratio):
    rng = np.random.default_rng(ratio)
    x, offset = rng.normal(size=(2, 9, 11, 17)), rng.normal(size=(6, 2, 2, 3))
    rois = random_boxes(rng, x.shape, 6, 0.5)
    attributes = {"pooled_shape": [2, 3], "spatial_scale": 0.5, "sampling_ratio": ratio, "offset_scale": 0.25}
    y = form(case_of("DeformRoIPool", x, rois, offset, **attributes))
    for i, j in np.ndindex(2, 3):
        move = 0.25 * (rois[:, 3:] - rois[:, 1:3]) * offset[:, :, i, j]
        moved = rois + np.column_stack([np.zeros(6), move, move])
        assert relative_error(y[..., i, j], roi_align(x, moved, (2, 3), 0.5, ratio)[..., i, j]) < 1e-6


@every_form
def test_openvinos_saved_output(form):
    saved = np.load(next((Path(__file__).parent / "data" / "exports").glob("openvino_deformpsroi_*.npz")))
    inputs = (saved[f"in:{name}"] for name in ("x", "rois", "offset"))
    case = case_of("DeformPSRoIPool", *inputs, pooled_shape=[3, 3], spatial_scale=0.5, sampling_ratio=2)
    assert relative_error(form(case), saved["out:y"]) < 2e-6


@seeded
@given(st.integers(0, 2**32), st.integers(1, 4), st.sampled_from([1.0, 0.0625, 0.3]), st.sampled_from([0, 2]))
def test_against_openvino(seed, ratio, scale, sigma):
    openvino = pytest.importorskip("openvino")
    rng = np.random.default_rng(seed)
    bins, parts, classes, class_size = rng.integers(1, [8, 6, 4, 4]).tolist()
    shape = (2, classes * class_size * bins**2, *rng.integers(1, 30, 2))
    rois = random_boxes(rng, shape, 7, scale)
    rois[0, 1:] = rois[0, :0:-1]  # inverted
    arrays = (rng.normal(size=shape), rois, rng.normal(0, sigma, (7, 2 * classes, parts, parts)))
    inputs = [array.astype(np.float32) for array in arrays]
    x, boxes, offset = parameters = [openvino.opset1.parameter(array.shape, np.float32) for array in inputs]
    node = openvino.opset1.deformable_psroi_pooling(
        x, boxes, classes * class_size, scale, bins, "bilinear_deformable", ratio, ratio, 0.1, parts, offset
    )
    model = openvino.Model(node, parameters)
    expected = openvino.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(inputs)[0]
    attributes = {"pooled_shape": [bins] * 2, "spatial_scale": scale, "sampling_ratio": ratio}
    case = case_of("DeformPSRoIPool", *inputs, **attributes)
    assert relative_error(case.expected(), expected) < 1e-5
    assert relative_error(kernel(case), expected) < 1e-5


@every_form
def test_worked_score_maps_and_parts(form):
    """Plane c holds 100 c + x. Bins start at x = 0.5, 1.5, 2.5 and 3.5; the last two move by one pixel."""
    x = (100.0 * np.arange(4)[:, None, None] + np.arange(8.0) + np.zeros((3, 1)))[None]
    offset = np.array([[[[0.0, 1.0]], [[0.0, 0.0]]]])
    attributes = {"pooled_shape": [1, 4], "group_shape": [1, 2], "offset_scale": 0.25}
    y = form(case_of("DeformPSRoIPool", x, [[0.0, 0.5, 1, 4.4, 1]], offset, **attributes))
    assert y.reshape(2, 4).tolist() == [[0.5, 1.5, 103.5, 104.5], [200.5, 201.5, 303.5, 304.5]]


@every_form
@both_ops
def test_boxes_that_give_zeros_read_no_pixel(form, op_type):
    images = [[image, 1, 1, 4, 4] for image in (-1, -0.5, 2, math.nan, math.inf, 1e30)]
    corners = [[0, 1, 1, value, 4] for value in (math.nan, math.inf, -math.inf, 5e6, -1e30)]
    rois = np.float32([*images, *corners, [1, 20, 20, 30, 30], [1.5, 1, 1, 4, 4], [0, 1, 1, 4, 4]])
    offset = np.zeros((len(rois), 2, 1, 1), np.float32)
    offset[-1, 1] = math.nan
    x = np.full((2, 3, 6, 7), np.nan, np.float32)
    y = form(case_of(op_type, x, rois, offset, pooled_shape=[1, 1], sampling_ratio=2))
    assert np.isnan(y[-2]).all()
    assert not np.delete(y, -2, axis=0).any()


@every_form
def test_empty_inverted_and_enormous_boxes(form):
    x = np.arange(8.0).reshape(1, 1, 1, 8) + 1

    def pool(x1, x2, ratio):
        case = case_of("DeformRoIPool", x, [[0.0, x1, 0, x2, 1]], pooled_shape=[1, 2], sampling_ratio=ratio)
        return form(case).ravel().tolist()

    assert pool(3, 3, 0) == pool(6, 2, 0) == [0, 0]
    assert pool(3, 3, 2) == [3.5, 3.5]
    assert pool(6, 2, 2) == pool(2, 6, 2)[::-1] == [5.5, 3.5]
    # Each bin has 2^21 samples, on whole pixels. Those at -1 and at 8 are clamped.
    assert pool(-(2**21), 2**21, 0) == [1 / 2**21, (36 + 8) / 2**21]


@pytest.mark.parametrize(
    ("op_type", "changes", "message"),
    [
        ("DeformRoIPool", {"X": (1, 12, 5)}, r"X.*\[1, 12, 5\]"),
        ("DeformRoIPool", {"X": (0, 12, 1, 2**20 + 1)}, "X.*(1048576|2.20).*1048577"),
        ("DeformRoIPool", {"rois": (3, 4)}, r"rois.*5\].*\[3, 4\]"),
        ("DeformRoIPool", {"offset": (3, 2, 3, 2)}, r"offset.*\[3, 2, 2, 3\].*\[3, 2, 3, 2\]"),
        ("DeformRoIPool", {"offset": (3, 4, 2, 3)}, r"offset.*\[3, 2, 2, 3\].*\[3, 4, 2, 3\]"),
        ("DeformRoIPool", {"pooled_shape": [7]}, r"pooled_shape.*2.*\[7\]"),
        ("DeformRoIPool", {"pooled_shape": [2, 1025]}, "pooled_shape.*1024.*1025"),
        ("DeformRoIPool", {"sampling_ratio": 65}, "sampling_ratio.*64.*65"),
        ("DeformRoIPool", {"spatial_scale": 0.0}, "spatial_scale.*positive.*0"),
        ("DeformRoIPool", {"offset_scale": math.nan}, "offset_scale.*finite.*nan"),
        ("DeformPSRoIPool", {"X": (1, 13, 5, 5)}, "X.*6 channels.*13"),
        ("DeformPSRoIPool", {"offset": (2, 2, 2, 3)}, r"offset.*\[3, .*\[2, 2, 2, 3\]"),
        ("DeformPSRoIPool", {"offset": (3, 6, 2, 3)}, r"offset.*classes divides.*\[3, 6, 2, 3\]"),
        ("DeformPSRoIPool", {"offset": (3, 3, 2, 3)}, r"offset.*2 \* classes.*\[3, 3, 2, 3\]"),
        ("DeformPSRoIPool", {"group_shape": [0, 1]}, r"group_shape.*1 to 1024.*\[0, 1\]"),
        ("DeformPSRoIPool", {"sampling_ratio": 0}, "sampling_ratio.*1 to 64.*0"),
    ],
)
def test_refusals(op_type, changes, message):
    shapes = {"X": (1, 12, 5, 5), "rois": (3, 5), "offset": (3, 2, 2, 3)}
    feeds = {name: np.ones(changes.get(name, shape), np.float32) for name, shape in shapes.items()}
    attributes = {"pooled_shape": [2, 3]} | {key: changes[key] for key in changes.keys() - shapes.keys()}
    with pytest.raises(OnnxShiftError, match=message):
        case_of(op_type, *feeds.values(), **attributes).expected()
    model = onnx.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["": 19, "ai.onnxshift": 1]>
        pool (float[] X, float[] rois, float[] offset) => (float[] Y) {{
            Y = ai.onnxshift.{op_type}(X, rois, offset)
        }}""")
    model.graph.node[0].attribute.extend(onnx.helper.make_attribute(*item) for item in attributes.items())
    with pytest.raises(Exception, match=message):
        run(model, feeds, library=True)
    if changes.keys() <= shapes.keys() and len(feeds["X"]):
        body = session(opset.attach(model))
        with pytest.raises(Exception, match="ONNXRuntimeError"):
            body.run(None, feeds)


@pytest.mark.parametrize("builder", [models.deform_roi_pool, models.deform_ps_roi_pool])
@pytest.mark.parametrize("dynamic", [False, True])
def test_builders(builder, dynamic):
    standard, fused = (builder((2, 18, 9, 8), 5, 3, fused=fused, dynamic=dynamic) for fused in (False, True))
    onnx.checker.check_model(standard, full_check=True)
    assert {node.domain for node in standard.graph.node} == {""}
    feeds = models.example_inputs(builder((1, 18, 6, 11), 7, 3) if dynamic else fused)
    expected = run(fused, feeds, library=True)
    assert expected.any()
    assert relative_error(run(standard, feeds), expected) < 1e-6
