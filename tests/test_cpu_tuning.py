"""What a CPU session does on top of `optimize`: merged offset convolutions, the blocked layout, Winograd."""

import collections
import platform

import numpy as np
import onnx
import onnxruntime
import pytest

import onnxshift
from onnxshift import models, opset
from onnxshift.measure.error import relative_error
from onnxshift.session import handover, stages
from onnxshift.session.options import Request
from onnxshift.session.providers import Target
from onnxshift.session.tuning import compiler, winograd
from tests.rewriting import STOCK_HAS_DEFORM_CONV, loaded, stock

needs_blocks = pytest.mark.skipif(
    platform.machine() not in ("x86_64", "AMD64"), reason="the runtime has its blocked layout on x86 only"
)
SMALL, PARSED = (2, 32, 19, 23), (1, 32, 17, 21)


def tuned_ops(model):
    tuned, report = loaded(model)
    assert report.tuned, report.why_not_tuned
    return collections.Counter(node.op_type for node in tuned.graph.node)


def assert_same_as_stock(model):
    """A runtime without DeformConv runs that layer as GridSample."""
    x = np.random.default_rng(0).standard_normal(PARSED, np.float32)
    feeds = {"x": x} if model.graph.name == "g" else models.example_inputs(model)
    judge = stock(model if STOCK_HAS_DEFORM_CONV else onnxshift.lower(model, deform_conv=False))
    session = onnxshift.InferenceSession(model.SerializeToString())
    assert session.report.tuned, session.report.why_not_tuned
    for got, expected in zip(session.run(None, feeds), judge.run(None, feeds), strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-4 * expected.std())


def parse(body, outputs="y", **weights):
    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["": 19, "ai.onnxshift": 1]>'
        f"g (float{list(PARSED)} x) => ({outputs}) {{{body}}}"
    )
    rng = np.random.default_rng(3)
    for name, value in weights.items():
        array = (0.1 * rng.standard_normal(value)).astype(np.float32) if isinstance(value, tuple) else value
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    return onnx.shape_inference.infer_shapes(model)


def blur_filter(channels):
    return np.tile(np.outer([1, 2, 1], [1, 2, 1]).astype(np.float32) / 16, (channels, 1, 1, 1))


@needs_blocks
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("build", "reorders"),
    [
        (lambda **o: models.resnet((1, 3, 67, 75), 10, width=16, classes=5, **o), 1),
        (lambda **o: models.resnet((1, 3, 64, 53), 10, width=16, classes=5, deformable=True, **o), 1),
        (lambda **o: models.centernet_neck(SMALL, (16, 48), **o), 1),
        (lambda **o: models.birefnet_pyramid(SMALL, 16, (1, 3, 5), **o), 2),
    ],
)
def test_a_network_is_reordered_only_at_its_ends(build, reorders, dynamic):
    model = build(dynamic=dynamic)
    ops = tuned_ops(model)
    assert ops["ReorderInput"] + ops["ReorderOutput"] == reorders
    assert ops["Conv3x3"] > 0
    assert ops["Sigmoid"] == ops["MaxPool"] == 0
    assert_same_as_stock(model)


@pytest.mark.parametrize("channels", [4, 20, 24, 32, 37])
@pytest.mark.parametrize("filters", [3, 16, 40])
def test_channels_that_fill_no_block(channels, filters):
    assert_same_as_stock(models.centernet_neck((1, channels, 14, 13), (filters, channels)))
    body = f"""a = Conv(x, first)
               sides = Constant<value_ints=[0, 0, 1, 1, 0, 0, 1, 1]>()
               padded = Pad<mode="reflect">(a, sides)
               b = Conv<group={channels}, strides=[2, 2]>(padded, blur, bias)
               y = Conv(b, last)"""
    weights = {"first": (channels, 32, 1, 1), "bias": (channels,), "last": (filters, channels, 1, 1)}
    model = parse(body, outputs="y, b", blur=blur_filter(channels), **weights)
    assert tuned_ops(model)["BlurPool"] == 1
    assert_same_as_stock(model)


