"""The three forms of each op against each other, and against values and cases that others state."""

import dataclasses
import importlib
import math

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnxshift import opset
from onnxshift.cases import random_case, table
from onnxshift.measure.error import relative_error
from onnxshift.spec import SPECS
from tests.forms import FORMS, assert_right, body, case_of, each, kernel, one_variant_of_each, run

every_form = pytest.mark.parametrize("form", FORMS.values(), ids=list(FORMS))
every_op = pytest.mark.parametrize("op_type", SPECS)
seeds = st.integers(0, 2**32)


@each(table())
def test_kernel(case):
    assert_right(case, kernel(case))
    assert_right(case, run(case.model(dynamic=True, portable=False), case.feeds(), library=True, threads=2))


@each(one_variant_of_each(table()))
def test_body(case, capfd):
    model = opset.attach(case.model(dynamic=len(case.name) % 2 == 1, portable=False))
    onnx.checker.check_model(model, full_check=True)
    assert_right(case, run(model, case.feeds()))
    assert not capfd.readouterr().err, "the runtime logged a warning"


@every_op
@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(seed=seeds)
def test_kernel_on_random_cases(op_type, seed):
    case = random_case(op_type, seed)
    assert_right(case, kernel(case))


@every_op
@settings(max_examples=12, derandomize=True, deadline=None, database=None)
@given(seed=seeds, dynamic=st.booleans())
def test_body_on_random_cases(op_type, seed, dynamic):
    case = random_case(op_type, seed)
    assert_right(case, body(case, dynamic=dynamic))


def test_a_wrong_result_exceeds_the_tolerance():
    for case in table():
        wrong = case.expected()
        if wrong.size and wrong.dtype.kind != "f":
            wrong.flat[-1] ^= 1
        elif wrong.size:
            largest = np.abs(wrong[np.isfinite(wrong)]).max(initial=1)
            wrong.flat[-1] = wrong.flat[-1] + largest / 100 if np.isfinite(wrong.flat[-1]) else 0
        assert not wrong.size or case.error(wrong) > case.tolerance, case


@every_op
def test_the_table_varies_every_attribute(op_type):
    specs = [dataclasses.asdict(case.spec) for case in table(op_type)]
    assert [name for name in specs[0] if len({spec[name] for spec in specs}) < 2] == []


@every_form
def test_worked_bilinear_samples(form):
    image = np.arange(12.0).reshape(1, 1, 3, 4)
    offset = np.zeros((1, 2, 3, 4))
    for column, (y, x) in enumerate([(0.5, 0.5), (1.5, 1.2), (1.8, 2.0)]):
        offset[0, :, 0, column] = y, x - column
    y = form(case_of("DeformConv", image, np.ones((1, 1, 1, 1)), offset))
    np.testing.assert_allclose(y[0, 0, 0, :3], [2.5, 7.2, 9.2], rtol=1e-12)


@every_form
@pytest.mark.parametrize(
    ("shift", "pooled", "blurred"), [(0, [0, 1, 0, 1], [0.5, 1, 0.5, 1]), (1, [1, 1, 1, 1], [0.75] * 4)]
)
def test_worked_periodic_signal(form, shift, pooled, blurred):
    signal = np.roll(np.tile(np.float32([0, 0, 1, 1]), 4), -shift).reshape(1, 1, -1)
    assert form(case_of("MaxBlurPool", signal, kernel_shape=[1]))[0, 0, 2:6].tolist() == pooled
    assert form(case_of("MaxBlurPool", signal, kernel_shape=[3]))[0, 0, 2:6].tolist() == blurred


@every_form
def test_wrap_turns_a_shift_by_the_stride_into_a_shift_by_one(form):
    x = np.random.default_rng(0).normal(size=(1, 3, 12, 10))
    y, shifted = (
        form(case_of("BlurPool", image, kernel_shape=[5, 4], strides=[3, 2], border="wrap"))
        for image in (x, np.roll(x, (3, -2), (2, 3)))
    )
    np.testing.assert_allclose(shifted, np.roll(y, (1, -1), (2, 3)), atol=1e-14)


