"""Each spelled-out form becomes one node. Whatever differs from it in meaning keeps its own result."""

import random

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest

import onnxshift
from onnxshift.graph.build import Builder
from onnxshift.graph.load import load_model
from onnxshift.graph.parse import Parsed
from onnxshift.graph.save import to_proto
from onnxshift.measure.runtime import RuntimeFailure, runtime_errors
from onnxshift.rewrite import optimize_ir, optimize_with_report
from onnxshift.rewrite.spelled_out import attention
from onnxshift.session.screen import screen
from tests.forms import session
from tests.rewriting import binomial, build, check, noise, stock
from tests.test_exports import EXPORTS, INDEX
from tests.test_gather_form import attribute, edited, layer, operand, swap_inputs

FUSED = [row["name"] for row in INDEX if (row["group"], row["expect"]) == ("forms", "fused")]
DCNV3, GATHERS = "dcnv3_grid_sample_a", "mosaic_gather_a"
END = 2**63 - 1


def sample(name):
    """The model, and its inputs: those of the second size, where it has one."""
    arrays = np.load(min(EXPORTS.glob(f"{name}.*npz")))
    return onnx.load(EXPORTS / f"{name}.onnx"), {key[3:]: arrays[key] for key in arrays if key[:3] == "in:"}


def rewritten(model, feeds):
    """Returns the op types that are left and the reasons, once every element is known to be the same."""
    with runtime_errors():
        expected = stock(model).run(None, feeds)
    result = load_model(model)
    report = optimize_ir(result)
    if report.fused:
        onnxshift.opset.complete(result)
        got = session(to_proto(result), library=True, optimize=False).run(None, feeds)
        for ours, theirs in zip(got, expected, strict=True):
            assert ours.shape == theirs.shape
            np.testing.assert_allclose(ours, theirs, atol=2e-5 * np.abs(theirs).max(initial=0), rtol=0)
    ops = [node.op_type for node in result.graph if node.op_type != "Constant"]
    return ops, "; ".join(refusal.reason for refusal in report.declined)


@pytest.mark.parametrize("name", FUSED)
def test_a_form_becomes_one_node(name):
    model, report = optimize_with_report(EXPORTS / f"{name}.onnx")
    assert (len(report.fused), report.declined) == (1, [])
    left = {node.op_type for node in model.graph}
    assert not left & {"Floor", "FusedConv", "GatherElements", "GatherND", "GridSample", "Range", "ReduceSum"}
    assert not left & {"Pad", "Slice"} or "nocentre" in name  # There they insert the missing tap.
    if "core" in name or name.startswith(("upfirdn", "gpen", "pair", "sliced", "filter2d", "gaussian")):
        assert len(model.graph) == 1


def test_the_conv_that_makes_the_offsets_reorders_them():
    ops, _ = rewritten(*sample("gathers_k3_opset11__legacy_dyn"))
    assert sorted(ops) == ["Conv", "Conv", "DeformConv", "Sigmoid"]


def changed_constant(index, change):
    def edit(node):
        new = change(ir.convenience.get_const_tensor(node.inputs[index]).numpy().copy())
        operand(index, new)(node)

    return edit


