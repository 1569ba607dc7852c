"""Each custom spelling of a deformable convolution, against plain loops."""

import json

import numpy as np
import onnx
import pytest

import onnxshift
from onnxshift.graph.parse import Parsed
from onnxshift.graph.save import to_proto
from onnxshift.rewrite import optimize_with_report
from onnxshift.session.providers import Target
from onnxshift.session.screen import screen
from onnxshift.spec.dialects import DIALECTS
from tests.forms import run
from tests.rewriting import build, loaded, noise, our_ops
from tests.test_openmmlab import CONV, arrays, graph, mmcv_conv, node

SIZES = {name: CONV[name] for name in ("stride", "padding", "dilation")}
FIVE, FOUR, MMCV = "x offset mask w b", "x packed w b", "mmcv::MMCVModulatedDeformConv2d"
AS_TEXT = {f"{name}_{axis}": str(pair[at]) for name, pair in SIZES.items() for at, axis in enumerate("hw")}
SCALARS = dict(zip(("sh", "sw", "ph", "pw", "dh", "dw", "g", "og"), (2, 1, 2, 0, 1, 2, 2, 3), strict=True))
TORCHVISION = f"x w offset mask b {' '.join(SCALARS)}"
W, B = noise(4, 3, 3, 2), noise(4)
FEEDS = arrays(x=(2, 6, 5, 6), offset=(2, 36, 4, 4), logits=(2, 18, 4, 4))
FEEDS["packed"] = np.concatenate([FEEDS["offset"], FEEDS["logits"]], 1)
FEEDS["mask"] = 1 / (1 + np.exp(-FEEDS.pop("logits")))


def plugin(name, **attributes):
    made = node("Plugin", FOUR, **attributes)
    made.attribute.append(onnx.helper.make_attribute("name", name))
    return made


SPELLINGS = [
    node("MMCVDeformConv2d", "x offset w", **CONV, bias=0, im2col_step=32),
    node("MMCVModulatedDeformConv2d", FIVE, **CONV),
    node("DCNv2", FIVE, **SIZES, groups=2, deformable_group=3, namespace="", version="1"),
    node("yolact::DCNv2", FIVE, **AS_TEXT, groups="2", deformable_groups="3"),
    node("any.domain::_DCNv2", FIVE, **CONV, kernel_size=[3, 2]),
    node("DCN", FIVE, **CONV, deformable_groups=3),
    plugin("DCNv2", info=json.dumps(CONV)),
    node("DCNv2_TRT", FOUR, **CONV),
    node("ModulatedDeformConv2d", "x offset mask w", **SIZES, group=2, deformable_group=3),
    node("torchvision::deform_conv2d", f"{TORCHVISION} yes"),
    node("torchvision::deform_conv2d", f"{TORCHVISION.replace('mask', 'stand_in')} no"),
]


def screened(model):
    return screen(Parsed(model.SerializeToString()))


def model_of(nodes, feeds=FEEDS, version=11, dynamic=False, **constants):
    model = graph(
        nodes, feeds, version, dynamic, **{"w": W, "b": B, "stand_in": np.zeros((2, 1))} | constants
    )
    for name, value in (SCALARS | {"yes": True, "no": False}).items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.array(value), name))
    return model


def assert_every_route_gives(model, feeds, expected):
    """Returns the op types of the optimized model."""
    optimized, report = optimize_with_report(model)
    optimized = to_proto(optimized)
    assert our_ops(optimized) and not report.unknown and not report.notes
    lowered = onnxshift.lower(model, deform_conv=False)
    for result in (optimized, lowered):
        onnx.checker.check_model(result, full_check=True)
        assert {entry.domain for entry in result.opset_import} <= {"", "ai.onnxshift", "local"}
    session = onnxshift.InferenceSession(model.SerializeToString())
    assert not session.report.notes
    for y in (run(optimized, feeds, library=True), run(lowered, feeds), session.run(None, feeds)[0]):
        np.testing.assert_allclose(y, expected, atol=2e-4)
    return [each.op_type for each in optimized.graph.node]


