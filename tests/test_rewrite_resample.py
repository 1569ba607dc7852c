"""Each spelling of blurred upsampling and of the alias-free activation, and what only looks like one."""

import numpy as np
import pytest

import onnxshift
from onnxshift.graph.parse import Parsed
from onnxshift.session.screen import screen
from tests.rewriting import binomial, build, check, loaded, noise, our_ops

SKEWED = np.tile(np.outer([1, 4, 2, -1], [3, 1, 2]) / 8, (4, 1, 1, 1))
END = 2**63 - 1
TRANSPOSED = "ConvTranspose <group=4, strides=[2,2]{}>"


def transposed(more="", x="x", y="y"):
    return f"{y} = {TRANSPOSED.format(more and ', ' + more)} ({x}, w)"


@pytest.mark.parametrize("shape", [("n", 4, "h", "w"), (1, 4, 1, 1)], ids=str)
@pytest.mark.parametrize(
    "body",
    [
        transposed("pads=[1,0,2,1], output_padding=[1,0]"),
        transposed('auto_pad="SAME_LOWER"'),
        # The crop is narrower than the filter's reach, so the last outputs read zeros beyond the border.
        f'p = Pad <mode="edge"> (x, pads)  {transposed(x="p", y="t")} '
        "m = Mul(gain, t)  y = Slice(m, starts, ends, axes)",
        "t = ConvTranspose <group=4, strides=[3,1]> (x, column) "
        "y = ConvTranspose <group=4, strides=[1,2]> (t, row)",
        f"{transposed(y='t')}  a = Add(t, shift)  y = LeakyRelu(a)",
    ],
    ids=["pads", "same", "border and crop", "pair", "epilogue"],
)
def test_a_transposed_blur_is_one_node(body, shape):
    constants = {
        "pads": [0, 0, 1, 2, 0, 0, 2, 1],
        "starts": [3, 1],
        "ends": [-1, END],
        "axes": [2, 3],
        "gain": 3.0,
    }
    constants |= {"column": SKEWED[..., :1], "row": SKEWED[:, :, :1], "shift": noise(4, 1, 1)}
    model = build(body, shape, w=SKEWED, **constants)
    assert check(model, (3, 4, 2, 5) if shape[0] == "n" else None) == ("BlurUpsample", "")


def test_a_transposed_blur_runs_channels_last():
    body = (
        f"f = Transpose <perm=[0,3,1,2]> (x)  {transposed(x='f', y='t')}  y = Transpose <perm=[0,2,3,1]> (t)"
    )
    assert check(build(body, (2, 5, 3, 4), w=SKEWED)) == ("BlurUpsample", "")


def zeros_inserted(
    pad="Pad(r, between)", around="Pad(s, around)", between=(0, 0, 0, 1, 1, 0, 0, 0, 0, 1, 0, 1)
):
    body = (
        f"r = Reshape(x, split)  z = {pad}  s = Reshape(z, joined)  p = {around}  y = Conv <group=4> (p, w)"
    )
    shapes = {"split": [2, 4, 5, 1, 6, 1], "joined": [2, 4, 15, -1], "around": [0, 0, 2, 1, 0, 0, 0, 3]}
    return build(body, (2, 4, 5, 6), w=SKEWED, between=between, half=0.5, **shapes)


@pytest.mark.parametrize(
    ("changes", "fused"),
    [
        ({}, True),
        ({"pad": "Pad(r, between, half)"}, False),
        ({"pad": 'Pad <mode="edge"> (r, between)'}, False),
        ({"around": 'Pad <mode="reflect"> (s, around)'}, False),
    ],
    ids=["zeros", "another value", "copies", "a border around the zeros"],
)
def test_only_zeros_between_the_pixels_are_fused(changes, fused):
    ops, _ = check(zeros_inserted(**{"between": [0, 0, 0, 1, 0, 0, 0, 0, 0, 1, 0, 1]} | changes))
    assert ops == "BlurUpsample" if fused else "BlurUpsample" not in ops


def test_zeros_at_the_end_of_each_row_are_not_between_the_pixels():
    assert "BlurUpsample" not in check(zeros_inserted(between=[0, 0, 0, 1, 0, 0, 0, 0, 0, 1, 6, 0]))[0]


@pytest.mark.parametrize(
    ("more", "reason"),
    [("dilations=[2,2]", "the filter is dilated"), ("output_shape=[19,17]", "does not follow from")],
)
def test_a_transposed_blur_is_declined_with_a_reason(more, reason):
    ops, reasons = check(build(transposed(more)))
    assert ops == "ConvTranspose" and reason in reasons


def test_a_tiny_tap_that_differs_is_not_taken_for_rounding():
    """The first output reads that tap alone."""
    w = binomial(4, 12)
    w[2, 0, 0] *= 1.0002
    model = build("y = ConvTranspose <group=4, strides=[2]> (x, w)", (1, 4, 5), w=w)
    assert check(model) == ("ConvTranspose", "the channels do not share one separable filter")


def test_the_screen_passes_a_learned_transposed_convolution_and_not_a_blur():
    learned, blurring = (build(transposed(), w=w) for w in (noise(4, 1, 4, 4), binomial(4, 4, 4)))
    assert screen(Parsed(learned.SerializeToString())) is not None
    assert screen(Parsed(blurring.SerializeToString())) is None


SNAKE = "m = Mul(u, a)  s = Sin(m)  q = Pow(s, two)  t = Mul(b, q)  v = Add(u, t)"
DOWN = 'e{0} = Pad <mode="edge"> (v{0}, down)  y{0} = Conv <group=4, strides=[2]> (e{0}, w)'