def nudged(array):
    array.flat[array.size // 2] += 1e-3
    return array


def becomes(op_type):
    return lambda node: setattr(node, "op_type", op_type)


def exposed(node):
    node.graph.outputs.append(node.outputs[0])


def followed_by(op_type):
    def edit(node):
        builder = Builder(node)
        node.replace_input_with(0, builder.op(op_type, node.inputs[0]))

    return edit


MISSES = {
    "nearest": (DCNV3, "GridSample", 0, attribute(mode="nearest"), "not bilinear"),
    "a clamped border": (DCNV3, "GridSample", 0, attribute(padding_mode="border"), "zeros outside"),
    "aligned corners": (DCNV3, "GridSample", 0, attribute(align_corners=1), "not divided by the size"),
    "one grid entry": (DCNV3, "Add", 0, changed_constant(0, nudged), "not regular"),
    "one divisor": (DCNV3, "Div", 0, changed_constant(1, nudged), "not divided by the size"),
    "an added mask": (DCNV3, "Mul", -1, becomes("Add"), "not multiplied by a mask"),
    "a mask in another order": (DCNV3, "Transpose", -2, attribute(perm=[0, 3, 1, 2]), "not arranged"),
    "shared samples": (DCNV3, "GridSample", 0, exposed, "used elsewhere"),
    "an edge border": (GATHERS, "Pad", 0, attribute(mode="edge"), "not padded with zeros"),
    "no border": (GATHERS, "Pad", 0, operand(1, [0, 0, 0, 0, 0, 0, 2, 2]), "four sides"),
    "a lower bound": (GATHERS, "Clip", 0, operand(2, np.float32(11)), "Clip"),
    "swapped halves": (GATHERS, "Concat", 3, swap_inputs, "Sub"),
    "swapped tap rows": (GATHERS, "Concat", -1, swap_inputs, "Concat"),
    "a corner subtracted": (GATHERS, "Add", -1, becomes("Sub"), "Sub"),
    "an activation on the samples": (GATHERS, "Conv", 0, followed_by("Relu"), "Relu"),
    "a tap moved": (GATHERS, "Add", 0, changed_constant(0, nudged), "not regular"),
    "an unknown activation": ("gather_fused_conv_a", "FusedConv", 0, attribute(activation="Elu"), "Elu"),
    "a fixed row length": ("gathers__dynamo_dyn", "Mul", 4, operand(1, 12), "Mul"),
    "a grid with a limit": ("gathers__dynamo_dyn", "Cast", 0, followed_by("Abs"), "plain arithmetic"),
}


@pytest.fixture
def without_attention(monkeypatch):
    """Attention takes most of what is nearly DCNv3, and the reason is then not shown."""
    monkeypatch.setattr(attention, "prove", lambda *_: None)


@pytest.mark.parametrize(
    "name", ["aligned corners", "one grid entry", "one divisor", "a mask in another order"]
)
def test_what_is_nearly_dcnv3_is_attention(name):
    file, op_type, index, edit, _ = MISSES[name]
    model, feeds = sample(file)
    ops, reasons = rewritten(edited(model, op_type, edit, index), feeds)
    assert "DeformAttention" in ops and "GridSample" not in ops and not reasons


@pytest.mark.parametrize("name", MISSES)
def test_a_near_miss_gets_its_reason(name, without_attention):
    file, op_type, index, edit, reason = MISSES[name]
    model = edited(sample(file)[0], op_type, edit, index)
    _, report = optimize_with_report(model)
    assert not report.fused
    (refusal,) = report.declined
    assert reason in refusal.reason
    assert not screen(Parsed(model.SerializeToString()))


def test_a_size_that_tracing_made_constant_is_declined(without_attention):
    def fix_size(node):
        operand(1, np.tile(np.float32([12, 13]), 18))(node)

    model, feeds = sample("dcnv3__legacy_dyn")
    ops, reasons = rewritten(edited(model, "Div", fix_size, -2), feeds)
    assert "GridSample" in ops and "not divided by the size" in reasons


def test_a_dcnv3_reads_a_border_that_is_not_zero_as_it_is():
    model, feeds = sample(DCNV3)
    ops, reasons = rewritten(edited(model, "Pad", attribute(mode="edge")), feeds)
    assert (ops[-2:], reasons) == (["Pad", "DeformConv"], "")


def mutations(model):
    """Yields (node, operand or None, entry, step): each way to get one small thing wrong."""
    small = {t.name: np.prod(t.dims, dtype=int) for t in model.graph.initializer}
    small |= {n.output[0]: np.prod(n.attribute[0].t.dims, dtype=int) for n in model.graph.node if not n.input}
    for at, node in enumerate(model.graph.node):
        if node.op_type in ("Concat", "Div", "Sub", "Transpose"):
            yield at, None, 0, 0
        for index, name in enumerate(node.input):
            count = small.get(name, 0)
            yield from ((at, index, entry, step) for entry in range(count * (count <= 8)) for step in (-1, 1))


def mutated(model, at, index, entry, step):
    editable = load_model(model)
    node = list(editable.graph)[at]

    def change(array):
        array.flat[entry : entry + 1] += np.array(step).astype(array.dtype)
        return array

    if index is not None:
        changed_constant(index, change)(node)
    elif node.op_type == "Transpose":
        *others, one, other = node.attributes.get_ints("perm")
        attribute(perm=[*others, other, one])(node)
    elif len(node.inputs) > 1:
        swap_inputs(node)
    for value in (output for node in editable.graph for output in node.outputs):
        value.shape = None
    return to_proto(editable)


@pytest.mark.parametrize(
    "name",
    ["dcnv3_core_g2__dynamo_dyn", "gathers__dynamo_dyn", "gpen__dynamo_dyn", "upfirdn__legacy_dyn"],
)
def test_any_small_change_keeps_its_own_result(name):
    model, feeds = sample(name)
    every, compared = list(mutations(model)), 0
    for mutation in random.Random(0).sample(every, 25):
        try:
            rewritten(mutated(model, *mutation), feeds)
            compared += 1
        except RuntimeFailure:  # Stock refuses it.
            continue
    assert compared >= 3


@pytest.mark.parametrize(
    ("activation", "left"),
    [("Relu", []), ("LeakyRelu", []), ("Clip", []), ("Tanh", ["Tanh"]), ("HardSigmoid", ["HardSigmoid"])],
)
def test_the_gather_form_as_the_runtime_saves_it(tmp_path, activation, left):
    model, feeds = layer()
    editable = load_model(model)
    limits = [np.float32([-0.5]).reshape(()), np.float32([1]).reshape(())] * (activation == "Clip")
    editable.graph.outputs[0] = Builder(editable.graph).op(activation, editable.graph.outputs[0], *limits)
    editable.graph.outputs[0].dtype = ir.DataType.FLOAT
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "saved.onnx")
    onnxruntime.InferenceSession(to_proto(editable).SerializeToString(), options)
    saved = onnx.load(tmp_path / "saved.onnx")
    assert saved.graph.node[-1].op_type == "FusedConv"
    assert rewritten(saved, feeds) == (["DeformConv", *left], "")


