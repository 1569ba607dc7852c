"""`antialias` with data gives more nearly what the original gave, on inputs that it has not seen."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import numpy_helper

import onnxshift
from onnxshift import OnnxShiftError, analysis
from onnxshift.calibration import _sweep, antialias_with_report
from onnxshift.calibration._fit import fit
from onnxshift.calibration._linear import Linear

RNG = np.random.default_rng(0)
WEIGHTS = {
    name: RNG.standard_normal(shape) / np.prod(shape[1:]) ** 0.5
    for name, shape in {
        "w": (4, 4, 3, 3), "v": (4, 4, 3, 3), "u": (4, 4, 3, 3), "point": (4, 4, 1, 1), "thin": (4, 1, 3, 3),
        "b": (4,), "m": (4, 4), "line": (4, 4, 3), "other_line": (4, 4, 3),
    }.items()
}  # fmt: skip
WEIGHTS |= {"k": np.array([8]), "tokens": np.array([0, 4, -1]), "rows": np.array([-1, 4])}
POOL = "p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x)"
SAME = "Conv<pads=[1,1,1,1]>"
DOWN = "Conv<pads=[1,1,1,1], strides=[2,2]>"


def parse(body, x="float[N,4,H,W] x", y="float[] y", dtype=np.float32, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 19]> g ({x}) => ({y}) {{ {body} }}')
    for name, array in (WEIGHTS | weights).items():
        if name in body.replace("(", ",").replace(")", ",").replace(" ", "").split(","):
            typed = array.astype(dtype) if array.dtype.kind == "f" else array
            model.graph.initializer.append(numpy_helper.from_array(typed, name))
    return model


def signals(count, seed, rank=2):
    """Neighbours are alike, as in a photograph, and the samples differ in size."""
    rng = np.random.default_rng(seed)
    for index in range(count):
        x = rng.standard_normal((1, 4, *[(24 if rank == 2 else 300) + index] * rank))
        for axis in [*range(2, 2 + rank)] * 2:
            x = (x + np.roll(x, 1, axis)) * 0.6
        yield {"x": x}


def error(original, changed, rank=2):
    (output,) = analysis.changes(original, changed, signals(2, 99, rank))
    return np.mean(list(output.errors.values()))


def weights_of(model):
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}


@pytest.mark.parametrize(
    ("model", "rank"),
    [
        (parse(f"{POOL} y = {SAME}(p, w)"), 2),
        (parse(f"{POOL} y = {SAME}(p, w)", "float16[N,4,H,W] x", "float16[] y", np.float16), 2),
        (parse(f"{POOL} y = {SAME}(p, w, b)", "float[N,4,H,W] x, float[4,4,3,3] w, float[4] b"), 2),
        (parse(f"{POOL} y = Conv<group=4, pads=[1,1,1,1]>(p, thin, b)"), 2),
        (parse(f"{POOL} t = Transpose<perm=[0,2,3,1]>(p) q = MatMul(t, m) y = Add(b, q)"), 2),
        (parse(f"{POOL} t = Transpose<perm=[0,2,3,1]>(p) r = Reshape(t, rows) y = Gemm(r, m)"), 2),
        (parse(f"c = {DOWN}(x, w, b) r = Relu(c) d = {SAME}(r, v, b) "
               "s = Conv<strides=[2,2]>(x, point) y = Add(d, s)"), 2),
        (parse("c = Conv<strides=[2]>(x, line) r = Relu(c) y = Conv(r, other_line)", "float[N,4,T] x"), 1),
    ],
    ids=["plain", "half", "overridable", "depthwise", "matmul", "gemm", "residual", "1-D"],
)  # fmt: skip
def test_calibration_lowers_the_error_on_other_inputs(model, rank):
    blurred, calibrated = (
        onnxshift.antialias(model, stem=True, data=data) for data in (None, signals(4, 1, rank))
    )
    assert [node.op_type for node in calibrated.graph.node] == [node.op_type for node in blurred.graph.node]
    assert error(model, calibrated, rank) < 0.93 * error(model, blurred, rank)


def test_a_residual_sum_gets_its_mean_back_in_stock():
    model = parse(f"{POOL} c = {SAME}(p, w) r = Relu(c) d = {SAME}(r, v) y = Add(p, d)")
    x = np.random.default_rng(2).standard_normal((3, 4, 16, 18), np.float32)
    original, blurred, calibrated = (
        onnxruntime.InferenceSession(each.SerializeToString()).run(None, {"x": x})[0].mean((0, 2, 3))
        for each in (model, onnxshift.antialias(model), onnxshift.antialias(model, data={"x": x}))
    )
    np.testing.assert_allclose(calibrated, original, atol=1e-4)
    assert np.abs(blurred - original).max() > 1e-2


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.data())
def test_patches_times_matrices_is_the_runtimes_convolution(data):
    rank, group = data.draw(st.integers(1, 3)), data.draw(st.sampled_from([1, 2, 4]))
    kernel, strides, dilations, begins, ends = (
        data.draw(st.lists(st.integers(low, low + 2), min_size=rank, max_size=rank))
        for low in (1, 1, 1, 0, 0)
    )
    padded = f"pads={begins + ends}, dilations={dilations}"
    border = data.draw(st.sampled_from([padded, 'auto_pad="SAME_UPPER"', 'auto_pad="SAME_LOWER"']))
    rng = np.random.default_rng(3)
    w, x = (
        rng.standard_normal((8, 4 // group, *kernel)),
        rng.standard_normal((2, 4, *range(8, 8 + rank)), "f"),
    )
    model = parse(f"y = Conv<group={group}, strides={strides}, {border}>(x, w)", "float[] x", w=w)
    layer = Linear.read(ir.from_proto(model).graph[0])
    y = layer.rows(onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x})[0])
    patches = layer.patches(x, tuple(np.indices(y.shape[:-1]).reshape(rank + 1, -1)))
    found = np.einsum("rgd,gdf->rgf", patches.reshape(len(patches), group, -1), layer.matrices)
    np.testing.assert_allclose(found.reshape(y.shape), y, atol=1e-4)


@pytest.mark.parametrize("rows", [20, 500], ids=["fewer rows than unknowns", "more"])
def test_a_layer_that_fits_stays_and_one_that_does_not_moves_closer(rows):
    rng = np.random.default_rng(4)
    x, weights, rest = (rng.standard_normal(shape) for shape in ((2, rows, 30), (2, 30, 5), (2, rows, 5)))
    x[..., 7] = 0  # A dead channel.
    y = x @ weights + rest + 3
    same, shift = fit(weights, x, y, rest, rows, has_bias=True)
    np.testing.assert_allclose(same, weights, atol=1e-9)
    np.testing.assert_allclose(shift, 3)
    closer, _ = fit(weights / 2, x, y, rest, rows, has_bias=True)
    assert np.linalg.norm(x @ (closer - weights)) < 0.8 * np.linalg.norm(x @ weights / 2)


def test_what_must_not_change_does_not():
    masked = WEIGHTS["v"] * np.triu(np.ones((3, 3)))
    model = parse(
        f"""a = {SAME}(x, w) p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(a) c = {SAME}(p, v)
        f = Conv<group=4>(c, thin) d = {SAME}(f, u) e = {SAME}(d, u) t = Reshape(e, tokens)
        top, at = TopK(t, k) r = Transpose<perm=[0,2,1]>(top) y = MatMul(r, m)""",
        v=masked,
        thin=np.ones((4, 1, 3, 3)) / 9,
    )
    before, after = weights_of(model), weights_of(onnxshift.antialias(model, data=signals(6, 1)))
    assert [name for name in before if not np.array_equal(before[name], after[name])] == ["v"]
    np.testing.assert_array_equal(after["v"] == 0, masked == 0)


def test_each_node_runs_once_for_each_sample(monkeypatch):
    model = parse(f"{POOL} c = {SAME}(p, w) r = Relu(c) d = {SAME}(r, v) s = Add(d, p) y = {SAME}(s, u)")
    steps, advance = [], _sweep.Sweep._advance
    monkeypatch.setattr(
        _sweep.Sweep,
        "_advance",
        lambda self, nodes, wanted: (steps.extend(nodes), advance(self, nodes, wanted)),
    )
    _, report = antialias_with_report(model, data=signals(3, 1))
    assert report.notes == ["Refitted 3 layers on 3 samples."]
    assert len(steps) == len(set(steps)) == 2 * 6 - 1


def test_samples_that_memory_cannot_hold_are_dropped_aloud(monkeypatch):
    monkeypatch.setattr(_sweep, "_MEMORY_BYTES", 15_000)
    _, report = antialias_with_report(parse(f"{POOL} y = {SAME}(p, w)"), data=signals(5, 1))
    assert "on 2 of the 5 samples" in report.notes[0]


def test_a_layer_whose_input_overflows_keeps_its_weights():
    model = parse(f"{POOL} e = Exp(p) y = {SAME}(e, w)")
    changed, report = antialias_with_report(model, data=[{"x": each["x"] * 200} for each in signals(2, 1)])
    assert report.notes[0].startswith("Calibration changed nothing")
    np.testing.assert_array_equal(changed.graph.initializers["w"].const_value, weights_of(model)["w"])


def test_a_sample_that_the_model_cannot_run_is_named():
    with pytest.raises(OnnxShiftError, match="cannot run on sample 1"):
        onnxshift.antialias(parse(f"{POOL} y = Conv(p, w)"), data=[*signals(1, 1), np.ones((1, 4, 2, 2))])


GAP = "g = GlobalAveragePool(x) f = Flatten(g)"


@pytest.mark.parametrize(
    ("body", "y", "kind", "tensor"),
    [
        (f"{GAP} y = Gemm(f, m)", "float[] y", "class scores", "y"),
        (f"{GAP} y = ArgMax<axis=1>(f)", "int64[] y", "class scores", "y"),
        (f"{GAP} y = Identity(f)", "float[] y", "values", "y"),
        (f"{GAP} embeds = Gemm(f, m)", "float[] embeds", "values", "embeds"),
        (f"{GAP} e = Gemm(f, m) n = ReduceL2(e) y = Div(e, n)", "float[] y", "values", "y"),
        ("y = Relu(x)", "float[] y", "values", "y"),
        ("logits = Neg(x)", "float[] logits", "class map", "logits"),
        ("y = ArgMax<axis=1, keepdims=0>(x)", "int64[] y", "class map", "y"),
        ("t = Reshape(x, tokens) top, at = TopK(t, k) y = Neg(top)", "float[] y", "candidates", "t"),
    ],
)
def test_each_output_gets_a_measure_that_suits_it(body, y, kind, tensor):
    model = parse(body, y=y)
    opposite = parse("z = Neg(x) " + body.replace("(x", "(z"), y=y)
    (same,), (other,) = (analysis.changes(model, each, signals(1, 5)) for each in (model, opposite))
    assert (same.name, same.kind, same.errors) == (tensor, kind, {"sample 0": 0})
    assert other.errors["sample 0"] > 0.5
    expected = [{"sample 0": 1}, {"sample 0": 0}] if kind.startswith("class") else [{}, {}]
    assert [same.agreement, other.agreement] == expected
