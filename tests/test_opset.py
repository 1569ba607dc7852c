"""Writing models, and making them run without the library."""

import subprocess
import sys

import numpy as np
import onnx
import onnx.inliner
import onnx_ir as ir
import pytest
from onnx import helper, parser
from onnx.reference import ReferenceEvaluator
from onnxscript import FLOAT, script
from onnxscript import opset19 as op

from onnxshift import OnnxShiftError, opset, reference
from onnxshift.cases import table
from onnxshift.cases.case import typed
from onnxshift.opset import BlurPool, DeformConv
from onnxshift.spec import SPECS
from tests.forms import assert_right, each, needs_standard_deform_conv, run, session

X = np.random.default_rng(0).standard_normal((2, 4, 9, 8), np.float32)
FIRST_CASES = [table(op_type)[0] for op_type in SPECS]


def parse(text, version=19, ours=1):
    return parser.parse_model(
        f'<ir_version: 8, opset_import: ["": {version}, "ai.onnxshift": {ours}, "local": 1]> {text}'
    )


def attached(model):
    model = opset.attach(model)
    onnx.checker.check_model(model, full_check=True)
    return model


def named(name):
    return next(case for case in table() if case.name == name)


def merged(cases):
    """The cases side by side in one model, and its feeds."""
    model, feeds = cases[0].model(), {}
    model.graph.Clear()
    model.graph.name = "merged"
    for index, case in enumerate(cases):
        model.graph.MergeFrom(onnx.compose.add_prefix_graph(case.model().graph, f"c{index}_"))
        feeds |= {f"c{index}_{name}": array for name, array in case.feeds().items()}
    return model, feeds


def test_make_node_writes_every_attribute():
    node = opset.make_node("BlurPool", ["x"], ["y"], kernel_shape=[3, 4], alpha=1)
    assert {a.name: helper.get_attribute_value(a) for a in node.attribute} == {
        "kernel_shape": [3, 4],
        "taps": [0.25, 0.5, 0.25, 0.125, 0.375, 0.375, 0.125],
        "strides": [2, 2],
        "pads": [1, 1, 1, 2],
        "auto_pad": b"NOTSET",
        "border": b"reflect",
        "channels_last": 0,
        "activation": b"none",
        "alpha": 1,
        "beta": 0,
    }
    assert helper.get_node_attr_value(node, "alpha").__class__ is float


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda: opset.make_node("Blur", ["x"], ["y"]), "no op 'Blur'; it has BlurPool"),
        (lambda: opset.make_node("DeformConv", ["x", "w", "o"], ["y"]), "strides to be 1, 2 or 3 values"),
        (lambda: opset.make_node("DeformConv", ["x", "w"], ["y"], strides=[1]), "offset to be a tensor"),
        (lambda: opset.binomial(0), "1 to 64 taps, got 0"),
        (lambda: opset.blur_attributes("keras"), "among antialiased-cnns, .* got 'keras'"),
        (
            lambda: opset.attach(parse("g (float[1,1,8] x) => (y) { y = ai.onnxshift.Later(x) }", ours=2)),
            "needs ai.onnxshift version 2, but this onnxshift has version 1: upgrade",
        ),
    ],
)
def test_refusals(write, message):
    with pytest.raises(OnnxShiftError, match=message):
        write()


def test_binomial_filters_and_padding_by_name():
    assert opset.binomial(1) == [1]
    assert np.multiply(opset.binomial(7), 64).tolist() == [1, 6, 15, 20, 15, 6, 1]
    assert opset.blur_attributes("antialiased-cnns", 4)["pads"] == [1, 1, 2, 2]
    assert opset.blur_attributes("timm", 4, 2, rank=1)["pads"] == [2, 2]
    # SAME gives ceil(size / 2), and starts an even size with no padding.
    x = np.arange(1.0, 7.0).reshape(1, 6, 1)
    y = reference.max_blur_pool(x, **opset.blur_attributes("tensorflow", rank=1, with_max=True))
    assert y.ravel().tolist() == [3, 5, 4.5]


@script()
def scripted(x: FLOAT["N", 4, "H", "W"], w: FLOAT[3, 4, 1, 1]) -> FLOAT["N", 3, None, None]:  # noqa: F821
    small = BlurPool(x, kernel_shape=[3, 3], border="edge")
    return DeformConv(op.Neg(small), w, op.Slice(small, [0], [2], [1]), activation="leaky_relu", alpha=0.5)


def test_script_runs_eagerly_and_as_a_model():
    w = X.ravel()[:12].reshape(3, 4, 1, 1)
    small = reference.blur_pool(X, kernel_shape=[3, 3], border="edge")
    expected = reference.deform_conv(-small, w, small[:, :2], activation="leaky_relu", alpha=0.5)
    np.testing.assert_allclose(scripted(X, w), expected, atol=1e-5)
    model = attached(scripted.to_model_proto())
    for library in (False, True):
        np.testing.assert_allclose(run(model, {"x": X, "w": w}, library=library), expected, atol=1e-5)


