"""Shapes, constants and windows: what the graph layer claims is what the runtime computes."""

import itertools

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest

import onnxshift
from onnxshift import opset
from onnxshift.graph import arithmetic
from onnxshift.graph.constants import constant
from onnxshift.graph.edit import set_input
from onnxshift.graph.load import load_model
from onnxshift.graph.read import static_shape
from onnxshift.graph.save import to_proto
from tests.rewriting import STOCK_HAS_DEFORM_CONV, binomial, build, check, noise, our_ops, stock
from tests.test_exports import EXPORTS, INDEX

ONE = [0, 0, 1, 1] * 2
OPERANDS = {
    "a": noise(3, 1, 4) * 3, "b": noise(2, 4), "i": [7, -7, 9, -8], "j": [2, 2, -4, -3], "low": -0.5,
    "high": 0.7, "step": 0.13, "zero": [0], "two": [2], "back": [-1], "far": [-99], "big": [99],
    "flags": [True, False] * 2, "size": [2, 3, 1, 1], "keep": [0, -1], "parts": [1, 3], "times": [2, 1, 2],
    "none": np.zeros(0, np.int64),
}  # fmt: skip
UNARY = ["Abs", "Ceil", "Exp", "Floor", "Identity", "Neg", "Reciprocal", "Sqrt", "Transpose", "Squeeze"]
BINARY = ["Add", "Div", "Equal", "Greater", "Less", "Max", "Min", "Mul", "Sub", "Mod<fmod=1>"]
CHAINS = [
    *(f"{op}(a)" for op in UNARY),
    *(f"{op}({operands})" for op in BINARY for operands in ("a, b", "i, j")),
    "Mod(i, j)", "Pow(b, two)", "Not(flags)", "Where(flags, a, b)", "Cast<to=7>(a)", "Cast<to=9>(j)",
    "CastLike(i, x)", "Clip(a, low)", "Clip(a, , high)", "Clip(a, high, low)", "Concat<axis=-1>(a, a)",
    "ConstantOfShape(size)", "ConstantOfShape<value=int64[1] {4}>(two)", "Expand(b, size)",
    "Flatten<axis=-1>(a)", "Flatten<axis=0>(a)", "Gather<axis=2>(a, j)", "Range(low, high, step)",
    "Range(high, low, step)", "ReduceProd(i)", "ReduceSum<keepdims=0>(a, back)", "Tile(a, times)",
    "ReduceSum<noop_with_empty_axes=1>(a, none)", "Reshape(a, keep)", "Slice(a, back, far, two, back)",
    "Slice(a, far, far, two, back)", "Slice(a, far, big, back, two)", "Slice(i, two, big)",
    "Transpose<perm=[1, 2, 0]>(a)", "Unsqueeze(a, keep)", "Split<axis=2>(a, parts)",
    "Split<num_outputs=2>(a)", "ScatterElements(i, parts, keep)",
]  # fmt: skip


@pytest.mark.parametrize("call", CHAINS)
def test_a_constant_is_what_the_runtime_computes(call):
    model = build(f"{'first, ' * call.startswith('Split')}y = {call}", **OPERANDS)
    model.graph.output[0].ClearField("type")
    (expected,) = stock(model).run(None, {"x": np.zeros((2, 4, 9, 8), np.float32)})
    np.testing.assert_allclose(constant(load_model(model).graph.outputs[0]), expected, rtol=1e-6, strict=True)


def test_a_range_whose_length_rounding_decides_is_unknown():
    model = load_model(build("r = Range(low, high, step) y = Abs(r)", low=-0.5, high=0.7, step=0.1))
    opset.infer_shapes(model)
    assert constant(model.graph[0].outputs[0]) is None
    assert static_shape(model.graph[0].outputs[0]) == (None,)


def test_every_evaluated_op_is_tried():
    assert {call.split("(")[0].split("<")[0] for call in CHAINS} == set(arithmetic.OPS)


def test_a_constant_follows_an_edit():
    model = load_model(build("n = Neg(a) y = Abs(n)", a=[2.0]))
    assert constant(model.graph.outputs[0]) == 2
    set_input(model.graph[0], 0, np.float32([5]))
    assert constant(model.graph.outputs[0]) == 5
    model.graph.inputs.append(model.graph[0].inputs[0])
    assert constant(model.graph.outputs[0]) is None


def assert_claims_hold(model, feeds):
    """Runs the model with every value as an output. Returns how many sizes were claimed."""
    editable = load_model(model)
    opset.normalize(editable)
    opset.infer_shapes(editable)
    claims = {y: static_shape(y) for node in editable.graph for y in node.outputs if y.name and y.type}
    editable.graph.outputs[:] = list(claims)
    for value in claims:
        value.shape = None
    for (value, claim), real in zip(claims.items(), stock(to_proto(editable)).run(None, feeds), strict=True):
        assert claim is None or all(a in (None, b) for a, b in zip(claim, real.shape, strict=True)), (
            value.name
        )
    return sum(size is not None for claim in claims.values() for size in claim or ())