@pytest.mark.parametrize("spelling", SPELLINGS, ids=lambda each: f"{each.domain}::{each.op_type}")
@pytest.mark.parametrize(("version", "dynamic"), [(9, True), (13, False)])
def test_each_spelling(spelling, version, dynamic):
    mask = FEEDS["mask"] if {"mask", "packed"} & set(spelling.input) else 1
    expected = mmcv_conv(FEEDS["x"], FEEDS["offset"], mask, W, **CONV)
    expected += B[:, None, None] * ("b" in spelling.input)
    model = model_of([spelling], version=version, dynamic=dynamic)
    ops = assert_every_route_gives(model, FEEDS, expected)
    assert dynamic or "packed" in spelling.input or ops == ["DeformConv"]


def test_every_row_is_tried():
    assert {row.op_type for row in DIALECTS if not row.refusal} == {each.op_type for each in SPELLINGS}


def test_a_provider_that_prefers_standard_ops_gets_them():
    model, report = loaded(model_of([SPELLINGS[2]]), Target(prefers_standard=True))
    assert report.fused and "DCNv2" not in [each.op_type for each in model.graph.node]


def test_a_weight_listed_as_an_input_can_be_fed():
    feeds = {name: FEEDS[name] for name in ("x", "offset", "mask")}
    nodes = [node("DCNv2", FIVE, "d", **CONV), node("Upsample", "d scales", mode="nearest")]
    model = model_of(nodes, feeds, version=9, b=0 * B, scales=np.array([1, 1, 2, 3]))
    model.ir_version = 4
    for tensor in model.graph.initializer:
        model.graph.input.append(
            onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
        )
    for w, b, fed in ((W, 0 * B, {}), (W[::-1], B, {"w": W[::-1].astype("f4"), "b": B.astype("f4")})):
        expected = mmcv_conv(*feeds.values(), w, **CONV) + b[:, None, None]
        assert_every_route_gives(model, feeds | fed, expected.repeat(2, 2).repeat(3, 3))


@pytest.mark.parametrize(
    ("bad", "reason"),
    [
        (node("org.openvinotoolkit::DeformableConv2D", "x offset w"), "border is ambiguous"),
        (node("DCNv2", FIVE), "lacks the attribute stride"),
        (
            node("DCNv2", FIVE, **CONV, deformable_group=1),
            "deform_groups is 3, but its deformable_group is 1",
        ),
        (node("DCNv2", FIVE, **CONV | {"padding": [2, 2, 0, 0]}), "not a height and a width"),
        (node("DCNv2", FIVE, **CONV | {"stride": 1.5}), "not whole numbers"),
        (node("DCNv2", FIVE, **CONV, use_sigmoid=1), "'use_sigmoid' is not known"),
        (node("DCNv2", FIVE, **CONV, kernel_size=3), "disagrees with the weights"),
        (node("DCNv2", "x w b offset mask", **CONV), "expected"),
        (node("DCNv2", "x mask offset w b", **CONV), "expected offset to be of shape [2, 36, 4, 4]"),
        (node("DCNv2", "x offset yes w b", **CONV), "element types"),
        (node("DCNv2", FIVE, **CONV | {"padding": [1, 0]}), "expected offset to be of shape [2, 36, 3, 4]"),
        (node(MMCV, FIVE, **CONV | {"padding": [3, 0]}), "expected offset to be of shape [2, 36, 5, 4]"),
        (node("DCNv2_TRT", FIVE, **CONV), "the inputs x, offset_logits, weight, bias"),
        (node("DCNv2_TRT", "x offset w b", **CONV), "expected offset_logits"),
        (node("DCNv2_TRT", FOUR, **CONV, use_mask=0), "says that it uses none"),
        (plugin("HSwish"), "the plugin 'HSwish'"),
        (plugin("DCNv2", info=""), "lacks the attribute stride"),
        (plugin("DCNv2", info="[1"), "not a JSON object"),
        (plugin("DCNv2", info=json.dumps(CONV), stride=1), "stride is 1, but its stride is 2"),
        (node("torchvision::deform_conv2d", f"{TORCHVISION} x"), "use_mask is not constant"),
        (node("DeformConv", "x offset w", **CONV), "not ONNX's DeformConv"),
    ],
    ids=lambda each: each if isinstance(each, str) else each.op_type,
)
def test_an_ambiguous_node_is_refused_with_the_cause(bad, reason):
    model = model_of([bad])
    (refusal,) = optimize_with_report(model)[1].declined
    assert reason in refusal.reason
    with pytest.raises(onnxshift.OnnxShiftError, match="cannot lower") as lowering:
        onnxshift.lower(model, deform_conv=False)
    with pytest.raises(Exception, match="ONNXRuntimeError") as opening:
        onnxshift.InferenceSession(model.SerializeToString())
    assert reason in str(lowering.value) and reason in str(opening.value)


