"""What follows one of our ops is folded into it exactly, or stays."""

import numpy as np
import pytest

from onnxshift.rewrite import optimize_with_report
from tests.rewriting import build, check, noise

LAYERS = {
    "BlurPool": "a = Conv<group=4, pads=[1,1,1,1]>(x, w, b)",
    "DeformConv": "a = DeformConv<pads=[1,1,1,1]>(x, k, offset, b)",
}
NORM = "BatchNormalization(a, b, b, b, variance)"
CONSTANTS = {
    "k": noise(4, 4, 3, 3),
    "offset": noise(2, 18, 4, 4),
    "b": noise(4),
    "variance": noise(4) ** 2,
    "channel": noise(4, 1, 1),
    "deeper": noise(1, 1, 4, 1, 1),
    "low": -0.25,
    "high": 0.5,
}


@pytest.mark.parametrize("op", LAYERS)
@pytest.mark.parametrize(
    ("tail", "left"),
    [
        (f"c = {NORM} d = Sub(channel, c) e = Div(d, low) f = Mul(channel, e) y = Clip(f, low, high)", ""),
        ("c = Add(a, channel) d = Sub(c, high) y = Clip(d, , high)", ""),
        ("top = CastLike(high, x) y = Clip(a, low, top)", ""),
        ("c = LeakyRelu<alpha=0.3>(a) y = Mul(c, channel)", " Mul"),
        ("y = Mul(a, b)", " Mul"),  # This scales columns, though it has as many values as there are channels.
        ("y = Div(channel, a)", " Div"),
        ("c = Relu(a) y = Add(c, a)", " Relu Add"),
        ("c = Add(a, deeper) y = ReduceSum<keepdims=0>(c, first)", " Add ReduceSum"),
    ],
)
def test_tail(op, tail, left):
    model = build(f"{LAYERS[op]} {tail}", (2, 4, 4, 4), first=[0], **CONSTANTS)
    assert check(model, tolerance=1e-4 if "Div(channel" in tail else 1e-5) == (op + left, "")


@pytest.mark.parametrize(
    ("tail", "options", "reason"),
    [
        (f"y = {NORM}", {"inputs": ", float[4] variance"}, "a batch norm parameter can be overridden"),
        (f"y = {NORM}", {"inputs": ", float[4,4,3,3] k"}, "the weight can be overridden"),
        (f"y, m, v = {NORM.replace('(', '<training_mode=1>(')}", {}, "training mode"),
        ("y = Div(a, low)", {"low": 0.0}, "not be finite"),
        ("y = Mul(a, low)", {"low": 1e-6, "dtype": np.float16}, "not fit float16"),
    ],
)
def test_declined_fold(tail, options, reason):
    model = build(f"{LAYERS['DeformConv']} {tail}", (2, 4, 4, 4), **{**CONSTANTS, **options})
    result, report = optimize_with_report(model)
    assert len(result.graph) == 2
    assert [reason in refusal.reason for refusal in report.declined] == [True]


def test_shared_weights_are_not_scaled_for_their_other_reader():
    body = f"{LAYERS['DeformConv']} c = {NORM} y = DeformConv<pads=[1,1,1,1]>(c, k, offset, b)"
    assert check(build(body, (2, 4, 4, 4), **CONSTANTS)) == ("DeformConv DeformConv", "")


def test_one_channel_is_not_broadcast_to_several():
    model = build("a = Conv(x, w) y = Mul(a, channel)", (2, 1, 5, 4), w=np.ones((1, 1, 2, 2)), **CONSTANTS)
    assert check(model) == ("BlurPool Mul", "")