RESIZABLE = [row for row in INDEX if (EXPORTS / f"{row['name']}.alt.npz").exists()]


@pytest.mark.parametrize(
    "name",
    [row["name"] for row in RESIZABLE if row["name"].endswith("_dyn") and row["group"] != "forms"][::3],
)
def test_the_shapes_of_an_export_hold_at_another_size(name):
    model, sample = onnx.load(EXPORTS / f"{name}.onnx"), np.load(EXPORTS / f"{name}.alt.npz")
    model = onnxshift.lower(model, deform_conv=False)
    assert assert_claims_hold(model, {key[3:]: sample[key] for key in sample if key.startswith("in:")})


@pytest.mark.parametrize("auto_pad", ["", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"])
def test_the_size_of_a_window_is_the_runtimes(auto_pad):
    nodes = []
    for index, (size, stride, pad, ceil) in enumerate(itertools.product((2, 3), (1, 2, 3), (0, 1), (0, 1))):
        window = f'auto_pad="{auto_pad}", kernel_shape=[{size}, {size}], strides=[{stride}, 1]'
        pads = f", pads=[0, {pad}, {pad}, 0]"
        if stride <= size:
            nodes.append(f"p{index} = MaxPool<{window}{pads}, ceil_mode={ceil}>(x)")
        nodes.append(f"c{index} = Conv<{window}{pads * (auto_pad in ('', 'NOTSET'))}>(x, k{size})")
    model = build(" ".join(nodes) + " y = Abs(x)", k2=noise(3, 4, 2, 2), k3=noise(3, 4, 3, 3))
    assert assert_claims_hold(model, {"x": noise(2, 4, 9, 8).astype(np.float32)}) > 3.5 * len(nodes)


@pytest.mark.parametrize(
    ("turn", "expected"), [("Relu(s)", (2, 4, 9, 8)), ("Concat<axis=2>(s, s)", (2, 4, None, 8))]
)
def test_a_loop_keeps_only_the_sizes_that_every_turn_has(turn, expected):
    body = f"""z = Loop(count, , x)<body=b (int64 i, bool g, float[2,4,9,8] s)
        => (bool on, float[2,4,9,8] r) {{ on = Identity(g) r = {turn} }}> y = Abs(z)"""
    model = load_model(build(body, count=3))
    opset.infer_shapes(model)
    loop = model.graph[0]
    assert static_shape(loop.outputs[0]) == static_shape(loop.attributes["body"].value.inputs[2]) == expected


def test_sizes_go_through_a_computed_reshape():
    body = """s = Shape(x) n = Slice(s, zero, one) target = Concat<axis=0>(n, rest) r = Reshape(x, target)
        y = Abs(r)"""
    model = load_model(build(body, ("n", 4, 9, 8), zero=[0], one=[1], rest=[-1, 3, 2]))
    opset.infer_shapes(model)
    assert list(model.graph[-2].outputs[0].shape) == ["n", 48, 3, 2]


def test_a_stale_output_is_not_saved_and_decides_nothing():
    body = """y = Conv<group=4, strides=[2, 2]>(x, w) t = Pad<mode="wrap">(y, p) z = Conv<group=4>(t, w)"""
    model = build(body, (2, 4, "h", "w"), outputs=", float[2,4,4,3] z", p=ONE)
    model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("y", 1, [2, 4, 4, 3]))
    check(model, (2, 4, 15, 12))
    for result in (onnxshift.optimize(model), onnxshift.lower(model)):
        assert [static_shape(y) for y in load_model(result).graph.outputs] == [(2, 4, None, None)] * 2
        feeds = {"x": noise(2, 4, 15, 12).astype(np.float32)}
        got = onnxruntime.InferenceSession(result.SerializeToString()).run(None, feeds)
        np.testing.assert_allclose(got, stock(model).run(None, feeds), atol=1e-5)


def test_a_stale_output_does_not_become_the_size_of_a_reshape():
    body = """p = Pad<mode="reflect">(x, pads) b = Conv<group=4>(p, w)
              a = Reshape(b, flat) s = Shape(x) y = Reshape(a, s)"""
    model = build(body, ("n", 4, 9, "w"), pads=ONE, flat=[0, 4, -1])
    model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("y", 1, [2, 4, 9, 8]))
    feeds = {"x": noise(3, 4, 9, 5).astype(np.float32)}
    (got,) = onnxshift.InferenceSession(model.SerializeToString()).run(None, feeds)
    np.testing.assert_allclose(got, stock(model).run(None, feeds)[0], atol=1e-5, strict=True)


