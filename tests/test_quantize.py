"""`onnxshift.quantize`: what it rounds, what it leaves exact, and where the result runs."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import onnxshift
from onnxshift import OnnxShiftError, models
from onnxshift.graph.load import load_model
from onnxshift.measure.error import relative_error
from onnxshift.quantization import layer_losses, round_model
from onnxshift.samples import read_samples
from tests.quantizing import Reader, as_it_runs, op_counts, quantized, run, samples
from tests.rewriting import STOCK_HAS_DEFORM_CONV, build, noise, our_ops

EXPORTS = Path(__file__).parent / "data" / "exports"
STOCK = onnxruntime.InferenceSession
NETWORKS = {
    "blurred": lambda: models.resnet((1, 3, 64, 64), 10, width=8, classes=10),
    "deformable": lambda: models.resnet((1, 3, 64, 64), 10, blur=0, deformable=True, width=8, classes=10),
    "pyramid": lambda: models.birefnet_pyramid((1, 8, 10, 12), 8, (1, 3)),
}


def error(model, result, feeds=None):
    feeds = feeds or samples(model, 1)[0]
    return relative_error(run(result, feeds), run(model, feeds))


def weights(*shape):
    return noise(*shape) / np.sqrt(np.prod(shape[1:]))


@pytest.fixture(scope="module", params=NETWORKS)
def pair(request):
    model = NETWORKS[request.param]()
    return model, quantized(model)


def test_a_network_is_near_its_original_with_the_library_and_without(pair):
    model, result = pair
    onnx.checker.check_model(result, full_check=True)
    assert [result.graph.input, result.graph.output] == [model.graph.input, model.graph.output]
    assert our_ops(result) and all(op.startswith("Quantized") for op in our_ops(result))
    (feeds,) = samples(model, 1, seed=1)
    assert 1e-3 < error(model, result, feeds) < 0.08
    assert relative_error(run(result, feeds, STOCK), run(result, feeds)) < 0.02


def test_a_saved_file_stays_integer_and_channels_last_with_the_library_alone(pair, tmp_path):
    ops = op_counts(as_it_runs(pair[1], tmp_path))
    assert ops["QuantizeLinear"] == 1 and ops["DequantizeLinear"] <= 1 and ops["Transpose"] <= 2
    assert not {"Conv", "Gemm", "Pad", "Add", "Relu", "Sigmoid", "Concat", "BatchNormalization"} & set(ops)


@pytest.mark.parametrize("deform_conv", [False, True][: 1 + STOCK_HAS_DEFORM_CONV])
def test_lowering_gives_an_ordinary_qdq_file(pair, deform_conv):
    model, result = pair
    lowered = onnxshift.lower(result, deform_conv)
    onnx.checker.check_model(lowered, full_check=True)
    assert not lowered.functions and {node.domain for node in lowered.graph.node} == {""}
    makers = {name: node.op_type for node in lowered.graph.node for name in node.output}
    for node in lowered.graph.node:
        assert node.op_type != "Transpose" or not deform_conv
        if node.op_type in ("Conv", "DeformConv"):
            assert makers[node.input[0]] == makers[node.input[1]] == "DequantizeLinear"
    (feeds,) = samples(model, 1)
    assert relative_error(run(lowered, feeds, STOCK), run(result, feeds)) < 0.04


@pytest.mark.parametrize(
    ("name", "op_type"),
    [
        ("synthetic_mmdeploy_mdcn_c16_g1_og2", "QuantizedDeformConv"),
        ("synthetic_internimage_dcnv3_scale2", "QuantizedDeformConv"),
        ("gatherdcn_nd_birefnet_k3_bn_relu__legacy_static_fp16keepio", "QuantizedDeformConv"),
        ("aacnn_k4_reflect_s2_fp16__legacy_static", "QuantizedBlurPool"),
        ("portable_nested_if", "QuantizedBlurPool"),
        ("aacnn_blur_bn_k3__legacy_static", "QuantizedBlurPool"),
        ("tf_maxblur_k5_same_fusedbn__tf2onnx_dyn", "QuantizedMaxBlurPool"),
    ],
)
def test_it_takes_what_optimize_takes(name, op_type):
    arrays = np.load(EXPORTS / f"{name}.npz")
    feeds = {key[3:]: arrays[key] for key in arrays if key.startswith("in:")}
    expected = [arrays[key] for key in arrays if key.startswith("out:")]
    for source in (EXPORTS / f"{name}.onnx", onnxshift.optimize(EXPORTS / f"{name}.onnx", "cpu")):
        result = quantized(source, Reader([feeds]))
        assert op_type in our_ops(result)
        found = run(result, feeds)
        assert found[0].dtype == expected[0].dtype and relative_error(found, expected) < 0.05


def test_offsets_and_masks_are_never_rounded():
    body = """
        f = Conv<pads=[1,1,1,1]>(x, field) g = Mul(f, gain) o = Tanh(g)
        e = Conv<pads=[1,1,1,1]>(x, mask) m = Abs(e)
        y = DeformConv<pads=[1,1,1,1]>(x, w, o, b, m)"""
    shapes = {"field": (18, 4, 3, 3), "mask": (9, 4, 3, 3), "w": (6, 4, 3, 3)}
    model = build(body, gain=2.0, b=noise(6), **{name: weights(*shape) for name, shape in shapes.items()})
    result = quantized(model)
    assert our_ops(result) == ["QuantizedConvToFloat"] * 2 + ["QuantizedDeformConv"]
    assert op_counts(result)["QuantizeLinear"] == 1
    assert error(model, result) < 0.1  # The mask reaches 3, so the samples need a wider range than x has.


@pytest.mark.parametrize("same", ["SAME_UPPER", "SAME_LOWER"])
def test_a_strided_offset_convolution_keeps_its_same_padding(same):
    body = f"""o = Conv<strides=[2,2], auto_pad="{same}">(x, field)
        y = DeformConv<strides=[2,2], pads=[1,1,1,1]>(x, w, o)"""
    model = build(body, field=weights(18, 4, 3, 3), w=weights(6, 4, 3, 3))
    result = quantized(model)
    assert "QuantizedConvToFloat" in our_ops(result) and error(model, result) < 0.05


CHAIN = """
    [first] a = Conv(x, w1) b = BatchNormalization(a, up, shift, shift, up) c = Relu(b)
    [second] d = Conv(c, w2, shift) e = Relu(d)
    [third] y = Conv(e, w1, shift)"""


def chain(w2=None, **settings):
    w2 = weights(4, 4, 3, 3) if w2 is None else w2
    return build(CHAIN, w1=weights(4, 4, 1, 1), w2=w2, up=1 + noise(4) ** 2, shift=noise(4) / 4, **settings)


@pytest.mark.parametrize("opset", [9, 19])
def test_a_plain_model_gets_a_plain_file(opset, tmp_path):
    result = quantized(model := chain(opset=opset))
    assert not result.functions and error(model, result) < 0.04
    assert op_counts(as_it_runs(result, tmp_path))["QLinearConv"] == 3


@pytest.mark.parametrize("keep", [["second"], "sec*"])
def test_a_kept_node_still_has_its_float_weights_when_it_runs(keep, tmp_path):
    model = chain()
    ops = op_counts(as_it_runs(quantized(model, keep_float=keep), tmp_path))
    assert (ops["QLinearConv"], ops["Conv"] + ops["FusedConv"]) == (2, 1)


def test_a_kept_deformable_layer_and_blur_stay_ours():
    for name, op_type in (("pyramid", "DeformConv"), ("blurred", "BlurPool")):
        model = NETWORKS[name]()
        kept = [node.name for node in onnxshift.optimize(model).graph.node if node.op_type == op_type][:1]
        result = quantized(model, keep_float=kept)
        assert our_ops(result).count(op_type) == 1 and error(model, result) < 0.08


def test_an_old_softmax_survives_the_raised_opset():
    model = build("a = Conv(x, w) y = Softmax<axis=1>(a)", opset=11, w=weights(4, 4, 1, 1))
    assert error(model, quantized(model)) < 0.03


def test_a_merged_offset_and_mask_convolution_answers_to_either_name():
    model = models.deformable_block((1, 8, 9, 8), 8)
    for conv in [node for node in model.graph.node if node.op_type == "Conv"]:
        assert our_ops(quantized(model, keep_float=[conv.name])) == ["QuantizedDeformConv"]


def test_the_samples_get_a_range_of_their_own():
    """The mask is large only where the input is small, so the product of their ranges is far too wide."""
    x, mask = noise(2, 4, 9, 8).astype(np.float32), np.full((2, 1, 9, 8), 0.1, np.float32)
    x[..., 0], mask[..., 0] = 0, 5
    inputs = ", float[2,2,9,8] o, float[2,1,9,8] m"
    model = build("y = DeformConv(x, w, o, , m)", inputs=inputs, w=weights(4, 4, 1, 1))
    feeds = {"x": x, "o": np.zeros((2, 2, 9, 8), np.float32), "m": mask}
    assert error(model, quantized(model, [feeds]), feeds) < 0.025


def test_other_readers_of_a_tensor_and_what_follows_the_last_layer_stay_exact():
    body = """
        s = Mul(x, x) y = Add(s, s)
        a = Conv(x, w) r = Relu(a) p = GlobalAveragePool(r) f = Flatten(p) z = Gemm(f, m)"""
    model = build(body, outputs=", float[?,?] z, float[?,?,?,?] a", w=weights(4, 4, 1, 1), m=noise(4, 600))
    (feeds,) = samples(model, 1)
    found, expected = run(quantized(model), feeds), run(model, feeds)
    np.testing.assert_array_equal(found[0], expected[0])
    assert len(np.unique(found[1])) > 256 and relative_error(found, expected) < 0.05


def test_a_branch_reads_a_quantized_layer_directly_and_through_a_transpose():
    body = """
        a = Conv(x, w) t = Transpose<perm=[0,1,3,2]>(a)
        y = If(flag) <then_branch = one () => (float[?,?,?,?] p) { p = Abs(a) },
                      else_branch = other () => (float[?,?,?,?] q) { q = Abs(t) }>"""
    model = build(body, inputs=", bool flag", w=weights(4, 4, 1, 1))
    data = [samples(model, 1)[0] | {"flag": np.array(flag)} for flag in (True, False)]
    result = quantized(model, data)
    assert all(error(model, result, feeds) < 0.03 for feeds in data)


def test_the_percentile_method_ignores_a_rare_huge_value():
    model, shape = chain(shape=("n", 4, "h", "w")), (2, 4, 80, 80)
    data = samples(model, shape=shape)
    data[0]["x"][0, 0, 0, 0] = 100
    errors = [error(model, quantized(model, data, method=each), data[1]) for each in ("minmax", "percentile")]
    assert errors[1] < errors[0] / 1.5


def test_the_layer_that_loses_most_is_named_and_keeping_it_helps():
    w2 = weights(4, 4, 3, 3) / 30
    w2[:, 0, 1, 1], w2[:, 0, 1, 2] = 5, -5  # These swamp the other weights, and cancel on a flat image.
    model, rng = chain(w2), np.random.default_rng(0)
    data = [{"x": np.tile(rng.standard_normal((2, 4, 1, 1), np.float32), (9, 8))} for _ in range(8)]
    loaded = load_model(model)
    read = read_samples(loaded, data)
    losses = layer_losses(round_model(loaded, read, reduce_range=True), read)
    assert losses[0].name == "second" and len(losses) == 3
    assert losses[0].error > 2 * losses[1].error > 0
    before, after = (error(model, quantized(model, data, keep_float=k), data[0]) for k in ([], ["second"]))
    assert after < before / 2


@pytest.mark.parametrize(
    ("model", "settings", "message"),
    [
        (chain, {"data": []}, "no sample data"),
        (chain, {"data": [{"x": np.zeros((2, 5, 9, 8), np.float32)}]}, r"has shape \[2, 5, 9, 8\]"),
        (chain, {"data": [{"x": np.full((2, 4, 9, 8), np.nan, np.float32)}]}, "holds NaN"),
        (chain, {"data": [{"x": np.full((2, 4, 9, 8), 3e38, np.float32)}]}, "not finite"),
        (chain, {"keep_float": ["secnd"]}, "no node is named 'secnd'.*'second'"),
        (chain, {"keep_float": ["*"]}, "no layer is left"),
        (chain, {"method": "best"}, "minmax, percentile"),
        (lambda: chain(np.full((4, 4, 3, 3), np.nan)), {}, "weights of 'second' are not finite"),
        (lambda: build("y = Abs(x)"), {}, "no layer can be quantized"),
        (lambda: quantized(chain()), {}, "quantized already"),
    ],
)
def test_a_mistake_is_named(model, settings, message):
    with pytest.raises(OnnxShiftError, match=message):
        onnxshift.quantize(source := model(), **{"data": samples(source), **settings})
