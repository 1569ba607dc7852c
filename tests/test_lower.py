"""Lowered models hold standard ops only, and give the reference's results in other runtimes."""

import collections
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import parser

from onnxshift import OnnxShiftError, lower, models, opset, quantize, reference
from onnxshift.cases import table
from onnxshift.measure.error import relative_error
from onnxshift.rewrite import lower_ir
from tests.forms import RUNTIME_VERSION, assert_right, each, one_variant_of_each, run, session

EXPORTS = Path(__file__).parent / "data" / "exports"
HAS_DEFORM_CONV = RUNTIME_VERSION >= (1, 25)
# How far a NaN or infinite pixel spreads through MaxPool, DeformConv and GridSample is up to the runtime.
CASES = [case for case in table() if "not-finite" not in case.name and "Quantized" not in case.op_type]


def op_types(model):
    return [node.op_type for node in model.graph.node]


def lowered(model, **settings):
    model = lower(model, **settings)
    onnx.checker.check_model(model, full_check=True)
    assert not model.functions
    assert [entry.domain for entry in model.opset_import] == [""]
    return model


def models_of(case):
    """Static and dynamic. A dynamic reflection is a Pad, which must be narrower than the image."""
    spec = case.spec
    yield case.model(portable=False)
    reflects = "reflect" in (getattr(spec, "border", ""), getattr(spec, "up_border", ""))
    if not reflects or not any(word in case.name for word in ("past", "one-")):
        yield case.model(dynamic=True)


def run_in_openvino(model, feeds):
    core = pytest.importorskip("openvino").Core()
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
    return core.compile_model(core.read_model(model.SerializeToString()), "CPU", settings)(feeds)[0]


def keeps_its_body(case):
    is_3d_deformable = case.op_type == "DeformConv" and case.x.ndim == 5
    return "RoI" in case.op_type or case.x.dtype == np.float64 or is_3d_deformable


# The bodies have tests of their own, so a few of them will do.
@each(
    one_variant_of_each([case for case in CASES if not keeps_its_body(case)])
    + [case for case in CASES if keeps_its_body(case)][::17]
)
def test_in_onnx_runtime(case):
    for model in models_of(case):
        if case.op_type == "DeformConv":
            sampled = lowered(model, deform_conv=False)
            assert "DeformConv" not in op_types(sampled)
            assert_right(case, run(sampled, case.feeds()))
        if case.op_type != "DeformConv" or HAS_DEFORM_CONV:
            assert_right(case, run(lowered(model), case.feeds()))


def without_rounded_samples(case):
    """A QuantizedDeformConv as the QDQ form computes it, in steps of its output."""
    (x, w, w_scale, *rest), spec = case.inputs, case.spec
    real = (
        (x.astype(np.float32) - spec.x_zero_point) * np.float32(spec.x_scale),
        w * w_scale[:, None, None, None],
    )
    y = reference.deform_conv(*real, *rest, **opset.written(spec.float_op))
    return np.clip(y / spec.y_scale + spec.y_zero_point, np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)


def is_tame(case):
    """Runtimes differ on what is not finite, and the deepest sums take long."""
    finite = all(np.isfinite(array).all() for array in case.inputs if array is not None)
    return finite and case.constant_weights and "deepest" not in case.name


@each([case for case in table() if "Quantized" in case.op_type and is_tame(case)])
def test_an_integer_op_in_the_qdq_form_is_within_one_step(case):
    model = lowered(case.model(portable=False), deform_conv=False)
    assert "DequantizeLinear" in op_types(model)
    found = run(model, case.feeds())
    expected = without_rounded_samples(case) if "Deform" in case.op_type else case.expected()
    assert found.dtype == case.output_type()
    np.testing.assert_allclose(found.astype(float), expected, atol=1e-4 if found.dtype.kind == "f" else 1)


_IN_OPENVINO = (
    "BlurPool-reflect-uneven-float32",
    "BlurPool-wrap-negative-pads-last-float32",
    "BlurPool-edge-1d-float32",
    "BlurPool-zero-3d-float32",
    "BlurPool-same_lower-11-float32",
    "BlurPool-affine-clip-float32",
    "MaxBlurPool-tensorflow-last-float32",
    "ConvBlurPool-resnet-float32",
    "BlurUpsample-edge-pads-past-image-float32",
    "AliasFreeActivation-one-sample-float32",
    "DeformConv-uneven-float32",
    "DeformConv-groups-cross-offset-groups-float32",
    "DeformConv-dcnv3-last-float32",
    "DeformConv-wild-offsets-float32",
    "DeformConv-1d-float32",
    "DeformConv-3d-uneven-float32",
    "DeformAttention-boxes-float32",
    "DeformAttention-wild-locations-float32",
    "DeformRoIPool-plain-few-float32",
    "DeformPSRoIPool-on-bounds-few-float32",
)


@pytest.mark.parametrize("name", _IN_OPENVINO)
def test_in_openvino(name):
    (case,) = (case for case in CASES if case.name == name)
    for model in models_of(case):
        for deform_conv in (True, False) if case.op_type == "DeformConv" and case.x.ndim < 5 else (True,):
            assert_right(case, run_in_openvino(lowered(model, deform_conv=deform_conv), case.feeds()))


