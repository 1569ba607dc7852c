"""The integer ops against the float ops and the runtime's own, and at their limits."""

import dataclasses
import math

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnxshift import OnnxShiftError, models, opset, reference
from onnxshift.cases import random_case, table
from onnxshift.measure.error import relative_error
from tests.forms import FORMS, assert_right, case_of, kernel, run

every_form = pytest.mark.parametrize("form", FORMS.values(), ids=list(FORMS))
seeded = settings(max_examples=25, derandomize=True, deadline=None, database=None)
seeds = st.integers(0, 2**32)
ONE, UNIT = np.ones((1, 1, 1, 1), np.int8), np.ones(1, np.float32)


def real(case):
    """X and W of a case, as float64."""
    x, w, w_scale = case.inputs[:3]
    return (x - float(case.spec.x_zero_point)) * case.spec.x_scale, w * w_scale.reshape(-1, 1, 1, 1).astype(
        float
    )


def wide(*arrays):
    return [None if array is None else array.astype(float) for array in arrays]


@seeded
@given(seed=seeds)
def test_deform_conv_is_the_float_op_but_for_rounding(seed):
    case = random_case("QuantizedDeformConv", seed)
    lowest, (x, w) = np.iinfo(case.x.dtype).min, real(case)
    offset, bias, mask = wide(*case.inputs[3:])
    offset, mask = (
        np.nan_to_num(offset).clip(-1e30, 1e30),
        None if mask is None else np.nan_to_num(mask).clip(-0.5, 1.5),
    )
    # Room for every sample, and for every output.
    step = 3.1 * case.spec.x_scale
    exact = reference.deform_conv(x, w, offset, bias, mask, **dataclasses.asdict(case.spec.float_op))
    y_scale = max(np.abs(exact).max(), 1) / 120
    rounding = {"sample_scale": step, "sample_zero_point": lowest + 128}
    rounding |= {"y_scale": y_scale, "y_zero_point": lowest + 128}
    floats = [None if array is None else np.float32(array) for array in (offset, bias, mask)]
    y = reference.quantized_deform_conv(*case.inputs[:3], *floats, **case.attributes | rounding)
    # The samples' errors are independent, and about half a step each.
    noise = step / 2 * np.sqrt((w**2).sum(axis=(1, 2, 3)))
    assert (np.abs((y - (lowest + 128.0)) * y_scale - exact) <= y_scale / 2 + 5 * noise).all()


@seeded
@given(seed=seeds)
def test_conv_to_float_is_the_float_op_with_no_offsets(seed):
    case = random_case("QuantizedConvToFloat", seed)
    x, w = real(case)
    offset = np.zeros((*case.output_shape()[:3], 2 * w[0, 0].size))
    exact = reference.deform_conv(
        x, w, offset, *wide(case.inputs[3]), **dataclasses.asdict(case.spec.float_op)
    )
    np.testing.assert_allclose(case.expected(), exact, rtol=1e-5, atol=1e-5)


@seeded
@given(seed=seeds, op_type=st.sampled_from(["QuantizedBlurPool", "QuantizedMaxBlurPool"]))
def test_a_separable_blur_is_the_float_op_rounded(seed, op_type):
    case, rng = random_case(op_type, seed), np.random.default_rng(seed)
    spec, taps = case.spec, [rng.integers(-11, 12, size) for size in case.spec.kernel_shape]
    w, w_scale, bias = np.int8(np.outer(*taps))[None, None], np.float32([1 / 200]), case.inputs[3]
    attributes = dataclasses.asdict(spec.float_op) | {"taps": np.concatenate(taps)}
    exact = reference.FUNCTIONS[op_type.removeprefix("Quantized")](
        real(case)[0], np.full(case.x.shape[-1], w_scale[0], float), *wide(bias), **attributes
    )
    limits = np.iinfo(case.x.dtype)
    steps = np.clip(exact / spec.y_scale + spec.y_zero_point, limits.min, limits.max)
    y = kernel(case_of(op_type, case.x, w, w_scale, bias, **case.attributes))
    assert np.abs(y - steps).max() <= 0.501


def test_the_sigmoid_is_as_close_as_stated():
    logits = np.linspace(-40, 40, 100_001, dtype=np.float32)
    assert np.abs(reference._quantized.sigmoid(logits) - 1 / (1 + np.exp(-logits.astype(float)))).max() < 1e-5


@every_form
def test_worked_samples(form):
    """A half and a quarter pixel; a mask of 2, which saturates; a NaN mask; a wild offset."""
    x = np.uint8([[10, 110, 210, 250, 90], [50, 30, 70, 20, 90]]).reshape(1, 2, 5, 1)
    offset, mask = np.zeros((1, 2, 5, 2), np.float32), np.ones((1, 2, 5, 1), np.float32)
    offset[0, 0, 0], mask[0, 0, 1:4, 0], offset[0, 0, 4, 1] = (0.5, 0.25), (2, 2, np.nan), 1e30
    case = case_of("QuantizedDeformConv", x, ONE, UNIT, offset, None, mask, x_zero_point=10)
    assert form(case)[0, 0, :, 0].tolist() == [30, 200, 255, 0, 0]