@needs_blocks
@pytest.mark.parametrize(("channels", "filters"), [(20, 32), (32, 28), (44, 20)])
def test_conv_blur_pools_pad_their_shared_filters_once(channels, filters):
    layer = """c{0} = Conv<pads=[1, 1, 1, 1]>(a{0}, w, bias) r{0} = Relu(c{0})
               b{0} = Conv<group={1}, strides=[2, 2]>(r{0}, blur)"""
    body = f"""a0 = Conv(x, first) a1 = Conv(x, second) {layer.format(0, filters)} {layer.format(1, filters)}
               p = Conv(b0, last) q = Conv(b1, last) y = Add(p, q)"""
    weights = {"first": (channels, 32, 1, 1), "second": (channels, 32, 1, 1), "last": (16, filters, 1, 1)}
    model = parse(body, w=(filters, channels, 3, 3), bias=(filters,), blur=blur_filter(filters), **weights)
    one, other = (node for node in loaded(model)[0].graph.node if node.op_type == "ConvBlurPool")
    assert one.input[1] == other.input[1]
    assert tuned_ops(model)["ReorderOutput"] == 1
    assert_same_as_stock(model)


PACKED = """all = Conv<pads=[1, 1, 1, 1]>(x, field, field_bias)
            a, b, logits = Split<axis=1, num_outputs=3>(all)
            offset = Concat<axis=1>({order})
            gate = Sigmoid(logits)
            mask = Mul(gain, gate)
            y = DeformConv<pads=[1, 1, 1, 1]>(x, w, offset, bias, mask)"""
PACKED_WEIGHTS = {"field": (27, 32, 3, 3), "field_bias": (27,), "w": (16, 32, 3, 3), "bias": (16,)}


@pytest.mark.parametrize("order", ["a, b", "b, a", "logits, a"])
@pytest.mark.parametrize("outputs", ["y", "y, gate"])
def test_a_split_convolution_feeds_the_layer_directly_unless_something_else_reads_it(order, outputs):
    model = parse(PACKED.format(order=order), outputs=outputs, gain=np.float32(2), **PACKED_WEIGHTS)
    assert tuned_ops(model)["Split"] == (outputs != "y")
    assert_same_as_stock(model)


def test_saturated_mask_logits():
    weights = PACKED_WEIGHTS | {"field_bias": np.float32([0] * 18 + [-1e4, -90, -20, -5, 0, 5, 20, 90, 1e4])}
    assert_same_as_stock(parse(PACKED.format(order="a, b"), gain=np.float32(1), **weights))


def test_padding_does_not_hide_offsets_of_the_wrong_depth():
    body = """offset = Conv<pads=[1, 1, 1, 1]>(x, field)
              y = ai.onnxshift.DeformConv<pads=[1, 1, 1, 1]>(x, w, offset)"""
    model = parse(body, outputs="float[1, 16, 17, 21] y", field=(20, 32, 3, 3), w=(16, 32, 3, 3))
    with pytest.raises(Exception, match="offset"):
        session = onnxshift.InferenceSession(opset.attach(model).SerializeToString())
        session.run(None, {"x": np.ones(PARSED, np.float32)})


@pytest.mark.parametrize("value", [np.inf, np.nan])
def test_winograd_keeps_a_bad_pixel_to_the_outputs_that_read_it(value):
    body = """a = Conv<pads=[1, 1, 1, 1]>(x, w)
              y = Add(a, x)
              b = Pad<mode="reflect">(y, pads)
              z = Conv<group=32, strides=[2, 2]>(b, blur)"""
    model = parse(
        body, outputs="y, z", w=(32, 32, 3, 3), pads=np.array([0, 0, 1, 1] * 2), blur=blur_filter(32)
    )
    x = np.random.default_rng(0).standard_normal(PARSED, np.float32)
    x[0, 5, 9, 10] = value
    y, _ = onnxshift.InferenceSession(model.SerializeToString()).run(None, {"x": x})
    expected, _ = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x})
    assert (~np.isfinite(y)).sum() == 32 * 9
    np.testing.assert_allclose(y, expected, atol=1e-4)