@pytest.mark.parametrize("op_type", SPECS)
def test_one_body_serves_nodes_of_every_kind(op_type):
    cases = table(op_type)
    cases = cases[:: len(cases) // 5 | 1]
    model, feeds = merged(cases)
    model = attached(model)
    assert [function.name for function in model.functions] == [op_type]
    for library in (False, True):
        for case, y in zip(cases, session(model, library=library).run(None, feeds), strict=True):
            assert_right(case, y)


@each(FIRST_CASES)
def test_bodies_outside_the_usual_session(case):
    model = attached(case.model())
    assert_right(case, run(model, case.feeds(), optimize=False))
    assert_right(case, run(onnx.inliner.inline_local_functions(model), case.feeds()))
    assert_right(case, ReferenceEvaluator(model).run(None, case.feeds())[0])


@each(FIRST_CASES)
def test_bodies_are_valid_at_every_later_opset(case):
    for version in range(20, onnx.defs.onnx_opset_version() + 1):
        model = case.model()
        model.opset_import[0].version = version
        model = attached(model)
        assert model.opset_import[0].version == version
        if version == 21:  # The last that every supported runtime loads.
            assert_right(case, run(model, case.feeds()))


def test_attaching_twice_equals_once_and_leaves_the_argument_alone():
    source = named("DeformConv-v1-float32").model(portable=False)
    before = source.SerializeToString()
    once = attached(source)
    assert source.SerializeToString() == before
    assert attached(once) == once


_NESTED = """
g (bool flag, float[N,4,H,W] x, double[N,4,H,W] d)
    => (float[N,4,?,?] y, float[N,4,?,?] z, double[N,4,?,?] e) {
    y = If (flag) <
        then_branch = a () => (float[N,4,?,?] t) { t = ai.onnxshift.BlurPool <kernel_shape = [3, 3]> (x) },
        else_branch = b () => (float[N,4,?,?] u) { u = ai.onnxshift.MaxBlurPool <kernel_shape = [4, 4]> (x) }>
    z = local.Down <rule = "wrap"> (x)
    e = local.Down <rule = "edge"> (d)
}
<domain: "local", opset_import: ["": 13, "ai.onnxshift": 1]>
Down <rule> (p) => (q) { q = ai.onnxshift.BlurPool <kernel_shape = [2, 5], border: string = BORDER> (p) }
"""


@pytest.mark.parametrize("border", ["@rule", '"zero"'])
@pytest.mark.parametrize("library", [False, True])
def test_subgraphs_and_local_functions(border, library):
    model = attached(parse(_NESTED.replace("BORDER", border), version=13))
    running = session(model, library=library)
    wrap, edge = ("wrap", "edge") if border == "@rule" else ("zero", "zero")
    for flag, blur, size in ((True, reference.blur_pool, 3), (False, reference.max_blur_pool, 4)):
        y, z, e = running.run(None, {"flag": np.array(flag), "x": X, "d": X.astype(np.float64)})
        np.testing.assert_allclose(y, blur(X, kernel_shape=[size] * 2), atol=1e-6)
        np.testing.assert_allclose(z, reference.blur_pool(X, kernel_shape=[2, 5], border=wrap), atol=1e-6)
        expected = reference.blur_pool(X.astype(np.float64), kernel_shape=[2, 5], border=edge)
        np.testing.assert_allclose(e, expected, atol=1e-14)


def test_shapes_are_inferred_through_a_chain():
    model = parse("""g (float[N,4,32,W] x) => (y) {
        a = ai.onnxshift.BlurPool <kernel_shape = [3, 3]> (x)
        b = Concat <axis = 1> (a, a)
        c = ai.onnxshift.MaxBlurPool <kernel_shape = [3, 3], strides = [3, 1]> (b)
        y = Relu(c)
    }""")
    inferred = onnx.shape_inference.infer_shapes(attached(model), strict_mode=True)
    dims = inferred.graph.output[0].type.tensor_type.shape.dim
    assert [dim.dim_value or dim.dim_param for dim in dims[:3]] == ["N", 8, 5]
    assert not dims[3].HasField("dim_value")


def embedded_with_standard_op(model):
    editable = ir.from_proto(model)
    opset.embed(editable, standard_deform_conv=True)
    onnx.checker.check_model(ir.to_proto(editable), full_check=True)
    return ir.to_proto(editable), opset.uses_standard_deform_conv(editable)


@needs_standard_deform_conv
@pytest.mark.parametrize("dtype", ["float32", "float16", "float64"])
def test_the_standard_body(dtype, capfd):
    rows = ("v1", "mask-only", "uneven", "clip", "leaky_relu", "groups-cross-offset-groups", "wild-offsets")
    cases = [named(f"DeformConv-{row}-float32") for row in rows]
    cases = [type(c)(c.name, c.op_type, typed(dtype, *c.inputs), c.attributes) for c in cases]
    model, feeds = merged(cases)
    model, is_standard = embedded_with_standard_op(model)
    assert is_standard
    for case, y in zip(cases, session(model).run(None, feeds), strict=True):
        assert_right(case, y)
    assert not capfd.readouterr().err


@pytest.mark.parametrize("other", ["v1-last", "xy-uneven", "scale-zero", "1d", "3d"])
def test_the_standard_body_needs_every_node_to_be_standard(other):
    model, _ = merged([named("DeformConv-v1-float32"), named(f"DeformConv-{other}-float32")])
    assert not embedded_with_standard_op(model)[1]


def test_completing_does_not_import_onnxscript():
    code = "import sys, onnxshift.opset; sys.exit('onnxscript' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_shapes_reach_the_end_of_a_long_chain():
    layers = " ".join(
        f"b{i} = ai.onnxshift.BlurPool <kernel_shape = [3], strides = [1], pads = [0, 0]> (x{i})"
        f" x{i + 1} = Relu (b{i})"
        for i in range(40)
    )
    model = ir.from_proto(parse(f"g (float[N,4,100] x0) => (x40) {{ {layers} }}"))
    opset.infer_shapes(model)
    assert model.graph.outputs[0].shape == ["N", 4, 20]
