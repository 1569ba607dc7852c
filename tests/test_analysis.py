"""`shift` and `offsets` on networks whose answers are known."""

import io
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import onnxshift
from onnxshift import OnnxShiftError, analysis

Image = pytest.importorskip("PIL.Image")

EXPORTS = Path(__file__).parent / "data" / "exports"
UNIT = analysis.Preprocessing(normalize="unit")
RNG = np.random.default_rng(0)
TAPS = np.array([(x, y) for y in (-1, 0, 1) for x in (-1, 0, 1)], float)
W = RNG.standard_normal((3, 3, 3, 3))
DENSE, STRIDED = "Conv<pads=[1,1,1,1]>", "Conv<pads=[1,1,1,1], strides=[2,2]>"


def parse(body, inputs="float[1,3,32,32] x", outputs="float[?,?,?,?] y", **constants):
    model = onnx.parser.parse_model(
        f'<ir_version: 9, opset_import: ["": 19]> g ({inputs}) => ({outputs}) {{ {body} }}'
    )
    for name, array in constants.items():
        array = np.asarray(array)
        typed = array.astype(np.float32) if array.dtype.kind == "f" else array
        model.graph.initializer.append(numpy_helper.from_array(typed, name))
    return model


@pytest.fixture
def save(tmp_path):
    def save(pixels):
        Image.fromarray(np.asarray(pixels, np.uint8)).save(path := tmp_path / "image.png")
        return path

    return save


@pytest.fixture
def noise(save):
    return save(np.random.default_rng(1).integers(0, 256, (40, 40, 3)))


def corner_classifier(
    inputs="float[1,3,32,32] x", body="c = Identity(x)", ending="y = Identity(f)", outputs="float[?,3] y"
):
    """Its logits are the colour of the crop's top left pixel."""
    body += f" p = Slice(c, zeros, ones, axes) f = Flatten(p) {ending}"
    return parse(body, inputs, outputs, zeros=[0, 0], ones=[1, 1], axes=[2, 3], scale=1 / 255)


@pytest.mark.parametrize(
    ("direction", "step"), [("diagonal", (1, 1)), ("horizontal", (0, 1)), ("vertical", (1, 0))]
)
def test_a_classifiers_measures_follow_their_definitions(save, direction, step):
    pixels = np.random.default_rng(2).integers(0, 256, (32 + 8 * step[0], 32 + 8 * step[1], 3))
    steps = []
    report = analysis.shift(
        corner_classifier(),
        save(pixels),
        direction=direction,
        preprocessing=UNIT,
        progress=lambda *s: steps.append(s),
    )
    logits = np.array([pixels[count * step[0], count * step[1]] for count in range(9)]) / 255
    classes, centred = logits.argmax(1), logits - logits.mean(1, keepdims=True)
    (image,) = report.images
    assert image.classes == classes.tolist()
    pairs = [a == b for index, a in enumerate(classes) for b in classes[:index]]
    assert report.consistency == pytest.approx(np.mean(pairs))
    jumps = np.linalg.norm(np.diff(centred, axis=0), axis=1) / np.linalg.norm(centred[:-1], axis=1)
    assert report.jitter == pytest.approx(jumps.mean(), rel=1e-4)
    softmax = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    assert image.probability == pytest.approx(softmax[:, np.bincount(classes).argmax()], rel=1e-4)
    assert steps == [(done, 9) for done in range(1, 10)]


@pytest.mark.parametrize(
    ("inputs", "body"),
    [
        ("float[N,32,32,3] x", "c = Transpose<perm=[0,3,1,2]>(x)"),
        ("float[4,3,32,32] x", "c = Identity(x)"),
        ("float[N,C,H,W] x", "c = Identity(x)"),
        ("float16[1,3,32,32] x", "c = Cast<to=1>(x)"),
        ("float[3,H,W] x", "a = Constant<value_ints=[0]>() c = Unsqueeze(x, a)"),
    ],
)
def test_every_kind_of_image_input_gets_the_same_pixels(noise, inputs, body):
    options = analysis.Preprocessing(normalize="unit", size=(32, 32))
    plain, other = (
        analysis.shift(model, noise, preprocessing=options).images[0].probability
        for model in (corner_classifier(), corner_classifier(inputs, body))
    )
    assert other == pytest.approx(plain, rel=2e-3)


