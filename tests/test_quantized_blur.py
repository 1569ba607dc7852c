"""Files from the runtime's own quantizer get integer blurs, within one step of stock."""

import numpy as np
import onnx
import onnxruntime
import pytest

import onnxshift
from onnxshift import models
from onnxshift.graph.parse import Parsed
from onnxshift.measure.error import relative_error
from onnxshift.session.providers import Target
from onnxshift.session.screen import screen
from tests.quantizing import as_it_runs, by_the_runtime, op_counts, run, samples
from tests.rewriting import binomial, build, loaded, noise, our_ops

SHAPE = (2, 12, 13, 10)
GAINS = noise(12, 1, 1, 1)
BLURS = {
    "reflect": lambda: models.blur_pool(SHAPE),
    "zero border": lambda: models.blur_pool(SHAPE, 5, border="zero"),
    "7 taps": lambda: models.blur_pool(SHAPE, 7, border="edge", strides=[1, 3]),
    "max": lambda: models.max_blur_pool(SHAPE, 4, max_kernel_shape=[3, 2], max_pads=[1, 0, 1, 1]),
    "batch norm": lambda: build(
        'c = Conv<group=12, strides=[2,2], auto_pad="SAME_UPPER">(x, w, b) y = Relu(c)',
        SHAPE,
        w=binomial(12, 4, 4) * GAINS,
        b=noise(12),
    ),
}
FORMS = {
    "QDQ": {},
    "QOperator": {"form": "QOperator"},
    "int8": {"activations": "QInt8"},
    "uint8 weights": {"weights": "QUInt8", "per_channel": False},
    "float weights and bias, rounded in the graph": {
        "extra_options": {"AddQDQPairToWeight": True, "QuantizeBias": False}
    },
}


def last_step(model):
    last = next(node for node in model.graph.node if node.output[0] == model.graph.output[0].name)
    return next(onnx.numpy_helper.to_array(t) for t in model.graph.initializer if t.name == last.input[1])


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("blur", BLURS)
def test_a_session_is_within_one_step_of_stock(blur, form, tmp_path):
    model = by_the_runtime(BLURS[blur](), tmp_path, **FORMS[form])
    (feeds,) = samples(model, 1, seed=1)
    session = onnxshift.InferenceSession(model.SerializeToString())
    (fusion,) = session.report.fused
    assert fusion.op_type.startswith("Quantized") and "Pad" not in op_counts(loaded(model)[0])
    (expected,) = run(model, feeds, onnxruntime.InferenceSession)
    steps = (session.run(None, feeds)[0] - expected) / last_step(model)
    without_library = run(onnxshift.optimize(model), feeds, onnxruntime.InferenceSession)[0]
    assert np.abs(without_library - expected).max() < 1.01 * last_step(model)
    assert np.abs(steps).max() < 1.01 and np.abs(steps).mean() < 0.01


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_nothing_stands_between_the_integer_layers_of_a_saved_file(form, tmp_path):
    model = by_the_runtime(models.resnet((1, 3, 64, 64), 10, width=8, classes=10), tmp_path, form)
    optimized = onnxshift.optimize(model)
    onnx.checker.check_model(optimized)
    ops = op_counts(as_it_runs(optimized, tmp_path))
    assert (ops["QuantizedMaxBlurPool"], ops["QuantizedBlurPool"], ops["Pad"]) == (1, 3, 0)
    assert (ops["QuantizeLinear"], ops["DequantizeLinear"]) == (1, 1) and ops["Transpose"] <= 2
    assert onnxshift.optimize(optimized) == optimized
    assert all("QLinearConv" in [node.op_type for node in body.node] for body in optimized.functions)
    (feeds,) = samples(model, 1, seed=1)
    (expected,) = run(model, feeds, onnxruntime.InferenceSession)
    for kind in (onnxshift.InferenceSession, onnxruntime.InferenceSession):
        np.testing.assert_allclose(run(optimized, feeds, kind)[0], expected, atol=3.01 * last_step(model))


