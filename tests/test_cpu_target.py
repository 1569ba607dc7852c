"""`optimize(model, target="cpu")`: what it makes of a network, and that the file is right on every route."""

from collections import Counter

import numpy as np
import onnx
import pytest

import onnxshift
from onnxshift import models
from onnxshift.measure.error import relative_error
from onnxshift.rewrite import optimize_with_report
from onnxshift.session.providers import Target
from tests.forms import session
from tests.rewriting import STOCK_HAS_DEFORM_CONV, build, every_conv3x3_pays, loaded, noise, stock


def counts(model):
    return Counter(node.op_type for node in model.graph.node)


def settings(model, *names):
    nodes = (node for node in model.graph.node if node.domain == "ai.onnxshift")
    values = ({each.name: onnx.helper.get_attribute_value(each) for each in node.attribute} for node in nodes)
    return [tuple(each.get(name) for name in names) for each in values]


def for_cpu(model, feeds):
    """Returns the file, once each way to run it has given the original's result."""
    with every_conv3x3_pays():
        result = onnxshift.optimize(model, target="cpu")
        again = onnxshift.optimize(result, target="cpu")
    onnx.checker.check_model(result, full_check=True)
    assert counts(again) == counts(result)
    expected = stock(model if STOCK_HAS_DEFORM_CONV else onnxshift.lower(model, False)).run(None, feeds)
    sessions = [session(each, library=True) for each in (result, again)]
    sessions += [
        onnxshift.InferenceSession(result.SerializeToString()),
        session(onnxshift.lower(result, False)),
    ]
    if STOCK_HAS_DEFORM_CONV or not counts(model)["DeformConv"]:
        sessions.append(session(result))
    for each in sessions:
        assert relative_error(each.run(None, feeds), expected) < 2e-5
    return result


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_blurred_resnet_keeps_only_its_stem_and_shortcuts_on_the_runtime(dynamic):
    model = models.resnet((1, 3, 96, 80), 10, width=16, classes=10, dynamic=dynamic)
    x = noise(*((2, 3, 71, 101) if dynamic else (1, 3, 96, 80))).astype(np.float32)
    ops = counts(for_cpu(model, {"input": x}))
    assert (ops["Conv"], ops["Conv3x3"], ops["ConvBlurPool"], ops["Add"]) == (4, 5, 3, 0)
    assert not counts(onnxshift.optimize(model))["Conv3x3"]


def test_a_neck_is_channels_last_inside_with_no_other_node():
    model = models.centernet_neck((1, 32, 11, 13), (16, 24, 8))
    result = for_cpu(model, models.example_inputs(model))
    assert [node.op_type for node in result.graph.node] == ["Conv3x3", "DeformConv"] * 3
    layouts = settings(result, "channels_last", "transpose_output", "mask_in_offset")
    assert layouts == [(0, 0, None), (0, 1, 1), (1, 0, None), (1, 0, 1), (1, 0, None), (1, 1, 1)]


def test_optimize_with_no_target_gives_a_cpu_file_its_convolutions_back():
    model = models.centernet_neck((1, 64, 11, 13), (64, 64))
    result, feeds = onnxshift.optimize(onnxshift.optimize(model, target="cpu")), models.example_inputs(model)
    assert counts(result) == {"Conv": 2, "Slice": 4, "Sigmoid": 2, "DeformConv": 2}
    assert onnxshift.optimize(result) == result
    got, expected = (session(each, library=True) for each in (result, onnxshift.optimize(model)))
    assert relative_error(got.run(None, feeds), expected.run(None, feeds)) < 2e-5


def test_a_cpu_file_with_only_convolutions_becomes_a_plain_one_again():
    model = build("y = Conv<pads=[1,1,1,1]>(x, k)", (1, 64, 6, 7), k=noise(64, 64, 3, 3))
    result, report = optimize_with_report(onnxshift.optimize(model, target="cpu"))
    assert [node.op_type for node in result.graph] == ["Conv"] and "made for the CPU" in report.notes[0]
    assert not result.functions and list(result.opset_imports) == [""]


def test_a_session_gives_other_providers_their_convolutions_back():
    model = models.centernet_neck((1, 64, 11, 13), (64, 64))
    result = onnxshift.optimize(model, target="cpu")
    assert counts(result)["Conv3x3"] == 2
    for_gpu, _ = loaded(result, Target(on_cpu=False))
    assert counts(for_gpu) == {"Conv": 2, "Slice": 4, "Sigmoid": 2, "DeformConv": 2}
    assert set(settings(for_gpu, "channels_last", "transpose_output", "mask_in_offset")) == {(0, 0, 0)}


@pytest.mark.parametrize("tune", [False, None])
def test_a_session_with_no_blocked_layout_keeps_the_file_s_forms(tune, monkeypatch):
    monkeypatch.setattr("onnxshift.session.tuning.compiler.block_size", lambda _: None)
    model = models.centernet_neck((1, 64, 11, 13), (64, 64))
    result, feeds = onnxshift.optimize(model, target="cpu"), models.example_inputs(model)
    running, _ = loaded(result, tune=tune)
    assert counts(running) == counts(result)
    got, expected = (session(each, library=True).run(None, feeds) for each in (running, result))
    assert relative_error(got, expected) == 0


@pytest.mark.parametrize(
    ("tail", "left"),
    [
        ("s = Add(x, c) y = Relu(s)", "Conv3x3"),
        ("r = Neg(x) s = Add(c, r) y = Relu(s)", "Neg Conv3x3"),
        ("r = Relu(c) y = Add(r, x)", "Conv3x3 Add"),
        ("s = Add(c, x) y = Mul(s, half)", "Conv3x3 Mul"),
        ("y = Add(c, c)", "Conv3x3 Add"),
        ("r = GlobalAveragePool(x) y = Add(c, r)", "Conv3x3 GlobalAveragePool Add"),
        ("s = Add(c, x) y = Mul(s, c)", "Conv3x3 Add Mul"),
    ],
)
def test_only_a_sum_of_equal_shapes_before_the_activation_is_taken_in(tail, left):
    model = build(
        f"c = Conv<pads=[1,1,1,1]>(x, k) {tail}", ("n", 16, "h", "w"), k=noise(16, 16, 3, 3), half=0.5
    )
    result = for_cpu(model, {"x": noise(2, 16, 7, 9).astype(np.float32)})
    assert " ".join(node.op_type for node in result.graph.node) == left


@pytest.mark.parametrize(
    ("channels", "side", "depth", "taken"),
    [(64, 56, 1, 1), (64, 300, 1, 0), (64, 300, 3, 3), (16, 300, 3, 0)],
)
def test_a_convolution_stays_where_the_changes_of_layout_would_cost_more(channels, side, depth, taken):
    chain = " ".join(f"c{i + 1} = Conv<pads=[1,1,1,1]>(c{i}, k)" for i in range(depth))
    weights = {"k": noise(channels, channels, 3, 3), "p": noise(channels, channels, 1, 1)}
    model = build(f"c0 = Conv(x, p) {chain} y = Conv(c{depth}, p)", (1, channels, side, side), **weights)
    result = onnxshift.optimize(model, target="cpu")
    assert counts(result)["Conv3x3"] == taken == len(optimize_with_report(model, "cpu")[1].fused)
    assert taken or result == model


def test_an_unknown_target_is_refused():
    with pytest.raises(onnxshift.OnnxShiftError, match="expected the target 'cpu' or none, got 'gpu'"):
        onnxshift.optimize(build("y = Relu(x)"), target="gpu")
