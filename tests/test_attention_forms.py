"""The exported forms of deformable attention become one node. tests/graphs varies each of their steps."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
from onnxruntime.transformers import float16

import onnxshift
from onnxshift.graph.build import Builder
from onnxshift.graph.load import load_model
from onnxshift.graph.parse import Parsed
from onnxshift.graph.save import to_proto
from onnxshift.rewrite import optimize_with_report
from onnxshift.session.screen import screen
from tests.rewriting import build, noise, stock
from tests.test_exports import EXPORTS, INDEX
from tests.test_gather_form import attribute, edited, operand, swap_inputs
from tests.test_spelled_out import exposed, rewritten, sample

FORMS = [
    row["name"] for row in INDEX if row["name"].startswith(("attn_", "msda_")) and row["expect"] == "fused"
]
STACKED, LISTED = "attn_detr_encoder__dynamo_static", "attn_dfine_363__legacy_static"
SPELLING = {"GridSample", "ReduceSum", "Softmax", "Split", "Sub"}


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("slim", [False, True])
def test_a_form_becomes_one_node(name, slim):
    model, feeds = sample(name)
    ops, reasons = rewritten(pytest.importorskip("onnxslim").slim(model) if slim else model, feeds)
    assert ops.count("DeformAttention") == 1 and not SPELLING & set(ops) and not reasons
    assert ops.count("Transpose") == ("rfdetr" in name)  # Its value arrives channels first.
    assert not screen(Parsed(EXPORTS / f"{name}.onnx"))


@pytest.mark.parametrize(
    ("op_type", "edit", "reason"),
    [
        ("GridSample", attribute(mode="nearest"), "not bilinear"),
        ("GridSample", attribute(padding_mode="reflection"), "zeros outside"),
        ("GridSample", attribute(align_corners=1), "differ in align_corners"),
        ("GridSample", exposed, "used elsewhere"),
        ("Concat", exposed, "used elsewhere"),
        ("ReduceSum", operand(1, [2]), "does not run over the samples"),
    ],
)
def test_a_near_miss_gets_its_reason(op_type, edit, reason):
    _, report = optimize_with_report(edited(sample(STACKED)[0], op_type, edit, -1))
    assert not report.fused
    (refusal,) = report.declined
    assert reason in refusal.reason


def reversed_outputs(node):
    first, last = node.outputs[0], node.outputs[-1]
    readers = list(first.uses()), list(last.uses())
    for uses, value in zip(readers, (last, first), strict=True):
        for reader, index in uses:
            reader.replace_input_with(index, value)


@pytest.mark.parametrize(
    ("name", "op_type", "index", "edit", "stays"),
    [
        (STACKED, "Softmax", 0, attribute(axis=2), "Softmax"),
        (STACKED, "Sub", 0, swap_inputs, "Sub"),
        (STACKED, "Sub", 0, operand(1, np.float32(0.9)), "Sub"),
        (STACKED, "Div", 0, swap_inputs, "Div"),
        (STACKED, "Gather", 1, operand(1, np.int64(2)), "Gather"),
        (LISTED, "Split", 1, reversed_outputs, "Split"),
    ],
)
def test_a_step_that_the_op_cannot_take_stays_in_front_of_it(name, op_type, index, edit, stays):
    model, feeds = sample(name)
    ops, _ = rewritten(edited(model, op_type, edit, index), feeds)
    assert ops.count("DeformAttention") == 1 and stays in ops and "GridSample" not in ops


def test_a_float64_grid_that_stock_refuses():
    def widen(node):
        node.replace_input_with(0, Builder(node).op("Cast", node.inputs[0], to=ir.DataType.DOUBLE.value))
        operand(1, np.float64(1))(node)

    model, feeds = sample(LISTED)
    wide = edited(model, "Sub", widen)
    with pytest.raises(Exception, match="GridSample"):
        stock(wide)
    (y,) = onnxshift.InferenceSession(wide.SerializeToString()).run(None, feeds)
    np.testing.assert_allclose(y, stock(model).run(None, feeds)[0], atol=1e-5, strict=True)


# Two levels, whose heights and widths are an input of the model.
RUN_TIME_LEVELS = """
    h0 = Slice(sides, n0, n1)  w0 = Slice(sides, n1, n2)  h1 = Slice(sides, n2, n3)  w1 = Slice(sides, n3, n4)
    s0 = Mul(h0, w0)  s1 = Mul(h1, w1)  lengths = Concat<axis=0>(s0, s1)
    planes = Transpose<perm=[0, 2, 3, 1]>(x)
    {cut}
    t0 = Concat<axis=0>(folded, h0, w0)  t1 = Concat<axis=0>(folded, h1, w1)
    i0 = Reshape(p0, t0)  i1 = Reshape(p1, t1)
    g = Transpose<perm=[0, 2, 1, 3, 4]>(grid)  f = Reshape(g, grids)  g0, g1 = Split<axis=2>(f, points)
    a0 = GridSample(i0, g0)  a1 = GridSample(i1, g1)  a = Concat<axis=3>(a0, a1)
    m = Mul(a, weights)  y = ReduceSum(m, n3)