@pytest.mark.parametrize(
    ("ending", "output"),
    [
        ("y = Softmax(f)", "float[1,3] y"),
        ("y = LogSoftmax(f)", "float[1,3] y"),
        ("e = Exp(f) t = ReduceSum(e) y = Div(e, t)", "float[1,3] y"),
        ("s = Softmax(f) y = QuantizeLinear(s, scale)", "uint8[1,3] y"),
        ("y = ArgMax<axis=1, keepdims=0>(f)", "int64[1] y"),
        ("y = Squeeze(f)", "float[3] y"),
        (
            """k = Constant<value=bool {1}>()
            y = If(k) <then_branch = a () => (float[3] u) { u = Squeeze(f) },
                       else_branch = b () => (float[3] v) { v = Squeeze(f) }>""",
            "float[3] y",
        ),
    ],
    ids=["softmax", "log", "spelled out", "quantized", "label", "squeezed", "subgraph"],
)
def test_a_classifier_measures_the_same_however_it_ends(noise, ending, output):
    (plain,) = analysis.shift(corner_classifier(), noise).images
    (other,) = analysis.shift(corner_classifier(ending=ending, outputs=output), noise).images
    assert other.classes == plain.classes
    assert [other.jitter, *other.probability] == pytest.approx([plain.jitter, *plain.probability], rel=1e-4)


@pytest.mark.parametrize("ending", ["y = Sigmoid(f)", "g = Slice(f, zeros, ones) y = Sigmoid(g)"])
def test_a_sigmoids_probability_is_its_own(save, ending):
    model = corner_classifier(ending=ending, outputs="float[1,?] y")
    (image,) = analysis.shift(model, save(np.full((40, 40, 3), (204, 9, 9))), preprocessing=UNIT).images
    assert image.probability == pytest.approx([1 / (1 + np.exp(-0.8))] * 9, rel=1e-4)


def test_an_embedding_has_jitter_but_no_class(noise):
    model = corner_classifier(ending="y = LpNormalization(f)")
    report = analysis.shift(model, noise)
    assert (report.kind, report.consistency, report.images[0].classes) == ("vector", None, [])
    assert report.jitter > 0.1
    with pytest.raises(analysis.NoTopClass):
        analysis.agreement(model, model, noise)


@pytest.mark.parametrize(
    "ending",
    [
        "g = GridSample(c, queries) y = Reshape(g, flat)",
        "t, at = TopK(c, k) g = Conv(t, w) y = Reshape(g, flat)",
    ],
    ids=["sampled at queries", "sorted"],
)
def test_a_detectors_feature_map_lies_before_its_queries(noise, ending):
    constants = {"queries": RNG.uniform(-1, 1, (1, 30, 4, 2)), "flat": [2, -1], "k": [16]}
    with pytest.warns(UserWarning, match="last feature map, 'c'"):
        report = analysis.shift(
            parse(f"c = {STRIDED}(x, w) {ending}", outputs="float[] y", w=W, **constants), noise, layers=True
        )
    assert (report.output, report.kind, len(report.layers)) == ("c", "inner map", 1)


def test_outputs_that_need_another_input_are_left_out(noise):
    inputs = "float[1,1,32,32] mask, float[1,3,32,32] x, float[1,2] scale_factor"
    ending = "boxes = Mul(f, mask) y = Identity(f)"
    model = corner_classifier(inputs, ending=ending, outputs="float[?,?,?,?] boxes, float[1,3] y")
    assert analysis.shift(model, noise).images == analysis.shift(corner_classifier(), noise).images
    with pytest.raises(OnnxShiftError, match="'boxes' cannot be computed without 'mask'"):
        analysis.shift(model, noise, output="boxes")
    detector = parse(
        "d = DeformConv<pads=[1,1,1,1]>(x, w, o) y = Mul(d, mask)", inputs, w=W, o=field(ZOOM, 32)
    )
    assert analysis.offsets(detector, noise).layers[0].largest == pytest.approx(1.5 * 2**0.5)