def test_other_providers_and_lower_keep_the_file_as_it_is(tmp_path):
    model = by_the_runtime(models.blur_pool(SHAPE), tmp_path)
    assert op_counts(onnxshift.lower(model)) == op_counts(model)
    assert not our_ops(loaded(model, Target(on_cpu=False))[0])


@pytest.mark.parametrize("layer", ["Conv<group=4>(p, w)", "DeformConv(p, dense, offsets)"])
def test_a_lowered_int8_file_opens_at_opset_21(layer):
    """The runtime breaks such a file where it copies a rounding across a Slice or a Reshape."""
    body = f"""{ROUNDED} t = Pad<mode="reflect">(b, pads) u = QuantizeLinear(t, s, z)
        p = DequantizeLinear(u, s, z) c = {layer} {RESULT}"""
    weights = {"dense": noise(4, 4, 1, 1) / 2, "offsets": noise(2, 2, 11, 10)}
    old, new = (
        build(body, opset=opset, s=0.05, z=np.int8(3), pads=[0, 0, 1, 1] * 2, **weights) for opset in (19, 21)
    )
    (feeds,) = samples(new, 1)
    found = run(onnxshift.lower(new, deform_conv=False, slice_pads=True), feeds, onnxruntime.InferenceSession)
    assert relative_error(found, run(old, feeds)) < 0.02


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_the_quick_screen_passes_a_learned_depthwise_layer(form, tmp_path):
    layer = build("y = Conv<group=12>(x, w)", SHAPE, w=noise(12, 1, 3, 3))
    assert screen(Parsed(by_the_runtime(layer, tmp_path, form))) is not None


ROUNDED = "a = QuantizeLinear(x, s, z) b = DequantizeLinear(a, s, z)"
FILTER = "f = DequantizeLinear(q, s)"
RESULT = "d = QuantizeLinear(c, s, z) y = DequantizeLinear(d, s, z)"


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (f"{ROUNDED} c = Conv<group=4>(b, w) {RESULT}", "inside a quantized region"),
        (f"{FILTER} c = Conv<group=4>(x, f) {RESULT}", "its input or its output is not"),
        (f"{ROUNDED} {FILTER} y = Conv<group=4>(b, f)", "its input or its output is not"),
        (f"{ROUNDED} {FILTER} c = Conv<group=4, dilations=[2,2]>(b, f) {RESULT}", "dilated"),
        (
            f"a = QuantizeLinear(x, each) b = DequantizeLinear(a, each) "
            f"{FILTER} c = Conv<group=4>(b, f) {RESULT}",
            "more than one scale",
        ),
        (
            f"{ROUNDED} {FILTER} c = Conv<group=4>(b, f) d = QuantizeLinear(c, s) y = DequantizeLinear(d, s)",
            "different integer types",
        ),
    ],
)
def test_nothing_is_quantized_unasked(body, reason):
    integers = (binomial(4, 3, 3) * 16).astype(np.int8)
    model = build(body, s=0.05, z=np.int8(3), q=integers, each=[0.1, 0.2, 0.3, 0.4])
    report = onnxshift.InferenceSession(model.SerializeToString()).report
    assert not report.fused and [reason in each.reason for each in report.declined] == [True]


@pytest.mark.parametrize(("fill", "is_absorbed"), [("z", True), ("other", False)])
def test_an_integer_pad_is_a_zero_border_only_if_it_holds_the_zero_point(fill, is_absorbed):
    body = (
        f"a = QuantizeLinear(x, s, z) p = Pad(a, pads, {fill}) "
        "c = QLinearConv<group=4>(p, s, z, q, step, none, s, z) y = DequantizeLinear(c, s, z)"
    )
    numbers = {"s": 0.05, "step": 0.06, "z": np.uint8(100), "other": np.uint8(0), "none": np.int8(0)}
    model = build(body, q=(binomial(4, 3, 3) * 16).astype(np.int8), pads=[0, 0, 1, 2, 0, 0, 1, 0], **numbers)
    assert ("Pad" not in op_counts(loaded(model)[0])) == is_absorbed
    (feeds,) = samples(model, 1)
    np.testing.assert_allclose(run(model, feeds), run(model, feeds, onnxruntime.InferenceSession), atol=0.051)