"""
CUTS = {
    "Split": "p0, p1 = Split<axis=3>(planes, lengths)",
    "Slices": "end = Add(s0, s1)  p0 = Slice(planes, n0, s0, n3)  p1 = Slice(planes, s0, end, n3)",
    "sequence": "s = SplitToSequence<axis=3>(planes, lengths) p0 = SequenceAt(s, k0) p1 = SequenceAt(s, k1)",
}


def run_time_levels(cut, sides, body=RUN_TIME_LEVELS, **more):
    constants = {f"n{n}": [n] for n in range(5)} | {"k0": 0, "k1": 1, "folded": [-1, 4], "points": [2, 3]}
    model = build(
        body.format(cut=CUTS[cut]),
        (2, "S", 3, 4),
        inputs=", int64[4] sides, float[2, 7, 3, 5, 2] grid",
        grids=[6, 7, 5, 2],
        weights=noise(6, 1, 7, 5),
        **constants | more,
    )
    pixels = sides[0] * sides[1] + sides[2] * sides[3] + (cut == "Slices")
    feeds = {"x": noise(2, pixels, 3, 4), "grid": noise(2, 7, 3, 5, 2) * 0.7}
    return model, singles(feeds) | {"sides": np.array(sides)}


def singles(feeds):
    return {name: array.astype(np.float32) for name, array in feeds.items()}


def the_node(model):
    (node,) = [node for node in onnxshift.optimize(model).graph.node if node.op_type == "DeformAttention"]
    return node


@pytest.mark.parametrize("cut", CUTS)
@pytest.mark.parametrize("sides", [[3, 5, 2, 1], [1, 2, 7, 3]])
def test_level_sizes_that_only_a_run_tells(cut, sides):
    model, feeds = run_time_levels(cut, sides)
    rewritten(model, feeds)
    assert the_node(model).input[0] == "x"


@pytest.mark.parametrize("cut", ["Split", "Slices"])
def test_the_width_is_read_off_a_level_as_in_d_fine(cut):
    measured = "size = Shape(p0)  width = Slice(size, n2, n3)  rest = Neg(n1)  t0 ="
    body = RUN_TIME_LEVELS.replace("t0 =", measured).replace("(folded,", "(rest, width,")
    model, feeds = run_time_levels(cut, [3, 5, 2, 1], body)
    assert "DeformAttention" in rewritten(model, feeds)[0]


def test_a_file_that_the_runtime_has_optimized(tmp_path):
    body = RUN_TIME_LEVELS.replace("(grid)", "(turned)").replace("Reshape(g, grids)", "Reshape(g, target)")
    before = """b = Transpose<perm=[0, 1, 2, 4, 3]>(grid)  c = MatMul(b, mixing)  d = Neg(c)
        turned = Transpose<perm=[0, 1, 2, 4, 3]>(d)  size = Shape(d)  count = Slice(size, n4, n5)
        target = Concat<axis=0>(leading, count, n2)"""
    more = {"mixing": noise(5, 5) / 2, "leading": [6, 7], "n5": [5]}
    model, feeds = run_time_levels("Slices", [3, 5, 2, 1], before + body, **more)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = saved = str(tmp_path / "saved.onnx")
    (expected,) = onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)
    assert "FusedMatMul" in [node.op_type for node in onnx.load(saved).graph.node]
    session = onnxshift.InferenceSession(saved)
    assert [fusion.op_type for fusion in session.report.fused] == ["DeformAttention"]
    np.testing.assert_allclose(session.run(None, feeds)[0], expected, atol=1e-5)


def test_a_grid_whose_batch_has_a_name_of_its_own_needs_no_transpose():
    body = RUN_TIME_LEVELS.replace("Reshape(g, grids)", "Reshape(g, open)").replace(
        "(a, weights)", "(a, fed)"
    )
    model, feeds = run_time_levels("Split", [3, 5, 2, 1], body, open=[-1, 7, 5, 2])
    model.graph.input.append(
        onnx.helper.make_tensor_value_info("fed", onnx.TensorProto.FLOAT, ["k", 1, 7, 5])
    )
    for value, name in zip(model.graph.input, ("n", None, "m"), strict=False):
        if name:
            value.type.tensor_type.shape.dim[0].dim_param = name
    rewritten(model, feeds | singles({"fed": noise(6, 1, 7, 5)}))
    assert the_node(model).input[2] == "grid"


@pytest.mark.parametrize("target", ["frames", "counted"])
def test_a_reshape_that_moves_frames_into_the_batch_stays(target):
    body = f"""size = Shape<end=1>(x)  counted = Concat<axis=0>(size, rest)  g = Reshape(grid, {target})
        g0, g1 = Split<axis=2, num_outputs=2>(g)  a0 = GridSample(x, g0)  a1 = GridSample(x, g1)
        a = Concat<axis=3>(a0, a1)  m = Mul(a, weights)  y = ReduceSum(m, last)"""
    inputs = ", float[n, all, 6, 2] grid, float[m, 1, q, 6] weights"
    model = build(body, ("m", 4, 5, 6), inputs=inputs, frames=[-1, 7, 6, 2], rest=[-1, 6, 2], last=[3])
    feeds = singles({"x": noise(6, 4, 5, 6), "grid": noise(2, 21, 6, 2), "weights": noise(6, 1, 7, 6)})
    assert "DeformAttention" in rewritten(model, feeds)[0]


@pytest.mark.parametrize("wide", ["centres", "shares"])
def test_float32_operands_are_not_rounded_to_float16(wide):
    """As under autocast, the linear layers are in float16 and the sampling is not."""
    body = """pixels = Cast<to=1>(x)  image = Reshape(pixels, level)
        moved = Cast<to=1>(offsets)  c = Cast<to=1>(centres)  at = Add(c, moved)
        t = Transpose<perm=[0, 2, 1, 3, 4]>(at)  grid = Reshape(t, folded)  s = GridSample(image, grid)
        k = Cast<to=1>(shares)  m = Mul(s, k)  total = ReduceSum(m, last)  y = Cast<to=10>(total)"""
    feeds = {
        "x": np.ones((1, 1, 2, 120000)) if wide == "shares" else noise(1, 1, 2, 120000),
        "offsets": noise(1, 6, 1, 2, 2) / 100,
        "centres": noise(1, 6, 1, 1, 2) / 4,
        "shares": np.tile([1000.2, -999], (1, 1, 6, 1)) if wide == "shares" else noise(1, 1, 6, 2),
    }
    feeds = {name: x.astype(np.float32 if name == wide else np.float16) for name, x in feeds.items()}
    declared = [f", float{'16' * (name != wide)}{list(x.shape)} {name}" for name, x in feeds.items()]
    model = build(
        body,
        feeds["x"].shape,
        np.float16,
        inputs="".join(declared[1:]),
        folded=[1, 6, 2, 2],
        last=[3],
        level=[1, 2, 300, 400],
    )
    session = onnxshift.InferenceSession(model.SerializeToString())
    assert [fusion.op_type for fusion in session.report.fused] == ["DeformAttention"]
    np.testing.assert_allclose(session.run(None, feeds)[0], stock(model).run(None, feeds)[0], atol=4e-3)


def test_a_form_in_float16():
    model, feeds = sample(LISTED)
    expected = stock(model).run(None, feeds)[0]
    for blocked in ([], ["GridSample"]):
        half = float16.convert_float_to_float16(
            to_proto(load_model(model)), keep_io_types=True, op_block_list=blocked
        )
        session = onnxshift.InferenceSession(half.SerializeToString())
        assert [fusion.op_type for fusion in session.report.fused] == ["DeformAttention"]
        np.testing.assert_allclose(session.run(None, feeds)[0], expected, atol=0.03)