@pytest.mark.parametrize("name", [row["name"] for row in INDEX if row["group"] == "traps"])
def test_a_trap_is_right_in_every_form_and_element(name):
    path, sample = EXPORTS / f"{name}.onnx", np.load(EXPORTS / f"{name}.npz")
    feeds = {key[3:]: sample[key] for key in sample if key.startswith("in:")}
    optimized = onnxshift.optimize(path).SerializeToString()
    sessions = [
        onnxshift.InferenceSession(path),
        onnxruntime.InferenceSession(optimized, onnxshift.register(onnxruntime.SessionOptions())),
        onnxruntime.InferenceSession(onnxshift.lower(path, deform_conv=False).SerializeToString()),
    ]
    if onnxshift.session.runtime.HAS_DEFORM_CONV or "deform" not in name:
        sessions.append(onnxruntime.InferenceSession(optimized))
    for session in sessions:
        for output, got in zip(session.get_outputs(), session.run(None, feeds), strict=True):
            np.testing.assert_allclose(got, sample[f"out:{output.name}"], rtol=1e-3, atol=1e-4)


NESTED = """a = {0}(x, w) y = If(flag)<then_branch=one () => (float[?,?,?,?] r) {{ r = {0}(a, w) }},
    else_branch=two () => (float[?,?,?,?] s) {{ s = Abs(a) }}>"""


def test_an_op_is_saved_in_only_one_of_two_nested_graphs():
    model = build(NESTED.format("Conv<group=4>"), inputs=", bool flag")
    _, reasons = check(model, flag=np.array(True))
    assert "mix up" in reasons
    assert our_ops(onnxshift.optimize(model)) == ["BlurPool"]
    assert len(onnxshift.InferenceSession(model.SerializeToString()).report.fused) == 2


def test_a_nested_deformable_layer_needs_no_standard_deform_conv():
    offset = noise(2, 18, 9, 8).astype(np.float32)
    body = NESTED.replace(", w)", ", w, offset)").format("DeformConv<group=4, pads=[1, 1, 1, 1]>")
    saved = onnxshift.optimize(build(body, inputs=", bool flag", offset=offset))
    nodes = ir.from_proto(saved).graph.all_nodes()
    assert [node.domain for node in nodes if node.op_type == "DeformConv"] == ["ai.onnxshift"]
    feeds = {"x": noise(2, 4, 9, 8).astype(np.float32), "flag": np.array(True)}
    expected = feeds["x"]
    for _ in range(2):
        weights = binomial(4, 3, 3).astype(np.float32)
        expected = onnxshift.reference.deform_conv(expected, weights, offset, group=4, pads=[1] * 4)
    options = onnxshift.register(onnxruntime.SessionOptions())
    (got,) = onnxruntime.InferenceSession(saved.SerializeToString(), options).run(None, feeds)
    np.testing.assert_allclose(got, expected, atol=1e-5)


def branches(condition, taken, other="r = Abs(x)"):
    return f"""If({condition})<then_branch=taken () => (float[?,?,?,?] r) {{ {taken} }},
        else_branch=other () => (float[?,?,?,?] r) {{ {other} }}>"""


@pytest.mark.parametrize("test", ["Equal(height, nine)", "Greater(height, two)", "Less(two, height)"])
def test_a_body_runs_inside_two_ifs_that_the_runtime_can_decide(test):
    inner = "r = " + branches("is_tall", 't = Pad<mode="edge">(x, p) r = Conv<group=4>(t, w)')
    body = f"s = Shape(x) height = Gather(s, two) is_tall = {test} y = " + branches("always", inner)
    model = build(body, always=True, two=2, nine=9, p=ONE)
    assert check(model) == ("BlurPool", "")
    assert [node.op_type for node in onnxshift.optimize(model).graph.node] == ["BlurPool"]


@pytest.mark.skipif(not STOCK_HAS_DEFORM_CONV, reason="this runtime has no DeformConv for the body")
def test_a_body_reads_a_tensor_whose_shape_is_read_too():
    body = """offset = Conv(x, k) d = DeformConv<group=4>(x, w, offset)
        s = Shape(offset) sizes = Cast<to=1>(s) y = Div(d, sizes)"""
    model = build(body, (2, 4, 9, 6), k=noise(18, 4, 3, 3))
    feeds = {"x": noise(2, 4, 9, 6).astype(np.float32)}
    saved = onnxshift.optimize(model).SerializeToString()
    (expected,) = onnxshift.InferenceSession(saved).run(None, feeds)
    (got,) = onnxruntime.InferenceSession(saved).run(None, feeds)
    np.testing.assert_allclose(got, expected, atol=1e-4)


