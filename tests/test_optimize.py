"""`optimize` on whole models: their structure and metadata survive."""

import numpy as np
import onnx
import pytest

import onnxshift
from onnxshift.graph import parse
from onnxshift.graph.constants import constant
from onnxshift.graph.load import load_model
from onnxshift.rewrite import Fusion, optimize_ir, optimize_with_report
from tests.rewriting import binomial, build, check, noise, our_ops, stock

ONE = [0, 0, 1, 1, 0, 0, 1, 1]
BLUR = 't = Pad<mode="reflect">(x, p) y = Conv<group=4>(t, w)'


def test_names_and_metadata_survive():
    model = build(BLUR.replace("y = Conv", "[blur] c = Conv") + " y = Relu(c)", ("batch", 4, "h", "w"), p=ONE)
    model.doc_string, model.producer_name, model.model_version, model.graph.doc_string = "a", "b", 7, "c"
    model.graph.output[0].doc_string = "d"
    onnx.helper.set_model_props(model, {"labels": "cat, dog"})
    optimized = onnxshift.optimize(model.SerializeToString())
    for field in ("doc_string", "producer_name", "model_version", "metadata_props"):
        assert getattr(optimized, field) == getattr(model, field)
    for field in ("name", "doc_string", "input", "output"):
        assert getattr(optimized.graph, field) == getattr(model.graph, field)
    assert optimize_with_report(model)[1].fused == [Fusion("blur", "BlurPool", ("Pad", "Conv", "Relu"))]


def test_a_model_with_nothing_to_fuse_is_equal():
    model = build(BLUR, opset=11, p=ONE, w=noise(4, 1, 3, 3))
    assert onnxshift.optimize(model) == model


@pytest.mark.parametrize("flag", [True, False])
def test_branches_that_read_outer_constants(flag):
    branch = "() => (float[?,?,?,?] r) {{ " + BLUR.replace("y =", "c =") + " r = {}(c, v) }}"
    body = f"y = If(flag)<then_branch=a {branch.format('Mul')}, else_branch=b {branch.format('Add')}>"
    model = build(body, inputs=", bool flag", p=ONE, v=noise(4, 1, 1))
    check(model, flag=np.array(flag))
    optimized = onnxshift.optimize(model)
    assert our_ops(optimized) == ["BlurPool"] * 2
    assert "w" not in [tensor.name for tensor in optimized.graph.initializer]


def test_loop_body():
    body = """y = Loop(count, , x)<body=b (int64 i, bool g, float[2,4,9,8] s) => (bool on, float[2,4,9,8] r) {
        on = Identity(g) t = Pad<mode="wrap">(s, p) r = Conv<group=4>(t, w) }>"""
    model = build(body, p=ONE, count=3)
    check(model)
    assert our_ops(onnxshift.optimize(model)) == ["BlurPool"]


@pytest.mark.parametrize("opset", [19, 20])
def test_local_function_with_a_default_attribute(opset):
    function = """<domain: "local", opset_import: ["": 19]> Blur<border: string = "edge">(a, f, q) => (b) {
        t = Pad<mode: string = @border>(a, q) b = Conv<group=4>(t, f) }"""
    body = 'c = local.Blur(x, w, p) y = local.Blur<border="wrap">(c, w, p)'
    model = build(body, opset=opset, extra=function, p=ONE)
    assert check(model) == ("BlurPool BlurPool", "")


def test_ir_version_3_constants_stay_constant():
    inputs = ", float[4,1,3,3] w, int64[8] p, float[4,4,1,1] k"
    model = build(
        BLUR.replace("y =", "c =") + " y = Conv(c, k)", opset=11, inputs=inputs, p=ONE, k=noise(4, 4, 1, 1)
    )
    model.ir_version = 3
    assert check(model) == ("BlurPool Conv", "")
    assert not stock(onnxshift.optimize(model)).get_overridable_initializers()


def test_external_data_is_read_and_left_alone(tmp_path):
    body = 't = Pad<mode="reflect">(x, p) c = Conv<group=32>(t, w) y = Conv(c, k)'
    model = build(body, (1, 32, 6, 5), p=ONE, w=binomial(32, 3, 3), k=noise(32, 32, 1, 1))
    feeds = {"x": noise(1, 32, 6, 5).astype(np.float32)}
    expected = stock(model).run(None, feeds)
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    files = {file: file.read_bytes() for file in tmp_path.iterdir()}
    optimized = onnxshift.optimize(tmp_path / "m.onnx")
    assert our_ops(optimized) == ["BlurPool"]
    for session in (stock(optimized), onnxshift.InferenceSession(tmp_path / "m.onnx")):
        np.testing.assert_allclose(session.run(None, feeds), expected, atol=1e-5)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == files


