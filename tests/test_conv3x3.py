"""The 3x3 convolution under ConvBlurPool and in tuned sessions: an output depends only on its own window."""

import functools
import itertools
import os
import sys

import numpy as np
import onnx
import onnxruntime
import pytest

import onnxshift
from onnxshift.library import build_info
from onnxshift.measure.memory import peak_memory
from tests.forms import session
from tests.native.build import ROOT, run

EPSILON = np.finfo(np.float32).eps
SAME = (1, 1, 1, 1)


def convolve(x, w, pads=SAME):
    """The oracle, in float64."""
    x = np.pad(x.astype(np.float64), [(0, 0), (0, 0), pads[::2], pads[1::2]])
    windows = np.lib.stride_tricks.sliding_window_view(x, (3, 3), (2, 3))
    with np.errstate(invalid="ignore"):
        return np.einsum("nchwij,mcij->nmhw", windows, w.astype(np.float64))


def parse(body, channels, outputs, **weights):
    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["": 19, "ai.onnxshift": 1]>'
        f"g (float[n, {channels}, h, w] x) => ({outputs}) {{{body}}}"
    )
    model.graph.initializer.extend(onnx.numpy_helper.from_array(v, name) for name, v in weights.items())
    return model


def first_output(opened):
    return lambda x: opened.run(None, {"x": x})[0]


def saved_node(w, pads=SAME, threads=1):
    """A ConvBlurPool whose blur changes nothing."""
    body = f"y = ai.onnxshift.ConvBlurPool<conv_pads={list(pads)}, kernel_shape=[1, 1], strides=[1, 1]>(x, k)"
    model = parse(body, w.shape[1], "float[?,?,?,?] y", k=w)
    return first_output(session(model, library=True, threads=threads))


def tuned_conv(w, pads=SAME, threads=1):
    """A standard Conv, beside a blur that has the session tune the network."""
    channels = w.shape[1]
    body = f"""y = Conv<pads={list(pads)}>(x, k)
               p = Pad<mode="edge">(x, around)
               z = Conv<group={channels}, strides=[2, 2]>(p, blur)"""
    blur = np.tile(np.outer([1, 2, 1], [1, 2, 1]).astype(np.float32) / 16, (channels, 1, 1, 1))
    weights = {"k": w, "blur": blur, "around": np.array([0, 0, 1, 1] * 2)}
    model = parse(body, channels, "float[?,?,?,?] y, float[?,?,?,?] z", **weights)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return first_output(onnxshift.InferenceSession(model.SerializeToString(), options))


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def assert_within_rounding(got, x, w, pads=SAME, *, of_window=True):
    """The bound is zero for a window of zeros. Unless `of_window`, it also ignores pixels under zero taps."""
    sizes = np.abs(w).max((2, 3), keepdims=True) + 0 * w if of_window else np.abs(w)
    error = np.abs(got - convolve(x, w, pads))
    assert np.all(error <= 8 * EPSILON * convolve(np.abs(x), sizes, pads))


each_form = pytest.mark.parametrize("form", [saved_node, tuned_conv])


@each_form
@pytest.mark.parametrize(("channels", "filters"), [(3, 5), (16, 16), (40, 72), (176, 112)])
@pytest.mark.parametrize("pads", [SAME, (0, 2, 2, 1)])
def test_maps_of_every_proportion_on_any_threads(form, channels, filters, pads):
    w = normal(filters, channels, 3, 3)
    alone, shared = form(w, pads), form(w, pads, threads=3)
    for batch, height, width in [
        (1, 1, 1),
        (29, 1, 1),
        (7, 2, 2),
        (1, 3, 4),
        (1, 1, 211),
        (2, 99, 1),
        (2, 13, 18),
    ]:
        x = normal(batch, channels, height, width)
        assert_within_rounding(alone(x), x, w, pads)
        np.testing.assert_array_equal(shared(x), alone(x))


def test_outputs_wholly_in_the_padding():
    x, w, pads = normal(2, 32, 17, 12), normal(40, 32, 3, 3), (5, 0, 3, 7)
    assert_within_rounding(saved_node(w, pads)(x), x, w, pads)
    assert_within_rounding(saved_node(w, pads)(x[..., :1, :1]), x[..., :1, :1], w, pads)


@each_form
def test_a_window_of_zeros_gives_exactly_zero(form):
    x, w = normal(2, 48, 21, 26), normal(40, 48, 3, 3)
    x *= np.random.default_rng(1).random((2, 1, 21, 26)) < 0.1
    got = form(w)(x)
    assert 0.2 < (got == 0).mean() < 0.6
    assert_within_rounding(got, x, w)


@each_form
@pytest.mark.parametrize("sentinel", [1e9, -1e30, 3e38])
def test_a_huge_value_reaches_only_its_readers(form, sentinel):
    """The differences of the largest overflow, though no true sum does."""
    x, w = normal(1, 32, 23, 22), normal(48, 32, 3, 3) / 32
    for row, column in itertools.product((0, 7, 14), (2, 9, 20)):
        x[0, row, row, column : column + 2] = sentinel
    assert_within_rounding(form(w)(x), x, w)


@each_form
def test_a_mask_is_counted_exactly(form):
    mask = (np.random.default_rng(2).random((2, 32, 19, 24)) < 0.7).astype(np.float32)
    ones = np.ones((32, 32, 3, 3), np.float32)
    np.testing.assert_array_equal(form(ones)(mask), convolve(mask, ones))


@each_form
@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan])
def test_a_value_that_is_not_finite_keeps_its_kind_and_its_place(form, value):
    x, w = normal(1, 32, 18, 21), normal(32, 32, 3, 3)
    x[0, 5, 9, 10] = value
    np.testing.assert_allclose(form(w)(x), convolve(x, w), atol=1e-4)