def test_the_reason_survives_when_another_layer_is_fused():
    model = model_of([node("DCNv2", FIVE, "unused", **CONV), node("DCN", FIVE)])
    with pytest.raises(Exception, match="declined DCN 'y': it lacks the attribute stride"):
        onnxshift.InferenceSession(model.SerializeToString())


@pytest.mark.parametrize("op", ["DCNv2", "DeformConv"])
def test_a_layer_in_a_branch_that_never_runs(op):
    body = f"""y = If (never) <then_branch = a () => (float[] t) {{ t = {op} (x, w, x) }},
        else_branch = b () => (float[] e) {{ e = Neg (x) }}>"""
    model, x = build(body, opset=17, never=False), noise(2, 4, 9, 8).astype(np.float32)
    np.testing.assert_array_equal(run(onnxshift.optimize(model), {"x": x}), -x)
    session = onnxshift.InferenceSession(model.SerializeToString())
    np.testing.assert_array_equal(session.run(None, {"x": x})[0], -x)


def flat(field, height, width):
    batch, channels = field.shape[:2]
    return field.reshape(batch, -1)[:, : channels * height * width].reshape(batch, channels, height, width)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("sizes", [((7, 9), (7, 9)), ((3, 6), (4, 4))])
def test_mmcv_reads_an_oversized_offset_flat(sizes, dynamic):
    feeds = arrays(x=(2, 6, 5, 6), offset=(2, 36, *sizes[0]), mask=(2, 18, *sizes[1]))
    expected = mmcv_conv(feeds["x"], flat(feeds["offset"], 4, 4), flat(feeds["mask"], 4, 4), W, **CONV)
    model = model_of([node(MMCV, "x offset mask w", **CONV)], feeds, dynamic=dynamic)
    assert_every_route_gives(model, feeds, expected)
    if dynamic:
        with pytest.raises(Exception, match="Reshape"):
            onnxshift.InferenceSession(model.SerializeToString()).run(None, feeds | arrays(x=(2, 6, 40, 6)))


def test_an_oversized_offset_is_an_error_in_the_standard_op():
    model = build("y = DeformConv(x, w, o)", w=noise(4, 4, 3, 3), o=noise(2, 18, 9, 8))
    with pytest.raises(onnxshift.OnnxShiftError, match=r"expected offset to be of shape \[2, 18, 7, 6\]"):
        onnxshift.optimize(model)


@pytest.mark.parametrize(
    ("source", "field", "is_proven"),
    [
        ("x", {"strides": [2, 2], "pads": [1] * 4}, True),
        ("x", {"strides": [2, 2], "pads": [2] * 4, "dilations": [2, 2]}, True),
        ("pooled", {"pads": [1] * 4}, True),
        ("x", {"pads": [1] * 4}, False),  # DBNet
        ("x", {"strides": [2, 2], "pads": [1, 1, 1, 2]}, False),
    ],
)
def test_the_offsets_own_convolution_proves_its_size(source, field, is_proven):
    layer = {"stride": 2, "padding": 1, "dilation": 1, "groups": 1, "deform_groups": 1}
    predicting = [
        node("MaxPool", "x", "pooled", kernel_shape=[1, 1], strides=[2, 2]),
        node("Conv", f"{source} v", "field", **field),
        onnx.helper.make_node("Split", ["field"], ["a", "c", "logits"], axis=1),
        node("Concat", "a c", "offset", axis=1),
        node("Sigmoid", "logits", "mask"),
    ]
    feeds, weights = arrays(x=(2, 16, 7, 6)), {"w": noise(16, 16, 3, 3) / 8, "v": noise(27, 16, 3, 3) / 16}
    offset, mask = (
        flat(run(model_of([*predicting, node("Identity", name)], feeds, **weights), feeds), 4, 3)
        for name in ("offset", "mask")
    )
    model = model_of([*predicting, node(MMCV, "x offset mask w", **layer)], feeds, dynamic=True, **weights)
    ops = assert_every_route_gives(model, feeds, mmcv_conv(feeds["x"], offset, mask, weights["w"], **layer))
    assert ("Reshape" not in ops) == is_proven
    if is_proven:
        assert "Sigmoid" not in [each.op_type for each in loaded(model)[0].graph.node]