def test_unknown_op_is_left_and_named():
    model = build("a = local.Mystery(x) " + BLUR.replace("(x,", "(a,"), opset=13, p=ONE)
    result, report = optimize_with_report(model)
    assert [node.op_type for node in result.graph] == ["Mystery", "BlurPool"]
    assert report.unknown == ["local::Mystery"]


def test_names_that_the_rewrites_use_too():
    mark, absent = '"c/onnxshift/before_MaxPool"', "onnxshift_absent_float"
    body = f"""a = Conv(x, k) t = Pad<mode="edge">(a, p) c = Conv<group=4>(t, w)
        {mark} = Abs(c) "c/scale" = Add({mark}, {absent}) y = Neg("c/scale")"""
    weights = {"w": binomial(4, 3, 3) * noise(4, 1, 1, 1), "k": noise(4, 4, 1, 1), absent: [2.0]}
    assert check(build(body, p=ONE, **weights))[0] == "Conv BlurPool Abs Add Neg"


def test_an_omitted_output_stays_omitted():
    body = BLUR.replace("y =", "c =") + " all, y = GRU<hidden_size=2>(rows, a, b) rows = Reshape(c, size)"
    model = build(body, opset=13, p=ONE, a=noise(1, 6, 8), b=noise(1, 6, 2), size=[8, 9, 8])
    model.graph.node[2].output[0] = ""
    for result in (onnxshift.optimize(model), onnxshift.lower(model)):
        assert result.graph.node[-1].output == ["", "y"]


SHAPED = """t = Pad<mode="wrap">(x, p) c = Conv<group=4, strides=[2,2]>(t, w) offset = Conv(c, k)
    d = DeformConv(c, v, offset) flat = Flatten(d) size = Shape(c) y = Reshape(flat, size)"""


@pytest.mark.parametrize("recorded", [False, True])
@pytest.mark.parametrize("sizes", [(3, 4, 12, 7), ("n", 4, 12, 7), (3, 4, "h", "w"), (-1, 4, -1, -1)])
def test_input_sizes_that_were_edited_or_are_minus_one(sizes, recorded):
    weights = {"p": ONE, "k": noise(2, 4, 1, 1), "v": noise(4, 4, 1, 1)}
    model, clean = build(SHAPED, (1, 4, 9, 8), **weights), build(SHAPED, (3, 4, 12, 7), **weights)
    if recorded:
        model.graph.value_info.extend(onnx.shape_inference.infer_shapes(model).graph.value_info)
    model.graph.input[0].CopyFrom(build("", sizes).graph.input[0])
    feeds = {"x": noise(3, 4, 12, 7).astype(np.float32)}
    expected = onnx.reference.ReferenceEvaluator(clean).run(None, feeds)
    optimized = onnxshift.optimize(model)
    assert optimized.graph.input == model.graph.input
    for result in (model, optimized, onnxshift.lower(model, deform_conv=False)):
        got = onnxshift.InferenceSession(result.SerializeToString()).run(None, feeds)
        np.testing.assert_allclose(got, expected, atol=1e-4)


def test_no_shape_follows_from_a_default_that_a_run_may_override():
    body = """r = Reshape(x, size) t = Pad<mode="wrap">(r, p) c = Conv<group=4>(t, w)
        s = Shape(c) y = Expand(c, s)"""
    model = build(body, inputs=", int64[4] size", p=ONE, size=[2, 4, 9, 8])
    feeds = {"x": noise(2, 4, 9, 8).astype(np.float32), "size": np.array([1, 4, 12, 12])}
    for result in (model, onnxshift.optimize(model), onnxshift.lower(model)):
        got = onnxshift.InferenceSession(result.SerializeToString()).run(None, feeds)
        np.testing.assert_allclose(got, stock(model).run(None, feeds), atol=1e-5)


def test_unsorted_nodes():
    model = build("y = Sigmoid(c) c = Conv<group=4>(t, w) t = Pad(a, p) a = Abs(x)", p=ONE)
    assert check(model) == ("Abs BlurPool Sigmoid", "")


def test_offset_groups_are_read_behind_a_computed_slice():
    body = """s = Shape(both) depth = Gather(s, one) half = Div(depth, two)
        offset = Slice(both, zero, half, one)
        y = DeformConv(x, w, offset)"""
    model = load_model(
        build(body, inputs=", float[2,8,9,8] both", w=noise(4, 4, 1, 1), zero=[0], one=[1], two=[2])
    )
    optimize_ir(model)
    assert model.graph[-1].attributes.get_int("offset_group") == 2


