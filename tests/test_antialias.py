"""`antialias` keeps shapes and alignment, puts each blur in its place, and says what it left."""

from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper, numpy_helper

import onnxshift
from onnxshift import OnnxShiftError
from onnxshift.calibration import antialias_with_report
from onnxshift.measure.error import relative_error
from onnxshift.measure.runtime import open_session, quiet_options

DATA = Path(__file__).parent / "data"
RNG = np.random.default_rng(0)
WEIGHTS = {
    "w1": RNG.standard_normal((4, 4, 1, 1)),
    "w2": RNG.standard_normal((4, 4, 2, 2)),
    "w3": RNG.standard_normal((4, 4, 3, 3)),
    "v": RNG.uniform(0.5, 2, 4),
    "per_channel": RNG.standard_normal((4, 1, 1)),
    "per_pixel": RNG.standard_normal((6, 5)),
    "three": np.array(3.0),
    "six": np.array(6.0),
    "zero": np.array(0.0),
    "binomial": np.tile(np.outer([1, 2, 1], [1, 2, 1]) / 16, (4, 1, 1, 1)),
}
X = RNG.standard_normal((2, 4, 11, 10)).astype(np.float32)
STRIDED = "Conv<strides=[2,2], pads=[1,1,1,1]>"
DENSE = "Conv<pads=[1,1,1,1]>"


def parse(body, outputs="float[N,C,A,B] y"):
    model = onnx.parser.parse_model(
        f'<ir_version: 9, opset_import: ["": 19]> g (float[N,4,H,W] x) => ({outputs}) {{ {body} }}'
    )
    used = {name for node in model.graph.node for name in node.input}
    model.graph.initializer.extend(
        numpy_helper.from_array(array.astype(np.float32), name)
        for name, array in WEIGHTS.items()
        if name in used
    )
    return model


def run(model, x=X, library=False):
    options = quiet_options(threads=1)
    session = open_session(model.SerializeToString(), onnxshift.register(options) if library else options)
    return session.run(None, {session.get_inputs()[0].name: x})[0]


def blur(x, axes=(2, 3)):
    for axis in axes:
        padded = np.pad(np.moveaxis(x, axis, 0), [(1, 1)] + [(0, 0)] * 3, "reflect")
        x = np.moveaxis((padded[:-2] + 2 * padded[1:-1] + padded[2:])[::2] / 4, 0, axis)
    return x


@pytest.mark.parametrize(
    "tail",
    [
        "y = Identity(c)",
        "n = BatchNormalization(c, v, v, v, v) y = Relu(n)",
        "m = Mul(c, per_channel) a = Add(per_channel, m) y = Clip(a, zero, six)",
        "s = Sigmoid(c) y = Mul(c, s)",
        "a = Add(c, three) r = Clip(a, zero, six) m = Mul(c, r) y = Div(m, six)",
        "s = Softplus(c) t = Tanh(s) y = Mul(c, t)",
        "n = InstanceNormalization(c, v, v) y = PRelu(n, per_channel)",
    ],
)
def test_the_blur_follows_the_norm_and_activation(tail):
    changed = onnxshift.antialias(parse(f"c = {STRIDED}(x, w3) {tail}"), stem=True)
    onnx.checker.check_model(changed, full_check=True)
    assert relative_error(run(changed), blur(run(parse(f"c = {DENSE}(x, w3) {tail}")))) < 1e-5


def test_a_channels_last_activation_is_followed():
    tail = "t = Transpose<perm=[0,2,3,1]>(c) m = Mul(t, v) n = LayerNormalization(m, v) y = Relu(n)"
    changed = onnxshift.antialias(parse(f"c = {STRIDED}(x, w3) {tail}"), stem=True)
    assert relative_error(run(changed), blur(run(parse(f"c = {DENSE}(x, w3) {tail}")), (1, 2))) < 1e-5


def test_the_blur_comes_before_a_second_reader_or_a_constant_of_the_small_size():
    dense = run(parse(f"y = {DENSE}(x, w3)"))
    shared = parse(f"c = {STRIDED}(x, w3) y = Relu(c)", "float[N,C,A,B] y, float[N,C,A,B] c")
    assert relative_error(run(onnxshift.antialias(shared, stem=True)), np.maximum(blur(dense), 0)) < 1e-5
    placed = parse(f"c = {STRIDED}(x, w3) r = Relu(c) y = Add(r, per_pixel)")
    expected = blur(np.maximum(dense, 0)) + WEIGHTS["per_pixel"]
    assert relative_error(run(onnxshift.antialias(placed, stem=True)), expected) < 1e-5