def test_a_quantized_network_in_openvino():
    model = models.resnet((1, 3, 32, 32), 10, deformable=True, width=8, classes=10)
    feeds = {"input": np.random.default_rng(0).standard_normal((1, 3, 32, 32), np.float32)}
    result = quantize(model, [feeds], reduce_range=True)
    assert relative_error(run_in_openvino(lowered(result), feeds), run(result, feeds)) < 0.05


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_forms_are_the_usual_ones(dynamic):
    settings = {"shape": (1, 8, 12, 10), "fused": True, "dynamic": dynamic}
    blur = lowered(models.blur_pool(**settings))
    assert op_types(blur) == ["Pad", "Conv"]
    assert onnx.helper.get_node_attr_value(blur.graph.node[1], "group") == 8
    assert op_types(lowered(models.max_blur_pool(**settings, border="zero"))) == ["MaxPool", "Conv"]
    assert op_types(lowered(models.conv_blur_pool(**settings))) == ["Conv", "Relu", "Pad", "Conv"]
    assert op_types(lowered(models.tensorflow_block(**settings))) == [
        "Transpose",
        "MaxPool",
        "Conv",
        "Transpose",
    ]
    assert op_types(lowered(models.deform_conv(**settings, activation="relu"))) == ["DeformConv", "Relu"]
    counts = collections.Counter(op_types(lowered(models.deform_conv(**settings), deform_conv=False)))
    assert (counts["GridSample"], counts["MatMul"]) == (1, 1)


def test_grid_sample_keeps_dynamic_shapes():
    source = models.centernet_neck((1, 6, 9, 8), (5, 4), dynamic=True)
    model = lowered(source, deform_conv=False)
    assert (model.graph.input, model.graph.output) == (source.graph.input, source.graph.output)
    assert model.metadata_props == source.metadata_props
    fused = session(models.centernet_neck((1, 6, 9, 8), (5, 4), dynamic=True, fused=True))
    for shape in [(1, 6, 9, 8), (3, 6, 5, 14)]:
        feeds = {"input": np.random.default_rng(0).standard_normal(shape, np.float32)}
        assert relative_error(run(model, feeds), fused.run(None, feeds)[0]) < 1e-5


@pytest.mark.parametrize(
    "name",
    [
        "gatherdcn_nd_v2_opset12__legacy_static",
        "synthetic_internimage_dcnv3_scale2",
        "synthetic_mmdeploy_mdcn_bias",
        "synthetic_mmcv_deformroipool_sr2",
    ],
)
def test_foreign_files(name):
    arrays = dict(np.load(EXPORTS / f"{name}.npz"))
    feeds = {key[3:]: array for key, array in arrays.items() if key.startswith("in:")}
    (expected,) = (array for key, array in arrays.items() if key.startswith("out:"))
    assert relative_error(run(lowered(EXPORTS / f"{name}.onnx", deform_conv=False), feeds), expected) < 2e-5
    assert relative_error(run_in_openvino(lowered(EXPORTS / f"{name}.onnx"), feeds), expected) < 2e-5


def parse(text, version=11):
    imports = f'"": {version}, "ai.onnxshift": 1, "local": 1'
    return parser.parse_model(f"<ir_version: 8, opset_import: [{imports}]> {text}")


@pytest.mark.parametrize("dtype", ["float", "double"])
def test_subgraphs_and_functions(dtype):
    model = parse(f"""
        g (bool flag, {dtype}[N,C,H,W] x) => ({dtype}[N,C,?,?] y) {{
            y = If (flag) <
                then_branch = a () => ({dtype}[N,C,?,?] t) {{ s = local.Down (x) t = local.Down (s) }},
                else_branch = b () => ({dtype}[N,C,?,?] u) {{
                    u = ai.onnxshift.MaxBlurPool <kernel_shape = [2, 2]> (x) }}>
        }}
        <domain: "local", opset_import: ["": 11, "ai.onnxshift": 1]>
        Down (p) => (q) {{ q = ai.onnxshift.BlurPool <kernel_shape = [3, 3], border = "wrap"> (p) }}""")
    x = np.random.default_rng(0).normal(size=(2, 3, 9, 8)).astype({"float": "f4", "double": "f8"}[dtype])
    twice = x
    for _ in range(2):
        twice = reference.blur_pool(twice, kernel_shape=[3, 3], border="wrap")
    for source in (model, opset.attach(model)):
        running = session(lowered(source))
        for flag, expected in ((True, twice), (False, reference.max_blur_pool(x, kernel_shape=[2, 2]))):
            assert relative_error(running.run(None, {"flag": np.array(flag), "x": x})[0], expected) < 1e-6


@pytest.mark.parametrize(
    ("node", "deform_conv", "version"),
    [
        ('BlurPool <kernel_shape = [3, 3], auto_pad = "SAME_UPPER"> (x)', True, 11),
        ("DeformConv (x, w, x)", False, 16),
        ("DeformConv (x, w, x)", True, 19),
    ],
)
def test_the_opset_rises_only_as_far_as_needed(node, deform_conv, version):
    text = f"g (float[N,2,H,W] x, float[2,2,1,1] w) => (float[N,2,?,?] y) {{ y = ai.onnxshift.{node} }}"
    model = ir.from_proto(parse(text))
    lower_ir(model, deform_conv)
    assert model.opset_imports == {"": version}
    onnx.checker.check_model(ir.to_proto(model), full_check=True)


def test_float64_avoids_grid_sample():
    """OpenVINO never finishes compiling that form."""
    model = lowered(models.deform_conv((1, 2, 5, 4), 3, dtype="float64"), deform_conv=False)
    assert not {"GridSample", "DeformConv"} & set(op_types(model))


def test_an_unknown_op_is_refused_by_name():
    with pytest.raises(OnnxShiftError, match="cannot lower local::Mystery"):
        lower(parse("g (float[2] x) => (float[2] y) { y = local.Mystery (x) }"))
