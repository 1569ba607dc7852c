"""Formulas for dynamic sizes, against Python's integers and the runtime's shapes."""

import operator
import random

import numpy as np
import pytest

from onnxshift.graph.formula import Formula, names, quotient, substitute
from onnxshift.graph.load import load_model
from onnxshift.rewrite import optimize_ir
from onnxshift.rewrite.prepare import prepare
from onnxshift.rewrite.sizes import OurSizes
from tests.rewriting import build, noise, stock

H, W = Formula.named("h"), Formula.named("w")


def test_arithmetic_agrees_with_integers():
    draw = random.Random(0)
    for _ in range(200):
        values = {"h": draw.randrange(50), "w": draw.randrange(50)}
        pairs = [(H, values["h"]), (W, values["w"]), *((n, n) for n in (-3, 1, 2, 5))]
        for _ in range(6):
            one, other = draw.choice(pairs[-2:] + pairs[:2]), draw.choice(pairs)
            function = draw.choice([operator.add, operator.sub, operator.mul, operator.floordiv])
            other = [draw.choice([2, 3, 4, 6])] * 2 if function is operator.floordiv else other
            pairs.append(tuple(map(function, one, other)))
        assert [substitute(formula, values) for formula, _ in pairs] == [number for _, number in pairs]


def test_equal_sizes_compare_equal():
    assert ((H - 1) // 2 + 1 - 1) // 2 + 1 == (H + 3) // 4 != H // 4
    assert (H + 2) * (W + 2) - H * W - 2 * (H + W) == 4
    assert quotient((H + 2) * (W + 1) * 6, (W + 1) * 3) == 2 * H + 4
    assert quotient(H * W + 1, W) is None and quotient(H, 2) is None


BODIES = {
    "y = Conv<group=4, strides=[2,3], pads=[1,0,2,1]>(x, w)": True,
    'y = Conv<group=4, strides=[2,2], auto_pad="SAME_UPPER">(x, w)': True,
    "a = MaxPool<kernel_shape=[2,3], pads=[1,0,0,1]>(x) y = Conv<group=4, strides=[2,1]>(a, w)": True,
    "y = ConvTranspose<group=4, strides=[2,3], pads=[1,0,0,1], output_padding=[1,2]>(x, w)": True,
    'y = Resize(x, "", scales)': True,
    "a = Concat<axis=2>(x, x) y = Tile(a, four)": True,
    "a = Pad(x, eight) y = Slice(a, one, minus, two, two)": True,
    "a = Flatten<axis=3>(x) b = Shape(x) c = Reshape(a, b) d = Sigmoid(c) y = Add(x, d)": True,
    "y = MaxPool<kernel_shape=[2,2], strides=[2,2], ceil_mode=1>(x)": False,
    "y = Slice(x, one, two, two)": False,
}


@pytest.mark.parametrize("step", [prepare, optimize_ir])
@pytest.mark.parametrize("body", BODIES)
def test_a_formula_gives_the_runtimes_shape(body, step):
    lists = {"one": [1], "two": [2], "minus": [-1], "four": [1, 2, 1, 3], "eight": [0, 0, 1, 2, 0, 0, 3, -1]}
    model = build(body, ("n", 4, "h", "w"), scales=[1.0, 1, 2, 3], **lists)
    editable = load_model(model)
    step(editable)
    shape = OurSizes(editable).shape(editable.graph.outputs[0])
    assert (set().union(*map(names, shape)) <= {"n", "h", "w"}) == BODIES[body]
    for n, h, w in [(1, 7, 10), (3, 12, 5)] * BODIES[body]:
        (y,) = stock(model).run(None, {"x": noise(n, 4, h, w).astype(np.float32)})
        assert tuple(substitute(size, {"n": n, "h": h, "w": w}) for size in shape) == y.shape