@needs_blocks
@pytest.mark.parametrize(
    ("sizes", "expected"), [("1,32,11,11", 1), ("n,32,11,11", 1), ("3,32,11,11", 2), ("n,32,h,w", 2)]
)
def test_a_small_image_stays_with_the_runtime(sizes, expected):
    body = """a = Conv(x, w) r = Relu(a) t = Add(r, a)
              b = Conv<group=32, strides=[2, 2]>(t, blur) c = Conv(b, w) y = Relu(c)"""
    model = parse(body, "float[?,?,?,?] y", w=(32, 32, 3, 3), blur=blur_filter(32))
    model.graph.input[0].CopyFrom(onnx.parser.parse_graph(f"g (float[{sizes}] x) => (x) {{}}").input[0])
    model.graph.output[0].type.tensor_type.ClearField("shape")
    assert tuned_ops(model)["Conv3x3"] == expected


def test_subgraphs_with_convolutions_of_their_own():
    branch = "() => (float[?,?,?,?] r) { k = Neg(w) c = Conv(b, k) s = Sigmoid(c) r = Conv(s, k) }"
    body = f"""a = Conv(x, w)
               b = Conv<group=32>(a, blur)
               c0 = Conv(b, w)
               top = ReduceMax<keepdims=0>(c0)
               flag = Cast<to=9>(top)
               y = If(flag)<then_branch=one {branch}, else_branch=two {branch}>"""
    assert_same_as_stock(parse(body, w=(32, 32, 3, 3), blur=blur_filter(32)))


def test_a_model_whose_only_custom_nodes_come_from_tuning():
    body = "a = Conv(x, w) y = GridSample(a, grid)"
    model = parse(body, "float[?,?,?,?] y", w=(32, 32, 3, 3), grid=(1, 4, 5, 2))
    feeds = {"x": np.random.default_rng(0).standard_normal(PARSED, np.float32)}
    expected = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)
    modes = {"interpolation_mode": 0, "padding_mode": 0, "align_corners": 0}
    model.graph.node[1].CopyFrom(
        onnx.helper.make_node("grid_sampler", ["a", "grid"], ["y"], domain="mmcv", **modes)
    )
    session = onnxshift.InferenceSession(model.SerializeToString())
    assert relative_error(session.run(None, feeds), expected) < 1e-5


@pytest.mark.parametrize("quantized", [False, True])
def test_a_blocked_blur_is_left_to_the_runtime(quantized):
    tail = "q = QuantizeLinear(c, step) y = DequantizeLinear(q, step)" if quantized else "y = Abs(c)"
    body = f"a = Conv(x, w) b = Conv<group=32>(a, blur) c = Conv(b, w) {tail}"
    model = parse(body, w=(32, 32, 1, 1), blur=blur_filter(32), step=np.float32(0.1))
    report = loaded(model)[1]
    assert not report.fused and report.tuned == (not quantized)


def options_with(**settings):
    options = onnxruntime.SessionOptions()
    for name, value in settings.items():
        options.add_session_config_entry(name, value) if "." in name else setattr(options, name, value)
    return options


@pytest.mark.parametrize(
    ("settings", "keywords", "reason"),
    [
        ({}, {"tune": False}, "tune=False"),
        ({"graph_optimization_level": onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED}, {}, "are off"),
        ({}, {"disabled_optimizers": {"NchwcTransformer"}}, "are disabled"),
        ({"optimization.disable_specified_optimizers": "ConvBNFusion"}, {}, "disable_specified"),
    ],
)
def test_the_report_says_why_a_session_is_not_tuned(settings, keywords, reason):
    model = models.centernet_neck(SMALL, (16,))
    feeds, content = models.example_inputs(model), model.SerializeToString()
    session = onnxshift.InferenceSession(content, options_with(**settings), **keywords)
    assert not session.report.tuned
    assert reason in session.report.why_not_tuned
    assert [fusion.op_type for fusion in session.report.fused] == ["DeformConv"]
    expected = stock(onnxshift.lower(model, deform_conv=False)).run(None, feeds)
    np.testing.assert_allclose(session.run(None, feeds), expected, atol=1e-4)