def test_a_position_keeps_its_fraction_on_the_widest_image():
    x = np.zeros((1, 1, 2**22, 1), np.uint8)
    x[0, 0, -1] = 128
    offset = np.zeros((1, 1, 1024, 2), np.float32)
    offset[0, 0, -1, 1] = 4094 + 3 / 128
    case = case_of("QuantizedDeformConv", x, ONE, UNIT, offset, strides=[1, 4096])
    assert kernel(case).ravel()[-2:].tolist() == [0, 3]


def test_a_batch_too_large_to_copy_at_once():
    rng = np.random.default_rng(0)
    x, w = rng.integers(0, 256, (5, 100, 100, 64), np.uint8), rng.integers(-128, 128, (3, 64, 1, 1), np.int8)
    offset = rng.normal(0, 9, (5, 4, 4, 4)).astype(np.float32)
    attributes = {"strides": [33, 33], "offset_group": 2, "y_scale": 1500.0, "y_zero_point": 128}
    case = case_of("QuantizedDeformConv", x, w, np.ones(3, np.float32), offset, **attributes)
    assert_right(case, kernel(case))


def changed(op_type, inputs=(), **attributes):
    case = table(op_type)[0]
    arrays = tuple(dict(inputs).get(index, array) for index, array in enumerate(case.inputs))
    return dataclasses.replace(case, inputs=arrays, attributes=case.attributes | attributes)


_DEEP = {0: np.zeros((1, 1, 1, 2**16 + 1), np.uint8), 1: np.zeros((7, 2**16 + 1, 1, 1), np.int8)}
_REFUSED = {
    "x_scale.* positive": changed("QuantizedConvToFloat", x_scale=0.0),
    "y_scale.* finite": changed("QuantizedBlurPool", y_scale=math.inf),
    "sample_zero_point.* from 0 to 255": changed("QuantizedDeformConv", sample_zero_point=-1),
    "alpha.* a number": changed("QuantizedMaxBlurPool", alpha=math.nan),
    r"w_scale.* shape \[7\]": changed("QuantizedDeformConv", {2: UNIT}),
    r"W.* shape \[1, 1, 3, 3\]": changed("QuantizedBlurPool", {1: ONE}),
    "at most 65536 weights": changed("QuantizedConvToFloat", _DEEP),
    "height and width of at most": changed(
        "QuantizedBlurPool", {0: np.zeros((0, 1, 2**22 + 1, 19), np.uint8)}
    ),
    "mask.* absent": changed(
        "QuantizedDeformConv", {3: np.zeros((2, 7, 6, 27), np.float32)}, mask_in_offset=1
    ),
}


@pytest.mark.parametrize("message", _REFUSED)
def test_the_reference_and_the_kernel_refuse_alike(message):
    case = _REFUSED[message]
    with pytest.raises(OnnxShiftError, match=f"^{case.op_type}: .*{message}"):
        case.expected()
    feeds = {f"input{index}": array for index, array in enumerate(case.inputs) if array is not None}
    names = [f"input{index}" * (array is not None) for index, array in enumerate(case.inputs)]
    node = onnx.helper.make_node(case.op_type, names, ["Y"], domain=opset.DOMAIN, **case.attributes)

    def declare(name, dtype):
        return onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(dtype), None)

    model = table(case.op_type)[0].model()
    inputs = [declare(name, array.dtype) for name, array in feeds.items()]
    model.graph.CopyFrom(
        onnx.helper.make_graph([node], "refused", inputs, [declare("Y", case.output_type())])
    )
    with pytest.raises(Exception, match=message):
        run(model, feeds, library=True)


def test_weights_are_rounded_filter_by_filter():
    w = np.random.default_rng(0).normal(size=(3, 4, 2, 5)) * np.reshape([1e-3, 0, 50], (-1, 1, 1, 1))
    integers, scale = opset.quantize_weights(w)
    assert (integers.dtype, scale.dtype) == (np.int8, np.float32)
    assert np.abs(integers).max(axis=(1, 2, 3)).tolist() == [127, 0, 127]
    assert np.abs(integers - w / scale.reshape(-1, 1, 1, 1)).max() <= 0.5001
    with pytest.raises(OnnxShiftError, match="finite filters"):
        opset.quantize_weights(w * np.nan)


@pytest.mark.parametrize(
    ("name", "settings"),
    [("deform_conv", {"filters": 6, "offset_group": 2}), ("blur_pool", {"max_kernel_shape": [2, 2]})],
)
def test_a_builder_gives_its_float_twin_rounded(name, settings):
    shape, (scale, zero_point) = (2, 9, 8, 12), models.EXAMPLE_ROUNDING.values()
    model = getattr(models, f"quantized_{name}")(shape, fused=True, **settings)
    twin = getattr(models, name)(shape, fused=True, channels_last=1, **settings)
    feeds = models.example_inputs(model)
    y = run(model, feeds, library=True)
    feeds["input"] = (feeds["input"] - np.float32(zero_point)) * scale
    assert relative_error((y - float(zero_point)) * scale, run(twin, feeds, library=True)) < 0.05