@pytest.mark.parametrize("name", ["winograd_normalize", "winograd_partial_conv", "winograd_sentinel"])
def test_networks_that_magnify_a_leak(name):
    path = ROOT / "tests" / "data" / "exports" / f"{name}.onnx"
    sample = np.load(path.with_suffix(".npz"))
    feeds = {key[3:]: sample[key] for key in sample if key.startswith("in:")}
    for opened in onnxshift.InferenceSession(path), session(onnxshift.optimize(path), library=True):
        for output, got in zip(opened.get_outputs(), opened.run(None, feeds), strict=True):
            np.testing.assert_allclose(got, sample[f"out:{output.name}"], rtol=2e-4, atol=2e-5)


ZEROS = {
    "causal": np.s_[:, :, 2],
    "one tap": np.s_[:, :, 1, 1],
    "one tap of one channel": np.s_[:, 5, 0, 2],
    "one tap of one filter": np.s_[37, :, 2, 0],
    "pruned": np.random.default_rng(3).random((40, 48, 3, 3)) < 0.3,
}


@each_form
@pytest.mark.parametrize("zeros", ZEROS)
def test_a_pixel_under_a_masked_tap_leaves_no_trace(form, zeros):
    x, w = normal(1, 48, 22, 25), normal(40, 48, 3, 3)
    w[ZEROS[zeros]] = 0
    x[0, 5, 3::5, 2::5] = 1e12
    assert_within_rounding(form(w)(x), x, w, of_window=False)


def test_unused_channels_and_a_stray_zero_are_no_mask():
    """The two methods round differently, and a NaN in another image calls for the direct one."""
    x, w = normal(2, 64, 20, 20), normal(64, 64, 3, 3)
    w[:, 50:] = w[41:] = w[3, 4] = w[7, 8, 1, 2] = 0
    layer = saved_node(w)
    by_winograd = layer(x)[0]
    x[1, 0, 0, 0] = np.nan
    assert (layer(x)[0] != by_winograd)[:41].mean() > 0.5


def test_nodes_that_pack_one_weight_differently():
    x, w = normal(1, 32, 14, 15), normal(32, 32, 3, 3)
    body = """a = ai.onnxshift.ConvBlurPool<kernel_shape=[1, 1], strides=[1, 1]>(x, k)
              b = ai.onnxshift.DeformConv<pads=[1, 1, 1, 1]>(x, k, one)
              c = ai.onnxshift.DeformConv<pads=[1, 1, 1, 1], offset_order="xy">(x, k, one)
              d = ai.onnxshift.DeformConv<pads=[1, 1, 1, 1], offset_group=16>(x, k, many)
              e = ai.onnxshift.DeformConv<pads=[1, 1, 1, 1]>(x, k, one)"""
    still = functools.partial(np.zeros, dtype=np.float32)
    outputs = ", ".join(f"float[?,?,?,?] {name}" for name in "abcde")
    model = parse(body, 32, outputs, k=w, one=still((1, 18, 14, 15)), many=still((1, 288, 14, 15)))
    for got in session(model, library=True).run(None, {"x": x}):
        assert_within_rounding(got, x, w)


@pytest.mark.parametrize("size", [2, 16])
def test_nodes_that_share_a_weight_share_its_packed_form(size, tmp_path):
    step = """a{0} = ai.onnxshift.ConvBlurPool<kernel_shape=[1, 1], strides=[1, 1]>(b{0}, k)
              b{1} = ai.onnxshift.DeformConv<pads=[1, 1, 1, 1]>(a{0}, k, still) """
    weights = {"k": normal(256, 256, 3, 3) / 48, "still": np.zeros((1, 18, size, size), np.float32)}
    peaks = []
    for steps in 1, 41:
        body = "b0 = Identity(x) " + "".join(step.format(index, index + 1) for index in range(steps))
        onnx.save(parse(body, 256, f"float[?,?,?,?] b{steps}", **weights), tmp_path / "model.onnx")
        peaks.append(
            peak_memory(str(tmp_path / "model.onnx"), {"x": normal(1, 256, size, size)}, stock=False)
        )
    assert peaks[1] - peaks[0] < 20 * weights["k"].nbytes  # Either op alone would add 40 copies.


@pytest.mark.parametrize("size", [3, 20])
def test_new_weights_at_the_address_of_a_living_session_s(size):
    x, w = normal(1, 32, size, size), normal(32, 32, 3, 3)
    body = """a = ai.onnxshift.ConvBlurPool<kernel_shape=[1, 1], strides=[1, 1]>(x, k)
              b = ai.onnxshift.DeformConv<pads=[1, 1, 1, 1]>(x, k, still)"""
    still = np.zeros((1, 18, size, size), np.float32)
    model = parse(body, 32, "float[?,?,?,?] a, float[?,?,?,?] b", k=w, still=still)
    options, in_place = (
        onnxshift.register(onnxruntime.SessionOptions()),
        onnxruntime.OrtValue.ortvalue_from_numpy(w),
    )
    options.add_initializer("k", in_place)
    living = []
    for _ in range(3):
        w[17, 9, 1, 1] += 1
        living.append(onnxruntime.InferenceSession(model.SerializeToString(), options))
        for got in living[-1].run(None, {"x": x}):
            assert_within_rounding(got, x, w)


@pytest.mark.parametrize("isa", [isa for isa in build_info()["isas"] if isa != build_info()["isa"]])
def test_all_of_this_on_another_instruction_set(isa):
    command = sys.executable, "-m", "pytest", "-q", __file__, "-k", "not (instruction_set or share)"
    run(*command, cwd=ROOT, env=os.environ | {"ONNXSHIFT_ISA": isa})
