"""Blurs are fused, and graphs that only resemble one keep their meaning."""

import numpy as np
import onnx
import pytest

from onnxshift import reference
from onnxshift.graph.load import load_model
from onnxshift.graph.save import to_proto
from onnxshift.measure.error import relative_error
from onnxshift.rewrite import optimize_ir, optimize_with_report
from tests.rewriting import binomial, build, check, noise

ONE = [0, 0, 1, 1, 0, 0, 1, 1]
CONV = "Conv<group=4, strides=[2,2]>"
PADDED_CONV = "Conv<group=4, strides=[2,2], pads=[1,1,1,1]>"
BLUR = f't = Pad<mode="reflect">(x, p) y = {CONV}(t, w)'
FIRST, LAST = "Transpose<perm=[0,3,1,2]>", "Transpose<perm=[0,2,3,1]>"


def perturbed(by):
    weights = binomial(4, 3, 3)
    weights[2, 0, 0, 1] *= 1 + by
    return weights


@pytest.mark.parametrize(
    ("body", "constants", "reason"),
    [
        (BLUR, {"w": perturbed(1e-4)}, "one separable filter"),
        (BLUR, {"w": perturbed(2e-2), "dtype": np.float16}, "one separable filter"),
        (BLUR, {"w": noise(4, 1, 3, 3)}, "one separable filter"),
        (BLUR, {"w": np.tile(noise(3, 3), (4, 1, 1, 1))}, "one separable filter"),
        (BLUR, {"w": noise(4, 1, 3, 1) * noise(4, 1, 1, 3)}, "one separable filter"),
        (BLUR, {"inputs": ", float[4,1,3,3] w"}, "can be overridden"),
        (BLUR, {"inputs": ", int64[8] p"}, "can be overridden"),
        (BLUR, {"p": [0, 0, 1, 1, 1, 0, 1, 1]}, "batch or the channels"),
        (BLUR, {"w": np.ones((4, 1, 1, 65)), "shape": (1, 4, 3, 70)}, "outside 1 to 64"),
        (BLUR.replace("[2,2]", "[2,4097]"), {}, "over 4096"),
        (BLUR.replace("reflect", "wrap"), {"p": [0, 0, -1, 1, 0, 0, 2, 1]}, "an end that the Pad crops"),
        (BLUR.replace("group", "dilations=[2,1], group"), {}, "dilated"),
        (BLUR.replace(CONV, PADDED_CONV), {}, "both reflect and zero"),
        (BLUR.replace("group", 'auto_pad="SAME_UPPER", group'), {}, "SAME padding follows"),
        (f"t = Pad(x, p, v) y = {CONV}(t, w)", {"v": 0.5}, "not zero"),
        (f"t = Pad(x, p) y = {PADDED_CONV}(t, w)", {"p": [0, 0, -1, 0, 0, 0, 0, 0]}, "padded twice"),
        (f's = Pad<mode="reflect">(x, p) {BLUR.replace("(x,", "(s,")}', {}, "padded twice"),
        ('y = Conv<group=4, strides=[8,8], auto_pad="SAME_UPPER">(x, w)', {}, "runtimes disagree"),
        (f"a = Conv(x, k) b = Relu(a) c = {PADDED_CONV}(b, w) y = Conv(c, k)", {}, "after a Conv"),
        (f"a = Conv(x, k) b = HardSwish(a) y = {PADDED_CONV}(b, w)", {}, "after a Conv"),
        (f"w2 = DequantizeLinear(q, v) y = {CONV}(x, w2)", {"v": 1 / 16}, "quantized"),
        (f"a = QuantizeLinear(x, v) b = DequantizeLinear(a, v) y = {CONV}(b, w)", {"v": 0.1}, "quantized"),
        ("y = Conv<group=4>(x, w)", {"w": noise(4, 1, 3, 3)}, ""),
        ("y = Conv<group=4>(x, w)", {"w": binomial(8, 3, 3)}, ""),
        ("y = Conv<group=2>(x, w)", {"w": np.ones((4, 2, 3, 3))}, ""),
    ],
)
def test_near_miss_comes_back_unchanged(body, constants, reason):
    others = {"p": ONE, "k": noise(4, 4, 1, 1), "q": (16 * binomial(4, 3, 3)).astype(np.int8)}
    model = build(body, **{**others, **constants})
    result, report = optimize_with_report(model)
    assert to_proto(result) == to_proto(load_model(model))
    assert [reason in refusal.reason for refusal in report.declined] == [True] * bool(reason)


CIRCULAR = "a = Slice(x, s, e, ax) b = Slice(x, z, n, ax) t = Concat<axis=2>({}) y = " + CONV + "(t, w)"
SLICES = {"s": [-1], "e": [2**63 - 1], "z": [0], "n": [2], "ax": [2]}
DYNAMIC = ("n", 4, "h", "w")
EXPANDED = """t = Pad<mode="edge">(x, p) s = Shape(t) c = Gather(s, i) to = Concat<axis=0>(c, rest)
    f = Expand(w, to) y = Conv<group=4>(t, f)"""


