"""Without the library, a file from `optimize` leaves the runtime with the standard ops that it came from."""

import numpy as np
import onnx
import onnx.reference
import onnxruntime
import pytest

import onnxshift
from onnxshift import models, opset, reference
from onnxshift.measure.error import relative_error
from tests.forms import session
from tests.rewriting import binomial, build, noise, stock

X = noise(2, 4, 9, 8).astype(np.float32)
# Each differs from the others in its border, its filter, its bias, its activation or its layout.
MIXED = """
    p = Pad<mode="reflect">(x, pads) a = Conv<group=4>(p, w)
    q = Conv<group=4, pads=[2,1,1,2]>(a, wide, bias) b = Relu(q)
    r = Pad<mode="edge">(b, pads) s = Conv<group=4, strides=[2,1]>(r, w) c = Clip(s, low, high)
    m = Mul(c, c) t = Transpose<perm=[0,3,1,2]>(m) u = Conv<group=8, pads=[1,1,1,1]>(t, eight)
    v = Transpose<perm=[0,2,3,1]>(u) y = LeakyRelu<alpha=0.3>(v)
"""
CONSTANTS = {
    "wide": binomial(4, 4, 4),
    "eight": binomial(8, 3, 3),
    "bias": noise(4),
    "low": 0.125,
    "high": 0.5,
}


def as_the_runtime_runs(model, path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(path)
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    return sorted(node.op_type for node in onnx.load(path).graph.node)


def mixed():
    return build(MIXED, ("n", 4, "h", 8), pads=[0, 0, 1, 1] * 2, **CONSTANTS)


@pytest.mark.parametrize(
    "make", [mixed, lambda: models.resnet((1, 3, 64, 64), 10, width=16, classes=10, dynamic=True)]
)
def test_the_runtime_is_left_with_the_original_s_nodes(make, tmp_path):
    model = make()
    optimized = onnxshift.optimize(model)
    assert optimized.functions and onnxshift.optimize(optimized) == optimized
    path = tmp_path / "saved.onnx"
    assert as_the_runtime_runs(optimized, path) == as_the_runtime_runs(model, path)


def test_one_body_serves_nodes_that_differ():
    model = mixed()
    optimized = onnxshift.optimize(model)
    onnx.checker.check_model(optimized, full_check=True)
    assert [node.op_type for node in optimized.graph.node] == ["BlurPool"] * 3 + ["Mul", "BlurPool"]
    evaluators = [onnx.reference.ReferenceEvaluator(optimized, new_ops=reference.OPS)]
    sessions = [session(optimized), session(optimized, optimize=False), session(optimized, library=True)]
    for each in sessions + evaluators:
        assert relative_error(each.run(None, {"x": X}), stock(model).run(None, {"x": X})) < 1e-6


def test_attach_gives_an_edited_node_its_meaning_again():
    optimized = onnxshift.optimize(mixed())
    next(each for each in optimized.graph.node[0].attribute if each.name == "border").s = b"wrap"
    attached = opset.attach(optimized)
    assert not any(each.name.startswith("body_") for node in attached.graph.node for each in node.attribute)
    expected = session(optimized, library=True).run(None, {"x": X})
    assert relative_error(session(attached).run(None, {"x": X}), expected) < 1e-6


def test_a_node_that_the_source_had_keeps_a_reflection_wider_than_the_image():
    optimized = onnxshift.optimize(models.blur_pool((1, 4, 9, 8), 7, fused=True, dynamic=True))
    x = X[:, :, :2, :1]
    expected = reference.blur_pool(x, kernel_shape=[7, 7])
    np.testing.assert_allclose(session(optimized).run(None, {"input": x})[0], expected, atol=1e-6)


@pytest.mark.parametrize(
    "body",
    [
        'y = Conv<group=4, strides=[2,2], auto_pad="SAME_UPPER">(x, w)',
        'p = Pad<mode="wrap">(x, pads) y = Conv<group=4>(p, w)',
    ],
)
def test_the_body_follows_an_edit_of_the_input_sizes(body):
    model = build(body, pads=[0, 0, 1, 1] * 2)
    optimized = onnxshift.optimize(model)
    for each in (model, optimized):
        each.graph.ClearField("value_info")
        for info in (*each.graph.input, *each.graph.output):
            info.type.tensor_type.ClearField("shape")
    feeds = {"x": noise(1, 4, 12, 11).astype(np.float32)}
    assert optimized.functions
    assert relative_error(session(optimized).run(None, feeds), stock(model).run(None, feeds)) < 1e-6


def test_nodes_that_differ_run_inside_a_loop():
    body = """y = Loop(two, "", x)
        <body = turn (int64 i, bool c, float[2,4,9,8] z) => (bool d, float[2,4,9,8] b) {
        d = Identity(c) p = Pad<mode="wrap">(z, pads) a = Conv<group=4>(p, w) r = Relu(a)
        q = Pad<mode="wrap">(r, pads) b = Conv<group=4>(q, w) }>"""
    model = build(body, pads=[0, 0, 1, 1] * 2, two=2)
    optimized = onnxshift.optimize(model)
    assert optimized.functions
    assert relative_error(session(optimized).run(None, {"x": X}), stock(model).run(None, {"x": X})) < 1e-6