@pytest.mark.parametrize(
    "ending",
    [
        "y = Reshape(c, boxes)",
        "f = Reshape(c, flat) n = NonZero(f) s = Squeeze(n) y = Gather(f, s)",
    ],
)
def test_a_detectors_list_is_not_taken_for_class_scores(noise, ending):
    model = parse(
        f"r = {STRIDED}(x, w) c = Exp(r) {ending}", outputs="float[] y", w=W, boxes=[-1, 4], flat=[-1]
    )
    with pytest.warns(UserWarning, match="last feature map, 'r'"):
        report = analysis.shift(model, noise)
    assert (report.output, report.consistency) == ("r", None)
    assert report.images[0].errors[2] < 1e-6 < report.images[0].errors[1]


@pytest.mark.parametrize(
    ("side", "body", "period"),
    [
        (32, f"c = {DENSE}(x, w) m = ReduceMax(c, one) y = Squeeze(m)", 1),
        (32, f"c = {DENSE}(x, w) y = Slice(c, starts, ends, axes)", 1),
        (32, f"c = {STRIDED}(x, w) y = ConvTranspose<strides=[2,2]>(c, wide)", 2),
        (41, "c = Conv<strides=[8,8]>(x, point) y = Resize<coordinate_transformation_mode=\"align_corners\", "
             "mode=\"linear\">(c, , , sizes)", 8),
    ],
    ids=["squeezed", "cropped", "wide deconvolution", "resized to an odd size"],
)  # fmt: skip
def test_a_maps_stride_is_read_from_its_layers_and_not_its_size(noise, side, body, period):
    constants = {"one": [1], "starts": [4, 4], "ends": [-4, -4], "axes": [2, 3], "sizes": [1, 3, 41, 41]}
    wide = RNG.standard_normal((3, 3, 6, 6))
    model = parse(
        body, f"float[1,3,{side},{side}] x", "float[] y", w=W, point=W[..., :1, :1], wide=wide, **constants
    )
    errors = analysis.shift(model, noise, max_shift=8).images[0].errors
    assert [error < 1e-5 for error in errors] == [count % period == 0 for count in range(9)]


@pytest.mark.parametrize("ending", ["y = Identity(d)", "y = Transpose<perm=[0,2,3,1]>(d)"])
def test_layers_are_equivariant_at_their_period_alone(noise, ending):
    body = f"""
        a = {DENSE}(x, w) r = Relu(a) b = MaxPool<kernel_shape=[2,2], strides=[2,2]>(r) c = {STRIDED}(b, w)
        d = Resize<mode="linear">(c, , scales) {ending}
    """
    model = parse(body, "float[1,3,64,48] x", w=W, scales=[1.0, 1, 4, 4])
    report = analysis.shift(model, noise, max_shift=8, layers=True)
    assert [(layer.op_type, layer.period) for layer in report.layers] == [
        ("Conv", 1), ("MaxPool", 2), ("Conv", 4), ("Resize", 4)
    ]  # fmt: skip
    for period, errors in [
        *((layer.period, layer.errors) for layer in report.layers),
        (4, report.images[0].errors),
    ]:
        assert [error < 1e-5 for error in errors] == [count % period == 0 for count in range(9)]
    assert report.consistency is None
    assert report.equivariance_error == pytest.approx(np.mean(report.images[0].errors[1:]))


def test_a_resize_by_a_fraction_has_the_period_of_that_fraction(noise):
    body = f'r = Resize<mode="linear">(x, , , sizes) y = {DENSE}(r, w)'
    model = parse(body, "float[1,3,60,60] x", w=W, sizes=[1, 3, 40, 40])
    resize, _ = analysis.shift(model, noise, max_shift=6, layers=True).layers
    assert resize.period == 3
    assert [error < 1e-5 for error in resize.errors] == [count % 3 == 0 for count in range(7)]


def test_a_mask_of_labels_is_measured_and_a_blur_helps(noise):
    model = parse(f"c = {DENSE}(x, w) y = ArgMax<axis=1, keepdims=0>(c)", outputs="int64[1,32,32] y", w=W)
    assert analysis.shift(model, noise).equivariance_error == 0
    strided = parse(f"y = {STRIDED}(x, w)", w=W)
    before, after = (
        analysis.shift(each, noise) for each in (strided, onnxshift.antialias(strided, 5, stem=True))
    )
    assert 0 < after.jitter < 0.7 * before.jitter