@pytest.mark.parametrize(
    ("body", "constants", "left"),
    [
        (BLUR, {"w": noise(4, 1, 1, 1) * noise(3, 1) * noise(2)}, "BlurPool"),
        (BLUR, {"w": np.array([0, 1e-40, -3, 1e6]).reshape(4, 1, 1, 1) * binomial(4, 5, 5)}, "BlurPool"),
        (BLUR, {"p": [0, 0, -1, 2, 0, 0, 2, -1]}, "BlurPool"),
        (BLUR, {"opset": 11}, "BlurPool"),
        (BLUR, {"outputs": ", float[?,?,?,?] t"}, "Pad BlurPool"),
        (BLUR.replace("w)", "w, b)"), {"b": noise(4), "inputs": ", float[4] b"}, "BlurPool"),
        (f't = Pad<mode="edge">(x, p, , a) y = {CONV}(t, w)', {"p": [2, 0, 1, 3], "a": [-1, 2]}, "BlurPool"),
        (f"t = Pad(x, p) y = {PADDED_CONV}(t, w)", {}, "BlurPool"),
        (EXPANDED, {"w": binomial(1, 3, 3), "i": [1], "rest": [1, 3, 3], "shape": DYNAMIC}, "BlurPool"),
        (CIRCULAR.format("a, x, b"), {**SLICES, "n": [1], "shape": DYNAMIC}, "BlurPool"),
        (CIRCULAR.format("a, x, b"), {**SLICES, "s": [7], "e": [9]}, "BlurPool"),
        (CIRCULAR.format("b, x, a"), SLICES, "Slice Slice Concat BlurPool"),
        (CIRCULAR.format("a, x, b"), {**SLICES, "z": [1]}, "Slice Slice Concat BlurPool"),
        (CIRCULAR.format("a, x, b"), {**SLICES, "shape": DYNAMIC}, "Slice Slice Concat BlurPool"),
        (f"t = MaxPool<kernel_shape=[2,2], strides=[2,1]>(x) y = {CONV}(t, w)", {}, "MaxPool BlurPool"),
        (f"t = MaxPool<kernel_shape=[2,2], dilations=[1,2]>(x) y = {CONV}(t, w)", {}, "MaxPool BlurPool"),
        (f"s = Pad(x, p) t = MaxPool<kernel_shape=[2,2]>(s) y = {CONV}(t, w)", {}, "Pad MaxBlurPool"),
        (
            f"t, i = MaxPool<kernel_shape=[2,2]>(x) y = {CONV}(t, w)",
            {"outputs": ", int64[?,?,?,?] i"},
            "MaxPool BlurPool",
        ),
        (
            f"t = MaxPool<kernel_shape=[2,2]>(x) y = {CONV}(t, w)",
            {"outputs": ", float[?,?,?,?] t"},
            "MaxPool BlurPool",
        ),
        (f't = Pad<mode="edge">(x, p) c = Cast<to=1>(t) y = {CONV}(c, w)', {}, "BlurPool"),
        (  # The runtime does not block a depthwise Conv of three channels.
            "a = Conv(x, k) y = Conv<group=3, pads=[1,1,1,1]>(a, w)",
            {"k": noise(3, 4, 1, 1), "w": binomial(3, 3, 3)},
            "Conv BlurPool",
        ),
    ],
)
def test_what_is_provable_is_fused(body, constants, left):
    assert check(build(body, **{"p": ONE, **constants}), shape=(2, 4, 9, 8)) == (left, "")


@pytest.mark.parametrize(
    ("body", "left"),
    [
        (f"a = {FIRST}(x) b = {CONV}(a, w) c = {LAST}(b) d = Mul(c, v) y = Relu(d)", "BlurPool"),
        (f"a = {FIRST}(x) y = {CONV}(a, w)", "BlurPool Transpose"),
        (f"a = {FIRST}(x) y = Conv<group=4>(a, w)", "Transpose BlurPool"),
        (  # The runtime cancels the last two.
            f"s = {FIRST}(x) t = Abs(s) l = {LAST}(t) r = Relu(l) a = {FIRST}(r) y = {CONV}(a, w)",
            "Transpose Abs Transpose Relu Transpose BlurPool",
        ),
        (
            f"s = {FIRST}(x) t = Abs(s) l = {LAST}(t) r = Pad(l, p) a = {FIRST}(r) y = {CONV}(a, w)",
            "Transpose Abs BlurPool",
        ),
        (f"a = Transpose<perm=[0,3,2,1]>(x) b = {CONV}(a, w) y = {LAST}(b)", "Transpose BlurPool Transpose"),
        (
            f"""a = {FIRST}(x) b = MaxPool<kernel_shape=[2,2], auto_pad="SAME_UPPER">(a) c = {LAST}(b)
            d = Pad<mode="reflect">(c, p) e = {FIRST}(d) f = {CONV}(e, w) y = {LAST}(f)""",
            "MaxBlurPool",
        ),
    ],
)
def test_transposes_go_where_that_saves_work(body, left):
    assert check(build(body, (2, 9, 8, 4), p=[0, 1, 2, 0, 0, 2, 1, 0], v=noise(4))) == (left, "")


