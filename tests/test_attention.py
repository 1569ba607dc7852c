"""DeformAttention against PyTorch and worked values, its refusals, and the custom nodes that become it."""

import dataclasses
import math

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import onnxshift
from onnxshift import OnnxShiftError, lower, reference
from onnxshift.cases import random_case, table
from onnxshift.measure.error import relative_error
from onnxshift.rewrite import optimize_with_report
from tests.forms import FORMS, assert_right, case_of, kernel, run, session

every_form = pytest.mark.parametrize("form", FORMS.values(), ids=list(FORMS))
ONE_LEVEL = np.array([[3, 4]])


def attend(value, level_shapes, locations, weights=None, *rest, **attributes):
    """One image, query and head, and a `value` of one channel."""
    value, locations = np.reshape(value, (1, -1, 1, 1)), np.reshape(locations, (1, 1, 1, -1, 2))
    weights = np.reshape(np.ones(locations.size // 2) if weights is None else weights, (1, 1, 1, -1))
    floats = locations.astype(value.dtype), weights.astype(value.dtype)
    return case_of("DeformAttention", value, level_shapes, *floats, *rest, **attributes)


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(seed=st.integers(0, 2**32))
def test_against_pytorch(seed):
    torch = pytest.importorskip("torch")
    drawn = random_case("DeformAttention", seed)
    arrays = [x if x is None or x.dtype == np.int64 else x.astype(np.float64) for x in drawn.inputs]
    case, spec = dataclasses.replace(drawn, inputs=tuple(arrays)), drawn.spec
    value, shapes, locations, weights, starts, origin, scale = (
        x if x is None else torch.tensor(x) for x in arrays
    )
    (batch, queries, heads, points), areas = weights.shape, shapes.prod(1)
    counts = list(spec.points) if any(spec.points) else [points // len(shapes)] * len(shapes)
    for operand, combine in ((scale, torch.mul), (origin, torch.add)):
        if operand is not None:
            is_of_levels = operand.shape[3] == len(shapes)
            locations = combine(
                locations, operand.repeat_interleave(torch.tensor(counts), 3) if is_of_levels else operand
            )
    grids = (locations if spec.coordinates == "grid" else 2 * locations - 1).transpose(1, 2).flatten(0, 1)
    starts, samples = areas.cumsum(0) - areas if starts is None else starts, []
    for sizes, start, area, grid in zip(shapes.tolist(), starts, areas, grids.split(counts, 2), strict=True):
        images = value[:, start : start + area].permute(0, 2, 3, 1).reshape(batch * heads, -1, *sizes)
        samples.append(torch.nn.functional.grid_sample(images, grid, align_corners=bool(spec.align_corners)))
    samples = torch.cat(samples, 3).unflatten(0, (batch, heads))
    sums = torch.einsum("nhcqk,nqhk->nqhc", samples, weights.softmax(3) if spec.softmax else weights)
    for got in (case.expected(), kernel(case)):
        assert relative_error(got, sums.reshape(batch, queries, -1).numpy()) < 1e-13


@every_form
@pytest.mark.parametrize(
    ("location", "attributes", "expected"),
    [
        ((0.25, 0.5), {}, 4.5),
        ((1, 1), {}, 11 / 4),
        ((1, 1), {"align_corners": 1}, 11),
        ((-0.5, 0), {"coordinates": "grid"}, 4.5),
        ((0, -1), {"coordinates": "grid", "align_corners": 1}, 1.5),
    ],
)
def test_worked_samples(form, location, attributes, expected):
    assert form(attend(np.arange(12.0), ONE_LEVEL, location, **attributes)).item() == pytest.approx(expected)


@every_form
def test_a_wild_location_reads_no_pixel(form):
    wild = (math.nan, math.inf, -math.inf, 1e30, -(2.0**32), -0.125, 1.125)
    locations = [pair for each in wild for pair in ((each, 0.5), (0.5, each))]
    assert form(attend(np.full(16, np.nan, np.float32), np.array([[4, 4]]), locations)).item() == 0


@every_form
def test_a_corner_outside_its_level_reads_no_neighbour(form):
    """The pixels around the middle level, in memory, belong to other levels."""
    value = np.float32([np.nan] * 4 + [1, np.inf, np.nan, 4] + [np.nan] * 4)
    locations = [(9, 9), (0, 0), (1, 1), (9, 9)]
    assert form(attend(value, np.array([[2, 2]] * 3), locations, points=[1, 2, 1])).item() == 1.25


@every_form
def test_float16_accumulates_in_float32(form):
    """In float16, 2048 + 1 is 2048."""
    case = attend(np.float16([1]), np.array([[1, 1]]), [(0.5, 0.5)] * 63, [2048] + [1] * 62)
    assert form(case).item() == 2110


def test_an_encoders_tiles_cover_each_query_once():
    """The queries are reordered only if there are as many as pixels, so one more undoes that."""
    rng, shapes = np.random.default_rng(0), np.array([[9, 11], [70, 45], [1, 3], [35, 23]])
    pixels = shapes.prod(1).sum()
    value, locations = (
        rng.random((2, pixels, 2, 4), np.float32),
        rng.random((2, pixels + 1, 2, 4, 2), np.float32),
    )
    weights = rng.random(locations.shape[:4], np.float32)
    in_rows = kernel(case_of("DeformAttention", value, shapes, locations, weights))
    in_tiles = kernel(
        case_of("DeformAttention", value, shapes, locations[:, :-1].copy(), weights[:, :-1].copy())
    )
    np.testing.assert_array_equal(in_tiles, in_rows[:, :-1])


@pytest.fixture(scope="module")
def opened():
    """A valid case with starts, and each form of it that takes other inputs, with starts and without."""
    case = dataclasses.replace(
        next(each for each in table() if each.name == "DeformAttention-gaps-float32"), constant_weights=False
    )
    value, shapes, *rest = case.inputs
    packed = (value[:, : shapes.prod(1).sum()], shapes, *rest[:2], None, None, None)
    forms = {}
    for each in (case, dataclasses.replace(case, inputs=packed)):
        model = each.model()
        sessions = session(model, library=True), session(onnxshift.opset.attach(model)), session(lower(model))
        forms["level_starts" in each.feeds()] = each, sessions
    return forms


@pytest.mark.parametrize(
    ("has_starts", "name", "place", "wrong"),
    [
        (False, "level_shapes", (0, 0), 8),
        (False, "level_shapes", (3, 1), 1),
        (False, "level_shapes", (1, slice(None)), (-4, -5)),
        (True, "level_shapes", (0, 1), 11),
        (True, "level_shapes", (2, 0), 0),
        (True, "level_shapes", (2, slice(None)), 2**32),
        (True, "level_starts", 0, 41),
        (True, "level_starts", 3, -9),
        (True, "level_starts", 1, 2**63 - 1),
    ],
)
def test_levels_that_disagree_with_the_value_are_refused(opened, has_starts, name, place, wrong):
    case, (ours, *standard) = opened[has_starts]
    feeds = case.feeds() | {name: case.feeds()[name].copy()}
    feeds[name][place] = wrong
    with pytest.raises(OnnxShiftError, match=r"expected level_s\w+ to be"):
        reference.deform_attention(**feeds)
    with pytest.raises(
        Exception, match=r"'level_shapes'.* must (hold sizes|describe the 98|keep each level)"
    ):
        ours.run(None, feeds)
    for running in standard:
        with pytest.raises(Exception, match="Non-zero status code"):
            running.run(None, feeds)


@pytest.mark.parametrize(
    ("changes", "attributes", "message"),
    [
        ({"value": (1, 12, 2)}, {}, "value"),
        ({"locations": (1, 5, 3, 4, 2)}, {}, "locations"),
        ({"locations": (1, 5, 2, 4, 3)}, {}, "locations"),
        ({"weights": (1, 4, 2, 4)}, {}, "weights"),
        ({"locations": (1, 5, 2, 3, 2), "weights": (1, 5, 2, 3)}, {}, "points"),
        ({"reference": (1, 5, 1, 3, 2)}, {}, "reference"),
        ({"scale": (2, 1, 1, 1, 2)}, {}, "scale"),
        ({}, {"points": [1, 2]}, "locations"),
        ({}, {"points": [4]}, "level_shapes|points"),
        ({}, {"points": [4, 0]}, "points"),
        ({}, {"coordinates": "pixels"}, "coordinates"),
    ],
)
def test_wrong_shapes_and_attributes_are_named(changes, attributes, message):
    shapes = {"value": (1, 12, 2, 3), "locations": (1, 5, 2, 4, 2), "weights": (1, 5, 2, 4)}
    shapes |= dict.fromkeys(("reference", "scale"), (1, 1, 1, 2, 2)) | changes
    feeds = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
    feeds["level_shapes"] = np.array([[2, 4], [2, 2]])
    with pytest.raises(OnnxShiftError, match=message):
        reference.deform_attention(**feeds, **attributes)
    model = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["ai.onnxshift": 1]>
        g (float[] value, int64[] level_shapes, float[] locations, float[] weights, float[] reference,
           float[] scale) => (float[] y) {
            y = ai.onnxshift.DeformAttention(value, level_shapes, locations, weights, "", reference, scale)
        }""")
    model.graph.node[0].attribute.extend(onnx.helper.make_attribute(*item) for item in attributes.items())
    with pytest.raises(Exception, match=f"(input|attribute) '.*({message})"):
        run(model, feeds, library=True)


MMDEPLOY, TENSORRT = "MMCVMultiScaleDeformableAttention", "MultiscaleDeformableAttnPlugin_TRT"


def custom_model(node, inputs):
    domains = "".join(f', "{name}": 1' for name in ("mmdeploy", "nvidia", "trt"))
    return onnx.parser.parse_model(f"""<ir_version: 7, opset_import: ["": 12{domains}]>
        g ({inputs}) => (y) {{ y = {node}(value, shapes, starts, locations, weights) }}""")


@pytest.mark.parametrize(
    ("node", "types", "sizes"),
    [
        (f"mmdeploy.{MMDEPLOY}<im2col_step=64>", "float int64 float", "[N,S,3,5] [N,Q,3,2,4,2] [N,Q,3,2,4]"),
        (f"mmdeploy.{MMDEPLOY}", "float int32 double", "[] [] []"),
        (f"nvidia.{TENSORRT}", "float16 int32 float16", "[2,31,3,5] [2,7,3,2,4,2] [2,7,3,2,4]"),
        (f'trt.{TENSORRT}<plugin_version="1">', "float int64 float", "[N,S,H,D] [N,Q,H,L,P,2] []"),
        (TENSORRT, "float int32 float", "[N,S,3,5] [N,Q,3,2,P,2] [N,Q,3,2,P]"),
    ],
)
def test_custom_nodes_become_one_node(node, types, sizes):
    (real, whole, fine), sizes = types.split(), sizes.split()
    inputs = f"{real}{sizes[0]} value, {whole}[?,2] shapes, {whole}[?] starts, {fine}{sizes[1]} locations"
    model = custom_model(node, f"{inputs}, {real}{sizes[2]} weights")
    rng, (real, fine) = (
        np.random.default_rng(0),
        ({"float": "float32"}.get(each, each) for each in (real, fine)),
    )
    value, weights = (rng.normal(size=shape).astype(real) for shape in ((2, 31, 3, 5), (2, 7, 3, 2, 4)))
    locations, shapes, starts = (
        rng.random((*weights.shape, 2)).astype(fine),
        np.array([[4, 6], [3, 2]]),
        np.array([7, 0]),
    )
    flat = locations.reshape(2, 7, 3, 8, 2).astype(real), weights.reshape(2, 7, 3, 8)
    expected = reference.deform_attention(value, shapes, *flat, starts)
    feeds = {"value": value, "locations": locations, "weights": weights}
    feeds |= {"shapes": shapes.astype(whole), "starts": starts.astype(whole)}

    optimized = onnxshift.optimize(model)
    assert [each.op_type for each in optimized.graph.node if each.domain] == ["DeformAttention"]
    for running in (
        onnxshift.InferenceSession(model.SerializeToString()),
        session(optimized),
        session(lower(model)),
    ):
        (y,) = running.run(None, feeds)
        assert y.shape == ((2, 7, 3, 5) if TENSORRT in node else (2, 7, 15))
        assert relative_error(y.reshape(expected.shape), expected) < 20 * np.finfo(real).eps


def test_a_reference_point_of_few_axes_at_mmdeploys_opset():
    model = onnx.parser.parse_model(f"""<ir_version: 6, opset_import: ["": 11, "mmdeploy": 1]>
        g (float[1,12,1,1] value, float[1,1,1,1,1,2] offsets, float[1,1,1,1,1] weights) => (float[1,1,1] y)
        <int64[1,2] shapes = {{3, 4}}, int64[1] starts = {{0}}, float[2] point = {{0.125, 0.25}}> {{
            locations = Add(offsets, point)
            y = mmdeploy.{MMDEPLOY}(value, shapes, starts, locations, weights)
        }}""")
    feeds = {
        "value": np.arange(12).reshape(1, 12, 1, 1),
        "offsets": [[[[[[0.125, 0.25]]]]]],
        "weights": [[[[[2]]]]],
    }
    (y,) = onnxshift.InferenceSession(model.SerializeToString()).run(
        None, {k: np.float32(v) for k, v in feeds.items()}
    )
    assert y.item() == 9


@pytest.mark.parametrize(
    ("original", "changed", "reason"),
    [
        ("{0, 24}", "{0, 25}", r"level_starts to be such that .* lie inside the 30 pixels"),
        ("{4, 6, 3, 2}", "{4, 6, 0, 2}", "level_shapes to be from 1"),
        (
            "int64[2] starts = {0, 24}",
            "float[2] starts = {0, 24}",
            "level_start_index is not an integer tensor",
        ),
        ("[1,7,3,2,4,2]", "[1,7,3,8,2]", "sampling_locations is not a float tensor of rank 6"),
        ("[1,7,3,2,4,2]", "[1,7,2,2,4,2]", "locations to be of shape"),
        ("im2col_step", "align_corners", "unknown attribute align_corners"),
        (", weights)", ")", "does not have the five inputs"),
    ],
)
def test_custom_nodes_are_declined_with_a_reason(original, changed, reason):
    text = f"""<ir_version: 7, opset_import: ["": 12, "mmdeploy": 1]>
        g (float[1,30,3,5] value, float[1,7,3,2,4,2] locations, float[1,7,3,2,4] weights) => (float[] y)
        <int64[2,2] shapes = {{4, 6, 3, 2}}, int64[2] starts = {{0, 24}}>
        {{ y = mmdeploy.{MMDEPLOY}<im2col_step=1>(value, shapes, starts, locations, weights) }}"""
    model = onnx.parser.parse_model(text.replace(original, changed))
    assert not optimize_with_report(model)[1].fused
    with pytest.raises(Exception, match=reason):
        onnxshift.InferenceSession(model.SerializeToString())


@pytest.mark.parametrize(("axis", "is_taken"), [(-1, True), (2, False)])
def test_a_custom_node_takes_in_the_softmax_and_the_reference_points(axis, is_taken):
    model = onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["": 16, "mmdeploy": 1]>
        g (float[N,30,3,5] value, float[N,Q,3,2,4,2] offsets, float[N,Q,3,8] logits,
           float[N,Q,1,2,1,2] points) => (float[N,Q,15] y)
        <int64[2,2] shapes = {{4, 6, 3, 2}}, int64[2] starts = {{0, 24}},
         int64[5] by_level = {{0, 0, 3, 2, 4}}, float[2,1,2] sides = {{6, 4, 2, 3}}> {{
            scaled = Div(offsets, sides) locations = Add(points, scaled)
            shares = Softmax<axis={axis}>(logits) weights = Reshape(shares, by_level)
            y = mmdeploy.{MMDEPLOY}(value, shapes, starts, locations, weights)
        }}""")
    rng = np.random.default_rng(0)
    shapes = {
        "value": (2, 30, 3, 5),
        "offsets": (2, 7, 3, 2, 4, 2),
        "logits": (2, 7, 3, 8),
        "points": (2, 7, 1, 2, 1, 2),
    }
    feeds = {name: rng.random(shape, np.float32) for name, shape in shapes.items()}
    value, offsets, logits, points = feeds.values()
    locations = (points + offsets / np.float32([[[6, 4]], [[2, 3]]])).reshape(2, 7, 3, 8, 2)
    weights = np.exp(logits) / np.exp(logits).sum(axis, keepdims=True)
    expected = reference.deform_attention(value, np.array([[4, 6], [3, 2]]), locations, weights)
    optimized = onnxshift.optimize(model)
    left = {node.op_type for node in optimized.graph.node} - {"Reshape", "DeformAttention"}
    assert left == (set() if is_taken else {"Softmax"})
    assert relative_error(run(optimized, feeds, library=True), expected) < 1e-6


@pytest.mark.parametrize("softmax", [0, 1])
def test_the_body_inside_a_loop(softmax):
    """There the runtime loses the output of an If that it folds, so the body has none."""
    model = onnx.parser.parse_model(f"""<ir_version: 9, opset_import: ["": 19, "ai.onnxshift": 1]>
        g (float[1,12,1,1] value, float[1,1,1,2,2] locations, float[1,1,1,2] weights) => (float[1,1,1,1] y)
        <int64 once = {{1}}, int64[1,2] levels = {{3, 4}}> {{
            y = Loop(once, "") <body = turn (int64 i, bool go) => (bool on, float[1,1,1] z) {{
                on = Identity(go) shares = Neg(weights)
                z = ai.onnxshift.DeformAttention<softmax={softmax}>(value, levels, locations, shares)
            }}>
        }}""")
    case = attend(
        np.arange(12, dtype=np.float32), ONE_LEVEL, [(0.3, 0.6), (0.8, 0.1)], [1, 2], softmax=softmax
    )
    feeds = {"value": case.x, "locations": case.inputs[2], "weights": -case.inputs[3]}
    assert_right(case, run(onnxshift.opset.attach(model), feeds)[0])