def alias_free(activation, shape=(2, 4, 9), down=None, **settings):
    body = f"""p = Pad <mode="edge"> (x, up)  c = ConvTranspose <group=4, strides=[2]> (p, w)  d = Mul(c, two)
        u = Slice(d, start, end, axis)  {activation}  {down or DOWN.format("")}"""
    constants = {"up": [0, 0, 5] * 2, "down": [0, 0, 5, 0, 0, 6], "start": [15], "end": [-15], "axis": [2]}
    constants |= {"a": noise(1, 4, 1), "b": noise(4, 1), "two": 2.0, "one": 1.0, "flat": [0, 0, -1]}
    return build(body, shape, w=np.tile(noise(12) / 4, (4, 1, 1)), **constants | settings)


@pytest.mark.parametrize(
    "activation",
    [
        SNAKE,
        "f = Exp(a)  m = Mul(f, u)  s = Sin(m)  q = Mul(s, s)  t = Div(q, b)  v = Add(t, u)",
        "s = Sin(u)  h = Mul(s, two)  t = Mul(h, s)  k = Add(u, t)  v = Relu(k)",
        "m = Mul(u, a)  s = Cos(m)  q = Sub(one, s)  t = Div(q, b)  v = Add(u, t)",
        "r = Reshape(u, flat)  m = Mul(r, a)  s = Sin(m)  q = Pow(s, two) "
        "k = Add(r, q)  n = Shape(u)  v = Reshape(k, n)",
        "v = LeakyRelu <alpha=0.1> (u)",
    ],
    ids=["snake", "divided", "regrouped", "cosine", "reshaped", "leaky"],
)
def test_an_alias_free_activation_is_one_node(activation):
    assert check(alias_free(activation, ("n", 4, "length")), (2, 4, 3)) == ("AliasFreeActivation", "")


@pytest.mark.parametrize(("dtype", "length", "tolerance"), [(np.float32, 1, 1e-5), (np.float16, 40, 3e-3)])
def test_static_signals(dtype, length, tolerance):
    assert (
        check(alias_free(SNAKE, (1, 4, length), dtype=dtype), tolerance=tolerance)[0] == "AliasFreeActivation"
    )


def test_a_frequency_that_is_fed_is_read_in_each_run():
    model = alias_free(SNAKE.replace("u, a", "u, fed"), inputs=", float[4,1] fed")
    ops, _ = check(model, fed=noise(4, 1).astype(np.float32))
    assert ops.endswith("AliasFreeActivation") and "Sin" not in ops


def test_activations_that_share_their_upsampling_each_become_one_node():
    down = f"{DOWN.format(1)}  {DOWN.format(2)}  y = Add(y1, y2)"
    model = alias_free(SNAKE.replace("v =", "v1 =") + "  v2 = Relu(u)", down=down)
    assert check(model)[0] == "AliasFreeActivation AliasFreeActivation Add"


@pytest.mark.parametrize(
    "settings",
    [
        {"activation": SNAKE.replace("Sin", "Cos")},
        {"activation": SNAKE.replace("Add", "Sub")},
        {"activation": SNAKE.replace("Pow(s, two)", "Pow(s, one)")},
        {"activation": "n = Abs(u) " + SNAKE.replace("Mul(u, a)", "Mul(n, a)")},
        {"activation": SNAKE, "a": noise(18)},
        {"activation": SNAKE, "b": noise(2, 4, 1)},
    ],
    ids=["cosine", "difference", "no square", "another argument", "along the signal", "for each signal"],
)
def test_another_activation_stays_between_two_nodes(settings):
    ops = check(alias_free(**settings))[0].split()
    assert (ops[0], ops[-1]) == ("BlurUpsample", "BlurPool")


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"outputs": ", float[?,?,?] q"}, "'q' is used elsewhere"),
        ({"b": np.full((4, 1), 1e-6), "dtype": np.float16}, "would not be finite"),
        ({"inputs": ", float16[4,1] b", "dtype": np.float16}, "may not fit float16"),
    ],
)
def test_an_activation_is_declined_with_a_reason(settings, reason):
    model, report = onnxshift.rewrite.optimize_with_report(
        alias_free(SNAKE.replace("Mul(b, q)", "Div(q, b)"), **settings)
    )
    assert "AliasFreeActivation" not in [node.op_type for node in model.graph]
    assert reason in report.declined[0].reason


def test_lowering_and_fusing_again_gives_the_same_nodes():
    for model in (
        onnxshift.models.alias_free_activation((1, 3, 9)),
        onnxshift.models.blur_upsample((1, 3, 4, 5)),
    ):
        optimized = onnxshift.optimize(model)
        assert len(optimized.graph.node) == 1
        assert our_ops(onnxshift.optimize(onnxshift.lower(optimized))) == our_ops(optimized)


@pytest.mark.parametrize(("side", "expected"), [(16, "Conv3x3"), (8, "Conv")])
def test_a_session_tunes_a_modulated_convolution_on_a_large_map(side, expected):
    body = "m = Mul(style, k)  c = Conv <pads=[1,1,1,1]> (x, m) "
    body += "y = ConvTranspose <group=16, strides=[2,2]> (c, w)"
    weights = {"k": noise(16, 16, 3, 3), "w": binomial(16, 4, 4)}
    model = build(body, (1, 16, side, side), inputs=", float[1,16,1,1] style", **weights)
    check(model, style=noise(1, 16, 1, 1).astype(np.float32))
    assert [node.op_type for node in loaded(model)[0].graph.node] == [
        "Expand",
        "Mul",
        expected,
        "BlurUpsample",
    ]