def test_a_fused_conv_keeps_its_residual():
    model, feeds = sample("gather_fused_conv_a")
    residual = noise(1, 16, 12, 14).astype(np.float32)
    ops, _ = rewritten(edited(model, "FusedConv", operand(3, residual)), feeds)
    assert ops == ["DeformConv", "Add", "Relu"]


def test_a_quantized_gather_form_runs_as_it_is():
    model, feeds = sample("gather_quantized_a")
    ours = onnxshift.InferenceSession(model.SerializeToString())
    assert (ours.report.fused, ours.report.tuned) == ([], False)
    assert [refusal.reason for refusal in ours.report.declined] == ["it is inside a quantized region"]
    np.testing.assert_array_equal(ours.run(None, feeds), session(model).run(None, feeds))


def test_samples_that_no_conv_reads_get_a_reason():
    def multiply(node):
        node.op_type = "MatMul"
        node.attributes.clear()
        operand(1, noise(39, 4).astype(np.float32))(node)

    model, feeds = sample(GATHERS)
    assert "go to a MatMul" in rewritten(edited(model, "Conv", multiply), feeds)[1]

    def block(node):
        node.domain = "com.microsoft.nchwc"

    _, report = optimize_with_report(edited(model, "Conv", block))
    assert "one processor's layout" in report.declined[0].reason


def test_a_session_leaves_a_blocked_blur_to_the_runtime():
    report = onnxshift.InferenceSession(EXPORTS / "zero_border_slower_a.onnx").report
    assert not report.fused and "its own layout" in report.declined[0].reason


def test_a_warp_passes_the_screen_and_gets_no_reason():
    warp = build(
        "t = Transpose<perm=[0,2,3,1]>(flow) g = Add(t, one) s = GridSample(x, g) y = Mul(s, x)",
        inputs=", float[2,2,9,8] flow",
        one=1.0,
    )
    assert screen(Parsed(warp.SerializeToString()))
    assert not optimize_with_report(warp)[1].declined


BLUR, ROWS = "Conv<group=4>", "Conv<group=4, pads=[0,1,0,1]>"
CHAINS = {
    "a crop on each side": (f"a = {BLUR}(x, w) y = Slice(a, one, last, axes, two)", "BlurPool"),
    "a crop into the border": (
        f'a = Pad<mode="reflect">(x, pads) b = Slice(a, two, last, axes) y = {BLUR}(b, w)',
        "BlurPool",
    ),
    "a stride before the filter": (f"a = Slice(x, one, end, axes, two) y = {BLUR}(a, w)", "Slice BlurPool"),
    "a fixed end": (f"a = {BLUR}(x, w) y = Slice(a, one, five, axes, two)", "BlurPool Slice"),
    "a pair": (f"a = {ROWS}(x, row) y = Conv<group=4, strides=[2,2]>(a, column, bias)", "BlurPool"),
    "a bias inside a pair": (
        f"a = {ROWS}(x, row, bias) y = Conv<group=4, pads=[1,0,1,0]>(a, column)",
        "BlurPool BlurPool",
    ),
    "one axis twice": (f"a = {ROWS}(x, row) y = {ROWS}(a, row)", "BlurPool BlurPool"),
    "two borders": (
        f'a = Pad<mode="edge">(x, pads) b = {BLUR}(a, row) y = Conv<group=4, pads=[1,0,1,0]>(b, column)',
        "BlurPool BlurPool",
    ),
    "a result that is read twice": (
        f"a = {BLUR}(x, w) b = Slice(a, one, end, axes, two) m = GlobalMaxPool(a) y = Add(b, m)",
        "BlurPool Slice GlobalMaxPool Add",
    ),
}


@pytest.mark.parametrize("name", CHAINS)
def test_what_joins_a_blur(name):
    body, left = CHAINS[name]
    pairs = {"one": 1, "two": 2, "five": 5, "last": -1, "end": END}
    constants = {key: [n, n] for key, n in pairs.items()} | {"axes": [2, 3], "pads": [0, 0, 1, 2, 0, 0, 2, 1]}
    constants |= {
        "w": binomial(4, 1, 1) * np.outer(noise(3), noise(4)),
        "row": noise(4, 1, 1, 1) * noise(3),
        "column": binomial(4, 1, 1) * noise(5, 1),
        "bias": noise(4),
    }
    ops, reasons = check(build(body, ("n", 4, "h", "w"), **constants), (2, 4, 13, 12))
    assert (ops.replace("Constant ", ""), reasons) == (left, "")