def test_agreement_compares_top_classes(noise):
    same, opposite = corner_classifier(), corner_classifier(body="c = Neg(x)")
    assert analysis.agreement(same, same, noise) == {str(noise): True}
    assert analysis.agreement(same, opposite, noise) == {str(noise): False}


def test_agreement_of_masks_is_the_share_of_positions(save):
    pixels = np.random.default_rng(4).integers(0, 256, (32, 32, 3))
    same, red = parse("y = Identity(x)"), parse("y = Mul(x, k)", k=np.reshape([1.0, 0, 0], (3, 1, 1)))
    (share,) = analysis.agreement(same, red, save(pixels), preprocessing=UNIT).values()
    assert share == np.mean(pixels.argmax(-1) == 0)


@pytest.mark.parametrize(
    ("model", "options", "cause"),
    [
        (parse("y = Add(x, z)", "float[1,3,8,8] x, float[1] z"), {}, "cannot be computed without 'z'"),
        (parse("y = Add(x, z)", "float[1,3,8,8] x, float[1,3,8,8] z"), {}, "takes 2 images"),
        (parse("y = Log(x)"), {}, "not finite"),
        (parse("y = Neg(x)", "int64[1,128] x", "int64[1,128] y"), {}, "not 4 axes"),
        (parse("y = Neg(x)", "float[1,8,32,32] x"), {}, "not 1 or 3 channels"),
        (
            parse("y = Reshape(x, s)", outputs="float[1,768,4] y", s=[1, 768, 4]),
            {},
            "neither class scores nor a map",
        ),
        (parse("y = Reshape(x, s)", "float[1,3,H,W] x", s=[1, 3, 8, 8]), {}, "cannot run on a 224x224 image"),
        (parse("y = Neg(x)"), {"output": "z"}, "no output 'z': it has 'y'"),
        (parse("y = Neg(x)"), {"max_shift": 17}, "from 1 to 16"),
        (parse("y = Neg(x)"), {"preprocessing": analysis.Preprocessing(size=(9, 9))}, "fixed size"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unsuitable_model_gets_the_cause(noise, model, options, cause):
    with pytest.raises(OnnxShiftError, match=cause):
        analysis.shift(model, noise, **options)


def field(matrix, size):
    """The offsets that move each tap to `matrix @ (x, y)`."""
    moves = (TAPS @ np.transpose(matrix) - TAPS)[:, ::-1]
    return np.broadcast_to(moves.reshape(1, 18, 1, 1), (1, 18, size, size))


ZOOM = np.eye(2) * 2.5
ROTATION = np.array([[np.cos(0.5), -np.sin(0.5)], [np.sin(0.5), np.cos(0.5)]])


@pytest.mark.parametrize("matrix", [ZOOM, ROTATION], ids=["zoom", "rotation"])
def test_offsets_draws_a_known_field_in_the_images_own_pixels(save, matrix):
    """A cell is 2 input pixels, and an input pixel 3 of the image, which loses 12 on its left and right."""
    masks = np.linspace(0.1, 0.9, 9)
    model = parse(
        f"s = {STRIDED}(x, w) y = DeformConv<pads=[1,1,1,1]>(s, w, o, , m)",
        w=W,
        o=field(matrix, 16),
        m=np.broadcast_to(masks.reshape(1, 9, 1, 1), (1, 9, 16, 16)),
    )
    report = analysis.offsets(model, save(np.zeros((96, 120))), positions=[(62, 30)])
    (samples,), (layer,) = report.samples, report.layers
    centre = np.array([12 + 8 * 6 + 1, 5 * 6 + 1])
    np.testing.assert_allclose(samples.position, centre)
    np.testing.assert_allclose(samples.points, centre + 6 * TAPS @ matrix.T, atol=1e-4)
    np.testing.assert_allclose(samples.regular, centre + 6 * TAPS)
    np.testing.assert_allclose(samples.weights, masks, rtol=1e-6)
    lengths = np.linalg.norm(TAPS @ matrix.T - TAPS, axis=1)
    assert (layer.mean, layer.largest, layer.stride) == pytest.approx((lengths.mean(), lengths.max(), 2))
    points = np.indices((16, 16)).reshape(2, -1, 1).T + (TAPS @ matrix.T)[:, None]
    assert layer.outside == pytest.approx(((points <= -1) | (points >= 16)).any(-1).mean())
    assert layer.outside_regular == pytest.approx(1 - (46 / 48) ** 2)


def test_a_stacks_points_are_where_the_network_reads(save):
    """Averaging layers turn an image of coordinates into the mean of the points that they sample."""
    rows, columns = np.indices((32, 32))
    image = save(np.dstack([columns, rows, 0 * rows]))
    warp = (np.indices((16, 16)) - 8.0)[::-1] * np.reshape([0.2, -0.1], (2, 1, 1))
    model = parse(
        """a = DeformConv<pads=[1,1,1,1], strides=[2,2]>(x, w, first) p = AveragePool<kernel_shape=[2,2]>(a)
           y = DeformConv<pads=[1,1,1,1]>(p, w, second)""",
        w=np.eye(3)[..., None, None] * np.ones((3, 3)) / 9,
        first=field(ZOOM, 16) + np.tile(warp, (9, 1, 1)),
        second=field(ROTATION, 15) + np.random.default_rng(3).uniform(-1, 1, (1, 18, 15, 15)),
    )
    report = analysis.offsets(model, image, positions=[(17, 13)])
    (samples,) = report.samples
    assert (report.stack, len(samples.points)) == ([1, 0], 81)
    x = np.float32([[columns, rows, 0 * rows]])
    (y,) = onnxshift.InferenceSession(model.SerializeToString()).run(None, {"x": x})
    np.testing.assert_allclose(samples.points.mean(0), y[0, :2, 6, 8], atol=1e-3)
    assert len(analysis.offsets(model, image, layer=0).samples[0].points) == 9
    for options in ({"depth": 3}, {"layer": 2}, {"layer": "a?"}, {"group": 1}, {"positions": [(40, 0)]}):
        with pytest.raises(OnnxShiftError, match=r"not 3|no deformable layer|from 0 to 0|outside"):
            analysis.offsets(model, image, **options)


@pytest.mark.parametrize(
    "stem",
    [
        'p = AveragePool<kernel_shape=[3,3], strides=[2,2], auto_pad="SAME_UPPER">(x)',
        'p = AveragePool<kernel_shape=[3,3], strides=[2,2], auto_pad="SAME_LOWER">(x)',
        "z = Pad(x, pads) p = AveragePool<kernel_shape=[3,3], strides=[2,2]>(z)",
        'p = ai.onnxshift.BlurPool<kernel_shape=[3,3], strides=[2,2], auto_pad="SAME_UPPER">(x)',
    ],
)
def test_uneven_padding_does_not_displace_the_points(save, stem):
    rows, columns = np.indices((32, 32))
    mean = np.eye(3)[..., None, None] * np.ones((3, 3)) / 9
    body = f"{stem} y = DeformConv<pads=[1,1,1,1]>(p, w, o)"
    model = parse(body, w=mean, o=field(ROTATION, 16), pads=[0, 0, 0, 1, 0, 0, 1, 0])
    model.opset_import.add(domain="ai.onnxshift", version=1)
    (samples,) = analysis.offsets(
        model, save(np.dstack([columns, rows, rows])), positions=[(16.4, 12.4)]
    ).samples
    x = np.float32([[columns, rows, rows]])
    (y,) = onnxshift.InferenceSession(model.SerializeToString()).run(None, {"x": x})
    np.testing.assert_allclose(samples.points.mean(0), y[0, :2, 6, 8], atol=1e-3)


def test_offsets_that_are_not_finite_fall_outside(noise):
    moves = field(ZOOM, 32).copy()
    moves[:, 0], moves[:, 2] = np.nan, np.inf
    report = analysis.offsets(parse("y = DeformConv<pads=[1,1,1,1]>(x, w, o)", w=W, o=moves), noise)
    assert len(report.samples[0].points) == 7
    assert report.layers[0].outside > 2 / 9
    assert np.isfinite(report.layers[0].largest)


def test_offsets_names_a_layer_that_it_cannot_place(noise):
    body = """a = DeformConv<pads=[1,1,1,1]>(x, w, o) r = Reshape(a, strip)
              [odd] y = DeformConv<pads=[1,1,1,1]>(r, w, p)"""
    model = parse(body, w=W, o=field(ZOOM, 32), strip=[1, 3, 8, 128], p=np.zeros((1, 18, 8, 128)))
    with pytest.warns(UserWarning, match="left out.*: odd"):
        assert len(analysis.offsets(model, noise).layers) == 1


def test_offsets_needs_a_deformable_layer(noise):
    with pytest.raises(OnnxShiftError, match="no 2-D deformable convolution"):
        analysis.offsets(parse("y = Neg(x)"), noise)


@pytest.mark.parametrize(
    "name",
    [
        "gatherdcn_nd_birefnet_k3_bn_relu__legacy_static_slim",
        "gatherdcn_elements_v2_g2_og2__legacy_static",
        "paddle_dcn_v2_og2__p2o_static",
        "synthetic_internimage_dcnv3_scale2",
        "synthetic_mmcv_dcn_v1",
        "synthetic_mmdeploy_mdcn_c16_g1_og2",
        "tv_dcn_pack_chunk_bn_relu__dynamo_static",
        "tv_dcn_v2_fp16__dynamo_static",
        "tv_dcn_v2_opset16__dynamo_static",
    ],
)
def test_offsets_takes_every_dialect(noise, name):
    """The export goes behind a stem, and its other inputs become the recorded arrays."""
    model, recorded = onnx.load(EXPORTS / f"{name}.onnx"), np.load(EXPORTS / f"{name}.npz")
    x, *others = (value.name for value in model.graph.input)
    features, is_last = recorded[f"in:{x}"], "dcnv3" in name
    batch, channels, *size = np.moveaxis(features, -1, 1).shape if is_last else features.shape
    constants = {other: recorded[f"in:{other}"] for other in others}
    constants["stem"] = RNG.standard_normal((channels, 3, 1, 1)).astype(features.dtype)
    model.graph.initializer.extend(numpy_helper.from_array(array, key) for key, array in constants.items())
    order = [0, 2, 3, 1] if is_last else [0, 1, 2, 3]
    model.graph.node.insert(0, helper.make_node("Transpose", ["features"], [x], perm=order))
    model.graph.node.insert(0, helper.make_node("Conv", ["image", "stem"], ["features"]))
    element = model.graph.input[0].type.tensor_type.elem_type
    model.graph.ClearField("input")
    model.graph.input.append(helper.make_tensor_value_info("image", element, [batch, 3, *size]))

    report = analysis.offsets(model, noise)
    (layer,) = report.layers
    assert len(report.samples[0].points) == np.prod(layer.kernel) * layer.offset_groups
    assert layer.mean > 0
    if others:
        moves = constants[others[0]].astype(float)
        pairs = (2 * moves if is_last else np.moveaxis(moves, 1, -1))[0].reshape(-1, 2)
        assert layer.mean == pytest.approx(np.linalg.norm(pairs, axis=1).mean(), rel=1e-3)


def test_plots_show_the_reports_and_keep_names_as_text(noise, tmp_path):
    pytest.importorskip("matplotlib")
    model = parse(
        "d = DeformConv<pads=[1,1,1,1]>(x, w, o) p = GlobalMaxPool(d) y = Neg(p)", w=W, o=field(ZOOM, 32)
    )
    model.graph.node[0].name = hostile = r"_$\nonsense{$"
    onnx.save(model, path := tmp_path / f"{hostile}.onnx")
    shifts, samples = analysis.shift(path, noise, layers=True), analysis.offsets(path, noise)
    curves, points = analysis.plot_shift(shifts, shifts), analysis.plot_offsets(samples)
    assert [list(line.get_ydata()) for line in curves.axes[0].lines] == [shifts.images[0].probability] * 2
    assert curves.subfigs[0].legends[0].get_texts()[0].get_text().startswith(hostile)
    np.testing.assert_allclose(points.axes[1].collections[0].get_offsets(), samples.samples[0].points)
    for figure in (curves, points):
        figure.savefig(io.BytesIO(), format="png", dpi=30)