@pytest.mark.parametrize(("tap", "fused"), [(1 / 3, True), (1.0, True), (np.pi, False)])
def test_float64_filter_is_never_rounded_to_float32(tap, fused):
    taps = np.array([1, 1 if fused else 0.3, 1]) * tap
    model = build(BLUR, dtype=np.float64, p=ONE, w=np.tile(np.outer(taps, taps), (4, 1, 1, 1)))
    result, report = optimize_with_report(model)
    assert bool(report.fused) == fused
    x = noise(2, 4, 9, 8)
    got, expected = (
        onnx.reference.ReferenceEvaluator(m, new_ops=reference.OPS).run(None, {"x": x})
        for m in (to_proto(result), model)
    )
    assert relative_error(got, expected) < 1e-14


@pytest.mark.parametrize(
    ("channels", "conv", "between", "left"),
    [
        (16, "pads=[1,0,2,1]", "c = BatchNormalization(a, v, v, v, var) b = Relu(c)", "ConvBlurPool Conv"),
        (16, 'auto_pad="SAME_UPPER"', "b = LeakyRelu<alpha=0.2>(a)", "ConvBlurPool Conv"),
        (16, "group=1", "c = Relu(a) b = BatchNormalization(c, v, v, v, var)", "BlurPool"),
        (16, "dilations=[1,2]", "b = Relu(a)", "BlurPool"),
        (16, "strides=[2,1]", "b = Relu(a)", "BlurPool"),
        (16, "group=1", "b = Mul(a, a)", "BlurPool"),
        (8, "group=1", "b = Relu(a)", "BlurPool"),
    ],
)
def test_conv_blur_pool(channels, conv, between, left):
    body = f"""a = Conv<{conv}>(x, k, v) {between} t = Pad<mode="reflect">(b, p)
        u = Conv<group={channels}, strides=[2,2]>(t, w) y = Conv(u, k)"""
    weights = {"w": binomial(channels, 3, 3), "k": noise(channels, channels, 3, 3), "v": noise(channels)}
    ops, _ = check(build(body, (1, channels, 15, 14), p=ONE, var=noise(channels) ** 2, **weights))
    assert (ops == left) if "Conv" in left else (left in ops.split())


def test_a_cpu_session_may_fuse_blocked():
    body = f"a = Conv(x, k) b = {PADDED_CONV}(a, w) y = Conv(b, k)"
    report = optimize_ir(load_model(build(body, k=noise(4, 4, 1, 1))), fuse_blocked=True)
    assert [fusion.op_type for fusion in report.fused] == ["BlurPool"]


@pytest.mark.parametrize("seed", range(30))
def test_random_blur_is_fused_and_matches_stock(seed):
    rng = np.random.default_rng(seed)
    rank, channels = int(rng.integers(1, 4)), int(rng.integers(1, 6))
    dtype = rng.choice([np.float32, np.float32, np.float16])
    size, kernel = rng.integers(7, 11, rank), rng.integers(2, 5, rank)
    body, x = "", "x"
    if has_max := rng.random() < 0.5:
        window = rng.integers(1, 4, rank)
        pads = rng.integers(0, np.tile(window, 2)).tolist()
        body, x = f"m = MaxPool<kernel_shape={window.tolist()}, pads={pads}>(x)", "m"
    mode = rng.choice(["reflect", "edge", "wrap", "constant", "SAME_UPPER", "SAME_LOWER"])
    conv = f"group={channels}, strides={np.minimum(rng.integers(1, 4, rank), kernel).tolist()}"
    if mode.startswith("SAME"):
        conv += f', auto_pad="{mode}"'
    else:
        body, x = f'{body} t = Pad<mode="{mode}">({x}, p)', "t"
    pads = np.zeros((2, rank + 2), np.int64)
    pads[:, 2:] = rng.integers(0 if mode == "wrap" else [[-1], [0]], 3, (2, rank))
    weights = binomial(channels, *kernel)
    if rng.random() < 0.5:
        for axis in range(weights.ndim):
            weights = weights * rng.uniform(
                0.5, 2, [n if i == axis else 1 for i, n in enumerate(weights.shape)]
            )
    body += f" c = Conv<{conv}>({x}, w, b) y = {rng.choice(['Identity', 'Relu', 'LeakyRelu'])}(c)"
    shape = (2, channels, *size.tolist())
    declared = shape if rng.random() < 0.5 else ("n", channels, *"dhw"[:rank])
    model = build(body, declared, dtype, w=weights, p=pads.ravel(), b=rng.uniform(0, 1, channels))
    outcome = check(model, shape, 5e-3 if dtype == np.float16 else 1e-5)
    assert outcome == ("MaxBlurPool" if has_max else "BlurPool", "")