def test_a_huge_constant_is_never_built():
    model = load_model(build("y = ConstantOfShape(size)", size=[1 << 20, 1 << 20, 1, 1]))
    assert constant(model.graph.outputs[0]) is None


def test_a_chain_deeper_than_the_stack():
    chain = " ".join(f"w{i + 1} = Neg(w{i})" for i in range(1500))
    model = load_model(build(f"{chain} y = Conv<group=4>(x, w1500)", w0=binomial(4, 3, 3)))
    optimize_ir(model)
    assert [node.op_type for node in model.graph] == ["BlurPool"]


@pytest.mark.parametrize(
    ("attributes", "kernel", "reason"),
    [
        ("pads=[0,0,0,5000]", 1, "over 4096"),
        ("group=1", 65, "outside 1 to 64"),
        ("kernel_shape=[2,2]", 1, "disagrees"),
    ],
)
def test_deform_conv_past_the_limits_stays(attributes, kernel, reason):
    body = f"y = DeformConv<{attributes}>(x, w, offset)"
    model = build(body, (1, 4, 9, 70), inputs=", float[?,?,?,?] offset", w=noise(4, 4, 1, kernel))
    report = optimize_with_report(model)[1]
    assert not report.fused
    assert reason in report.declined[0].reason


def test_a_model_with_functions_and_nothing_to_fuse_keeps_them():
    function = '<domain: "local", opset_import: ["": 19]> F (u) => (v) { v = Relu(u) }'
    result, report = optimize_with_report(build("y = local.F(x)", extra=function))
    assert [node.op_type for node in result.graph] == ["F"] and not report.unknown


def test_a_sparse_constant_is_read():
    model = build("b = Conv<group=4>(x, w) y = Add(b, s)")
    values, places = map(onnx.numpy_helper.from_array, (np.float32([2, 3]), np.int64([1, 4])))
    sparse = onnx.helper.make_sparse_tensor(values, places, [6])
    model.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["s"], sparse_value=sparse))
    assert "BlurPool" in check(model)[0]


def test_map_types_survive():
    body = """b = Conv<group=4>(x, w) y = Conv(b, k) f = Flatten(y)
        z = ai.onnx.ml.ZipMap<classlabels_int64s=[3, 4, 5, 6]>(f)"""
    model = build(body, (2, 4, 3, 3), outputs=", seq(map(int64, float[])) z", k=noise(4, 4, 1, 1))
    model.opset_import.add(domain="ai.onnx.ml", version=1)
    model.graph.output[1].type.sequence_type.elem_type.map_type.value_type.tensor_type.ClearField("shape")
    feeds = {"x": noise(2, 4, 3, 3).astype(np.float32)}
    tuned = onnxshift.InferenceSession(model.SerializeToString())
    assert tuned.report.fused and tuned.report.tuned
    results = onnxshift.optimize(model), onnxshift.lower(model)
    assert all(result.graph.output[1] == model.graph.output[1] for result in results)
    for session in (tuned, *map(stock, results)):
        assert session.run(["z"], feeds)[0] == [
            pytest.approx(row, rel=1e-4) for row in stock(model).run(["z"], feeds)[0]
        ]


def test_a_source_with_nothing_to_fuse_is_parsed_only_twice(monkeypatch):
    sources = []
    monkeypatch.setattr(
        parse, "_parse", lambda source, real=parse._parse: sources.append(source) or real(source)
    )
    model = build("y = Relu(x)")
    assert onnxshift.optimize(model) == model and len(sources) == 2


@pytest.mark.parametrize(
    "step",
    ["Resize(x, , s)", 'ConvTranspose<strides=[2,2], auto_pad="SAME_UPPER", output_padding=[1,1]>(x, k)'],
)
def test_a_size_on_which_onnx_and_the_runtime_disagree_decides_nothing(step):
    body = f'r = {step} y = Conv<group=4, strides=[2,2], auto_pad="SAME_UPPER">(r, w)'
    model = build(body, (1, 4, 10, 10), s=[1, 1, 0.7, 0.7], k=noise(4, 4, 3, 3))
    feeds = {"x": np.float32(noise(1, 4, 10, 10))}
    got, expected = (stock(each).run(None, feeds)[0] for each in (onnxshift.lower(model), model))
    np.testing.assert_allclose(got, expected, atol=1e-5)


def test_a_node_of_ours_that_only_a_shape_reads_needs_no_library():
    model = build("b = ai.onnxshift.BlurPool<kernel_shape=[3, 3]>(x) s = Shape(b) y = ConstantOfShape(s)")
    (y,) = stock(onnxshift.optimize(model)).run(None, {"x": noise(2, 4, 9, 8).astype(np.float32)})
    assert y.shape == (2, 4, 5, 4)