@needs_blocks
def test_tune_true_takes_a_model_with_none_of_our_layers():
    model = models.resnet((1, 3, 67, 75), 10, blur=0, width=16, classes=5)
    feeds, content = models.example_inputs(model), model.SerializeToString()
    assert "tune=True" in onnxshift.InferenceSession(content).report.why_not_tuned
    assert "Conv3x3" in [node.op_type for node in loaded(model, tune=True)[0].graph.node]
    session = onnxshift.InferenceSession(content, tune=True)
    assert session.report.tuned
    np.testing.assert_allclose(session.run(None, feeds), stock(model).run(None, feeds), atol=1e-4)


def test_a_failure_while_tuning_leaves_a_fused_session_and_a_reason(monkeypatch):
    monkeypatch.setattr(compiler, "_chosen", [(lambda *_: 1 / 0, 8)])
    model = models.resnet((1, 3, 40, 33), 10, width=16, classes=5)
    session, feeds = onnxshift.InferenceSession(model.SerializeToString()), models.example_inputs(model)
    assert "division by zero" in session.report.why_not_tuned
    assert session.report.fused
    np.testing.assert_allclose(session.run(None, feeds), stock(model).run(None, feeds), atol=1e-4)


def test_layers_that_share_weights_still_share_them():
    step = """o{0} = Conv<pads=[1,1,1,1]>(h{0}, field) l{0} = Conv<pads=[1,1,1,1]>(h{0}, gate)
        m{0} = Sigmoid(l{0}) d{0} = DeformConv<pads=[1,1,1,1]>(h{0}, w, o{0}, , m{0}) n{0} = Mul(d{0}, gain)
        c{0} = Conv<pads=[1,1,1,1]>(n{0}, v) h{1} = Relu(c{0})"""
    weights = {"field": (18, 32, 3, 3), "gate": (9, 32, 3, 3), "gain": (32, 1, 1)}
    weights |= dict.fromkeys("wv", (32, 32, 3, 3))

    def tuned_bytes(steps):
        body = "h0 = Abs(x) " + " ".join(step.format(index, index + 1) for index in range(steps))
        tuned, _ = loaded(parse(body, f"float[?,?,?,?] h{steps}", **weights))
        return sum(len(tensor.raw_data) for tensor in tuned.graph.initializer)

    assert tuned_bytes(12) < 1.2 * tuned_bytes(2)


def test_without_a_blocked_layout_only_the_offset_convolutions_are_merged(monkeypatch):
    monkeypatch.setattr(compiler, "_chosen", [(None, None)])
    model = models.centernet_neck(SMALL, (16,))
    assert tuned_ops(model) == {"Conv": 1, "DeformConv": 1}
    assert_same_as_stock(model)


def test_weights_in_constant_nodes_are_handed_over_like_any_other(monkeypatch):
    model = models.resnet((1, 3, 40, 33), 10, width=16, classes=5)
    nodes = [onnx.helper.make_node("Constant", [], [t.name], value=t) for t in model.graph.initializer]
    model.graph.ClearField("initializer")
    model.graph.node.extend(nodes)
    monkeypatch.setattr(handover, "LARGE_BYTES", 100_000)
    with stages.prepared(Request(model.SerializeToString(), options_with(), False, {}), Target()) as prepared:
        assert isinstance(prepared.source, str)
    assert_same_as_stock(model)


@needs_blocks
def test_a_tuned_model_that_the_runtime_refuses_is_loaded_without_tuning(monkeypatch):
    def spoil(model, *_):
        model.graph[0].op_type = "Spoiled"

    monkeypatch.setattr(winograd, "replace_convolutions", spoil)
    model = models.resnet((1, 3, 40, 33), 10, width=16, classes=5)
    session, feeds = onnxshift.InferenceSession(model.SerializeToString()), models.example_inputs(model)
    assert "Spoiled" in session.report.why_not_tuned
    assert session.report.fused
    np.testing.assert_allclose(session.run(None, feeds), stock(model).run(None, feeds), atol=1e-4)