@every_form
@pytest.mark.parametrize("wild", [math.nan, math.inf, -math.inf, 1e30, -(2.0**32)])
def test_a_wild_offset_samples_zero(form, wild):
    x = np.full((1, 2, 3, 4), np.nan, np.float32)
    offset = np.zeros((1, 2, 3, 4), np.float32)
    offset[0, 0, :2], offset[0, 1, 2:] = wild, wild
    y = form(case_of("DeformConv", x, np.ones((1, 2, 1, 1), np.float32), offset, np.float32([7])))
    assert (y == 7).all()


@every_form
def test_an_infinite_pixel_reaches_only_its_readers(form):
    x = np.ones((1, 1, 6, 6), np.float32)
    x[0, 0, 0, 0] = np.inf
    offset = np.full((1, 18, 6, 6), 0.25, np.float32)
    y = form(case_of("DeformConv", x, np.ones((1, 1, 3, 3), np.float32), offset, pads=[1] * 4))
    assert np.isinf(y[0, 0, :2, :2]).all()
    assert np.isfinite(y).sum() == y.size - 4


@every_form
def test_float16_accumulates_in_float32(form):
    """In float16, 2048 + 1 is 2048."""
    x = np.ones((1, 1, 63), np.float16)
    x[0, 0, 0] = 2048
    assert form(case_of("BlurPool", x, kernel_shape=[63], taps=[1.0] * 63, pads=[0, 0])).item() == 2110
    offset = np.zeros((1, 63, 1), np.float16)
    assert form(case_of("DeformConv", x, np.ones_like(x), offset)).item() == 2110


@pytest.fixture(scope="module")
def onnx_cases():
    """Importing a module of node cases runs it. onnx's own collector would run all of them."""
    node_cases = pytest.importorskip("onnx.backend.test.case.node")
    importlib.import_module("onnx.backend.test.case.node.deformconv")
    return [case for case in node_cases._NodeTestCases if case.model.graph.node[0].op_type == "DeformConv"]


@every_form
def test_onnx_node_cases(form, onnx_cases):
    assert len(onnx_cases) >= 4
    for standard in onnx_cases:
        node = standard.model.graph.node[0]
        attributes = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
        del attributes["kernel_shape"]
        ((inputs, (expected,)),) = standard.data_sets
        np.testing.assert_allclose(form(case_of("DeformConv", *inputs, **attributes)), expected, rtol=1e-6)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(seed=seeds)
def test_against_torchvision(seed):
    torch, ops = pytest.importorskip("torch"), pytest.importorskip("torchvision.ops")
    rng = np.random.default_rng(seed)
    group, offset_group = (int(n) for n in rng.choice([1, 1, 2, 3, 4], 2))
    channels = math.lcm(group, offset_group) * rng.integers(1, 6)
    size, stride, dilation, pad = (rng.integers(low, 4, 2) for low in (1, 1, 1, 0))
    image = dilation * (size - 1) + rng.integers(1, 12, 2)
    out = (image + 2 * pad - dilation * (size - 1) - 1) // stride + 1
    taps, filters = offset_group * size.prod(), group * rng.integers(1, 9)
    shapes = [(2, channels, *image), (filters, channels // group, *size), (2, 2 * taps, *out), filters]
    x, w, offset, bias, mask = (rng.normal(size=shape) for shape in [*shapes, (2, taps, *out)])
    expected = ops.deform_conv2d(
        *map(torch.from_numpy, (x, 2 * offset, w, bias)),
        stride=stride.tolist(),
        padding=pad.tolist(),
        dilation=dilation.tolist(),
        mask=torch.from_numpy(mask),
    ).numpy()
    attributes = {"strides": stride, "dilations": dilation, "pads": [*pad, *pad]}
    attributes |= {"group": group, "offset_group": offset_group}
    inputs = (x, w, 2 * offset, bias, mask)
    case = case_of("DeformConv", *inputs, **attributes)
    assert relative_error(case.expected(), expected) < 1e-13
    assert relative_error(kernel(case), expected) < 1e-13
    single = case_of("DeformConv", *(array.astype(np.float32) for array in inputs), **attributes)
    assert relative_error(kernel(single), expected) < 1e-5