@pytest.mark.parametrize("auto_pad", ["SAME_UPPER", "SAME_LOWER"])
@pytest.mark.parametrize("window", [2, 3])
def test_same_padding_keeps_its_positions_at_both_parities(auto_pad, window):
    model = parse(f'y = MaxPool<strides=[2,2], kernel_shape=[{window},{window}], auto_pad="{auto_pad}">(x)')
    ramp = np.indices(X.shape, np.float32)[2:].sum(0)  # 11 by 10
    after, before = run(onnxshift.antialias(model), ramp), run(model, ramp)
    np.testing.assert_allclose(after[..., 1:-2, 1:-2], before[..., 1:-2, 1:-2], atol=1e-5)


def test_a_shortcut_is_blurred_first_and_a_strided_1x1_with_an_activation_last():
    model = parse("a = Conv<strides=[2,2]>(x, w1) r = Relu(a) s = Conv<strides=[2,2]>(x, w1) y = Add(r, s)")
    changed = onnxshift.antialias(model, stem=True)
    assert [node.op_type for node in changed.graph.node] == [
        "Conv",
        "Relu",
        "BlurPool",
        "BlurPool",
        "Conv",
        "Add",
    ]
    dense = run(parse("y = Conv(x, w1)"))
    assert relative_error(run(changed), blur(np.maximum(dense, 0)) + blur(dense)) < 1e-5


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.data())
def test_shapes_and_positions_are_kept_at_every_size(data):
    """A symmetric filter keeps a ramp, so away from the borders a shifted branch would show as an offset."""
    op = data.draw(st.sampled_from(["Conv", "MaxPool", "AveragePool"]))
    rank, size = data.draw(st.integers(1, 3)), data.draw(st.integers(2, 7))
    axes = lambda low, high: data.draw(st.lists(st.integers(low, high), min_size=rank, max_size=rank))  # noqa: E731
    kernel, strides = axes(1, 4), [2, *axes(1, 3)[1:]]
    attributes = {"kernel_shape": kernel, "strides": strides}
    auto_pad = data.draw(st.sampled_from(["NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]))
    if auto_pad == "NOTSET":
        attributes["pads"] = [
            min(pad, window // 2) for pad, window in zip(axes(0, 2) + axes(0, 2), kernel * 2, strict=True)
        ]
        attributes |= (
            {"dilations": axes(1, 2)} if op == "Conv" else {"ceil_mode": data.draw(st.integers(0, 1))}
        )
    else:
        attributes["auto_pad"] = auto_pad
    if auto_pad.startswith("SAME") or attributes.get("ceil_mode"):
        # Runtimes disagree with each other on a window that is narrower than its stride.
        attributes["kernel_shape"] = kernel = list(map(max, kernel, strides))
    weights = [numpy_helper.from_array(np.full((1, 1, *kernel), 1 / np.prod(kernel), np.float32), "w")]
    x, y = (helper.make_tensor_value_info(name, 1, [1, 1, *[None] * rank]) for name in "xy")
    node = helper.make_node(op, ["x", "w"] if op == "Conv" else ["x"], ["y"], **attributes)
    graph = helper.make_graph([node], "g", [x], [y], weights if op == "Conv" else [])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=9)
    if op == "Conv":  # Equal taps in a depthwise filter would be a blur already.
        model.graph.input.append(helper.make_tensor_value_info("w", 1, [1, 1, *kernel]))
    changed = onnxshift.antialias(model, size, stem=True, patch_embeddings=True)
    too_wide = op == "AveragePool" and max(*kernel, *strides) > size
    assert (changed.graph.node[0] == node) == too_wide

    for length in (29, 30):
        ramp = np.indices((length, *[length - 20] * (rank - 1)))[0][None, None].astype(np.float32)
        before, after = run(model, ramp), run(changed, ramp, library=True)
        assert after.shape == before.shape
        if rank == 1:
            middle = before.shape[2] // 2
            drift = abs(after[0, 0, middle] - before[0, 0, middle])
            has_centre = size % 2 and (op != "AveragePool" or kernel[0] % 2)
            assert drift < (1e-4 if has_centre else 0.5001)


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (f"y = {STRIDED}(x, w3)", "the stem"),
        ("c = Conv(x, w1) y = Conv<strides=[2,2]>(c, w2)", "patch embedding"),
        ("c = Conv(x, w1) y = Conv<strides=[2,2], group=4>(c, binomial)", "a blur already"),
        ("y = MaxPool<strides=[2,2], kernel_shape=[2,2], dilations=[2,2]>(x)", "dilated"),
        ("m, i = MaxPool<strides=[2,2], kernel_shape=[2,2]>(x) y = Cast<to=1>(i)", "indices"),
        ("y = AveragePool<strides=[5,5], kernel_shape=[5,5]>(x)", "wider than the 3-tap filter"),
        ("y = LpPool<strides=[2,2], kernel_shape=[2,2]>(x)", "only Conv, MaxPool and AveragePool"),
        (f"q = QuantizeLinear(x, six) d = DequantizeLinear(q, six) y = {STRIDED}(d, w3)", "quantized"),
    ],
)
def test_what_is_skipped_has_a_reason_and_stays(body, reason):
    model = parse(body)
    _, report = antialias_with_report(model)
    (refusal,) = report.declined
    assert reason in refusal.reason
    assert list(map(onnx.printer.to_text, onnxshift.antialias(model).graph.node)) == list(
        map(onnx.printer.to_text, model.graph.node)
    )


@pytest.mark.parametrize("version", [7, 10])
def test_the_model_zoos_old_opsets_are_taken(version):
    body = f"c = {STRIDED}(x, w3) r = Clip<min=0.0, max=6.0>(c) y = Softmax(r)"
    old = parse(body)
    old.opset_import[0].version = version
    dense = np.exp(blur(np.clip(run(parse(f"y = {DENSE}(x, w3)")), 0, 6)))
    expected = dense / dense.sum((1, 2, 3), keepdims=True)
    assert relative_error(run(onnxshift.antialias(old, stem=True)), expected) < 1e-5
    old = parse(f"c = {STRIDED}(x, w3) y = Upsample<scales=[1.0,1.0,2.0,2.0]>(c)")
    old.opset_import[0].version = 7
    expected = blur(run(parse(f"y = {DENSE}(x, w3)"))).repeat(2, 2).repeat(2, 3)
    assert relative_error(run(onnxshift.antialias(old, stem=True)), expected) < 1e-5


def test_twice_equals_once():
    once = onnxshift.antialias(
        parse(f"p = MaxPool<strides=[2,2], kernel_shape=[2,2]>(x) c = Conv(p, w1) y = {STRIDED}(c, w3)")
    )
    assert onnxshift.antialias(once).graph.node == once.graph.node


@pytest.mark.parametrize("size", [0, 1, 8])
def test_a_filter_size_out_of_range_is_refused(size):
    with pytest.raises(OnnxShiftError, match="from 2 to 7"):
        onnxshift.antialias(parse("y = Relu(x)"), size)


@pytest.mark.parametrize("size", ["even", "odd"])
def test_a_tensorflow_export_equals_the_surgery_in_tensorflow(size):
    """tf2onnx's dynamic, channels-last export of a stem, a max pool and a strided residual block, all SAME.

    The recorded outputs are TensorFlow's own, with the layers at stride 1 and the blurs written out.
    """
    recorded = np.load(DATA / "antialias" / "tf_residual.npz")
    changed = onnxshift.antialias(DATA / "antialias" / "tf_residual.onnx")
    assert relative_error(run(changed, recorded[size]), recorded[f"{size}:surgery"]) < 1e-5


def test_an_anti_aliased_export_keeps_its_own_blurs():
    _, report = antialias_with_report(DATA / "exports" / "timm_resnetblur18_narrow__dynamo_dyn.onnx")
    assert Counter(refusal.reason for refusal in report.declined)["it is a blur already"] == 4
    assert [fusion.sources for fusion in report.fused] == [("shortcut Conv",)] * 3