def test_a_known_branch_may_give_a_constant_or_one_tensor_twice():
    outputs = "(float[?,?,?,?] a, float[?,?,?,?] a, float[1] k) <float[1] k = {3}>"
    body = f"""b, c, d = If(never)<then_branch=one () => {outputs} {{ a = Abs(x) }},
        else_branch=other () => {outputs} {{ a = Conv<group=4>(x, w) }}> e = Mul(c, d) y = Add(b, e)"""
    feeds = {"x": noise(2, 4, 9, 8).astype(np.float32)}
    (blurred,) = stock(build("y = Conv<group=4>(x, w)")).run(None, feeds)
    (got,) = stock(onnxshift.optimize(build(body, never=False))).run(None, feeds)
    np.testing.assert_allclose(got, 4 * blurred, atol=1e-5)


def test_attach_is_right_without_the_library_in_nested_graphs():
    model = build(
        NESTED.format("ai.onnxshift.BlurPool<kernel_shape=[3, 3]>"), inputs=", bool flag", w=noise(4)
    )
    feeds = {"x": noise(2, 4, 9, 8).astype(np.float32), "flag": np.array(True)}
    expected = feeds["x"]
    for _ in range(2):
        expected = onnxshift.reference.blur_pool(expected, noise(4).astype(np.float32), kernel_shape=[3, 3])
    (got,) = onnxruntime.InferenceSession(opset.attach(model).SerializeToString()).run(None, feeds)
    np.testing.assert_allclose(got, expected, atol=1e-5)


def test_text_that_is_not_utf_8_survives():
    model = build("[@@@@] y = Conv<group=4>(x, w)".replace("@@@@", "node_QQQQ"))
    model.doc_string = model.graph.input[0].doc_string = "ZZZZ"
    onnx.helper.set_model_props(model, {"labels": "ZZZZ", "ZZZZ": "fine"})
    content = model.SerializeToString().replace(b"ZZZZ", b"\xe9t\xe9!").replace(b"QQQQ", b"\xff\xfe..")
    feeds = {"x": noise(2, 4, 9, 8).astype(np.float32)}
    session = onnxshift.InferenceSession(content)
    assert session.report.fused
    np.testing.assert_allclose(session.run(None, feeds), stock(model).run(None, feeds), atol=1e-6)
    for result in (onnxshift.optimize(content), onnxshift.lower(content)):
        assert result.SerializeToString().count(b"\xe9t\xe9!") == 4


def test_an_untyped_output_that_passes_an_input_through():
    model = build("y = Conv<group=4>(x, w)")
    model.graph.output.add(name="x")
    feeds = {"x": noise(2, 4, 9, 8).astype(np.float32)}
    for session in (onnxshift.InferenceSession(model.SerializeToString()), stock(onnxshift.optimize(model))):
        np.testing.assert_array_equal(session.run(["x"], feeds)[0], feeds["x"])


def test_a_clip_whose_bounds_come_through_cast_like():
    body = "c = Conv<group=4>(x, w) a = CastLike(low, c) b = CastLike(high, c) y = Clip(c, a, b)"
    assert check(build(body, low=0, high=1)) == ("BlurPool", "")


def test_weights_standardized_by_a_batch_norm_in_training_mode():
    """NFNet, at an opset that says so by the number of outputs."""
    body = """n, m, v, a, b = BatchNormalization(rows, gain, shift, zeros, ones) k = Reshape(n, size)
        c = Conv(x, k) t = Pad<mode="reflect">(c, p) y = Conv<group=4>(t, w)"""
    weights = {
        "rows": noise(1, 4, 36),
        "gain": noise(4),
        "shift": -noise(4),
        "zeros": np.zeros(4),
        "ones": np.ones(4),
    }
    assert (
        "BlurPool"
        in check(build(body, opset=13, size=[4, 4, 3, 3], p=ONE, w=binomial(4, 3, 3), **weights))[0]
    )


def test_an_untyped_output_that_is_a_map():
    body = "y = Conv<group=4>(x, w) f = Flatten(y) z = ai.onnx.ml.ZipMap<classlabels_int64s=[3, 4, 5, 6]>(f)"
    model = build(body, (2, 4, 3, 3))
    model.opset_import.add(domain="ai.onnx.ml", version=1)
    model.graph.output.add(name="z")
    session = onnxshift.InferenceSession(model.SerializeToString())
    assert session.report.fused
    y, z = session.run(None, {"x": noise(2, 4, 3, 3).astype(np.float32)})
    assert [list(row.values()) for row in z] == y.reshape(2, 4).tolist()