@pytest.mark.parametrize(
    "making",
    [
        "m = Constant <value = float[2, 1] {0, 0}> ()",
        "m = ConstantOfShape (size)",
        "h = ConstantOfShape <value = int64[1] {0}> (size) m = Cast <to = 1> (h)",
        "m = Expand (zero, size)",
    ],
)
def test_torchvisions_stand_in_is_no_mask(making):
    feeds, w = arrays(x=(2, 4, 5, 4), o=(2, 18, 3, 2)), noise(2, 4, 3, 3)
    size = "n = Shape <end = 1> (x) size = Concat <axis = 0> (n, one)"
    body = f'{size} {making} y = DeformConv (x, w, o, "", m)'
    model = build(body, ("N", 4, 5, 4), inputs=", float[N,18,3,2] o", w=w, one=[1], zero=0.0)
    expected = mmcv_conv(*feeds.values(), 1, w, 1, 0, 1, 1, 1)
    assert_every_route_gives(model, feeds, expected)


def test_a_flat_mask_that_is_not_zero_is_an_error():
    tensors = {"w": noise(4, 4, 3, 3), "o": noise(2, 18, 7, 6), "m": np.ones((2, 1))}
    with pytest.raises(onnxshift.OnnxShiftError, match="expected mask to be of shape"):
        onnxshift.optimize(build('y = DeformConv(x, w, o, "", m)', **tensors))


@pytest.mark.parametrize(
    ("op", "near"),
    [
        ("DCNv2Plugin", "DCNv2"),
        ("ModulatedDeformConv2D", "ModulatedDeformConv2d"),
        ("local.deform_conv2d", "torchvision::deform_conv2d"),
        ("MMCVDeformRoIPool", "mmcv::MMCVDeformRoIPool"),
        ("Mystery", None),
    ],
)
def test_an_unknown_op_is_named_with_near_spellings(op, near):
    model = build(f"y = {op}(x)")
    report = optimize_with_report(model)[1]
    assert report == screened(model)
    (name,), (note,) = report.unknown, report.notes
    assert name == op.replace(".", "::") and name in note and "will not run without a kernel" in note
    spellings = note.partition("reads: ")[2].rstrip(".").split(", ")
    assert near in spellings if near else spellings == [""]
    for route in (onnxshift.lower, onnxshift.InferenceSession):
        with pytest.raises(Exception, match="will not run without a kernel"):
            route(model.SerializeToString())


def test_what_the_runtime_or_the_model_defines_is_not_unknown():
    function = '<domain: "", opset_import: ["": 19]> Twice (p) => (q) { q = Add (p, p) }'
    model = build("t = Twice(x) y = SimplifiedLayerNormalization(t, s)", extra=function, s=noise(8))
    assert optimize_with_report(model)[1] == screened(model) == onnxshift.rewrite.Report()


def test_a_dynamically_quantized_model_is_called_that():
    body = "q, s, z = DynamicQuantizeLinear(x) i = ConvInteger<group=4>(q, w, z) y = Cast<to=1>(i)"
    model = build(body, w=np.ones((4, 1, 3, 3), np.uint8))
    (note,) = optimize_with_report(model)[1].notes
    assert "dynamically quantized" in note
    assert onnxshift.InferenceSession(model.SerializeToString()).report.notes == [note]
