"""The reference against oracles that share no code with it: plain loops, numpy.pad and torch."""

import itertools
import math
import tracemalloc

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from onnxshift import opset, reference
from onnxshift.cases import table
from onnxshift.spec import SPECS
from tests.forms import assert_right, each, one_variant_of_each

_NUMPY_BORDERS = {"reflect": "reflect", "edge": "edge", "zero": "constant", "wrap": "wrap"}


def activated(y, spec):
    with np.errstate(invalid="ignore"):
        return {
            "none": y,
            "relu": np.where(y < 0, 0, y),
            "leaky_relu": np.where(y < 0, y * spec.alpha, y),
            "clip": np.clip(y, spec.alpha, spec.beta),
        }[spec.activation]


def windows(x, kernel):
    """[N, C, positions..., taps]"""
    view = np.lib.stride_tricks.sliding_window_view(x, kernel, range(2, x.ndim))
    return view.reshape(*view.shape[: x.ndim], math.prod(kernel))


def padded_blur(x, spec):
    rank, pads = x.ndim - 2, list(spec.pads)
    for axis, (size, taps, stride) in enumerate(
        zip(x.shape[2:], spec.kernel_shape, spec.strides, strict=True)
    ):
        total = max((math.ceil(size / stride) - 1) * stride + taps - size, 0)
        if spec.auto_pad != "NOTSET":
            pads[axis] = total // 2 if spec.auto_pad == "SAME_UPPER" else total - total // 2
            pads[axis + rank] = total - pads[axis]
    wide = max(*pads, 0)
    x = np.pad(x, [(0, 0)] * 2 + [(wide, wide)] * rank, _NUMPY_BORDERS[spec.border])
    x = x[(..., *(slice(wide - pads[a], x.shape[2 + a] - wide + pads[a + rank]) for a in range(rank)))]
    taps = iter(spec.taps)
    axes = [[next(taps) for _ in range(size)] for size in spec.kernel_shape]
    dense = (windows(x, spec.kernel_shape) * [math.prod(each) for each in itertools.product(*axes)]).sum(-1)
    return dense[(..., *(slice(None, None, stride) for stride in spec.strides))]


def float64_inputs(case, images):
    """Channels first."""
    last = getattr(case.spec, "channels_last", 0)
    inputs = [None if x is None else x.astype(np.float64) for x in case.inputs]
    return [
        np.moveaxis(x, -1, 1) if last and i in images and x is not None else x for i, x in enumerate(inputs)
    ]


def assert_matches(case, y):
    is_last = getattr(case.spec, "channels_last", 0) != getattr(case.spec, "transpose_output", 0)
    y = np.moveaxis(y, 1, -1) if is_last else y
    assert_right(case, y.astype(case.x.dtype))


@each(one_variant_of_each(table("BlurPool", "MaxBlurPool")))
@np.errstate(invalid="ignore")
def test_blur_against_numpy_pad(case):
    spec, (x, scale, bias) = case.spec, float64_inputs(case, [0])
    rank = x.ndim - 2
    if case.op_type == "MaxBlurPool":
        pads = [(0, 0)] * 2 + [spec.max_pads[axis::rank] for axis in range(rank)]
        x = windows(np.pad(x, pads, constant_values=-np.inf), spec.max_kernel_shape).max(-1)
    y = np.moveaxis(padded_blur(x, spec), 1, -1) * (1 if scale is None else scale) + (
        0 if bias is None else bias
    )
    assert_matches(case, activated(np.moveaxis(y, -1, 1), spec))


@each(one_variant_of_each(table("ConvBlurPool")))
@np.errstate(invalid="ignore")
def test_conv_blur_against_numpy_pad(case):
    spec, (x, w, bias) = case.spec, float64_inputs(case, [0])
    x = np.pad(x, [(0, 0), (0, 0), spec.conv_pads[::2], spec.conv_pads[1::2]])
    y = np.einsum("nchwt,mct->nmhw", windows(x, (3, 3)), w.reshape(*w.shape[:2], 9))
    assert_matches(case, padded_blur(activated(y if bias is None else y + bias[:, None, None], spec), spec))


@each(table("Conv3x3"))
@np.errstate(invalid="ignore")
def test_conv3x3_against_windows(case):
    spec, (x, w, bias, addend) = case.spec, float64_inputs(case, [0])
    x = np.pad(x, [(0, 0), (0, 0), spec.pads[::2], spec.pads[1::2]])
    y = np.einsum("nchwt,mct->nmhw", windows(x, (3, 3)), w.reshape(*w.shape[:2], 9))
    if addend is not None:
        y += np.moveaxis(addend, -1, 1) if spec.channels_last != spec.transpose_output else addend
    assert_matches(case, activated(y if bias is None else y + bias[:, None, None], spec))


def sample(planes, point):
    total = np.zeros(len(planes))
    if all(-1 < p < size for p, size in zip(point, planes.shape[1:], strict=True)):
        for corner in itertools.product(*((math.floor(p), math.floor(p) + 1) for p in point)):
            if all(0 <= i < size for i, size in zip(corner, planes.shape[1:], strict=True)):
                total += (
                    math.prod(1 - abs(p - i) for p, i in zip(point, corner, strict=True))
                    * planes[(..., *corner)]
                )
    return total


@each(one_variant_of_each(table("DeformConv")))
@np.errstate(invalid="ignore")
def test_deform_conv_against_loops(case):
    spec, (x, w, offset, bias, mask) = case.spec, float64_inputs(case, [0, 2, 4])
    rank, kernel = x.ndim - 2, w.shape[2:]
    flip = -1 if spec.offset_order == "xy" else 1
    fields, taps = spec.offset_group, math.prod(kernel)
    if spec.mask_in_offset:
        offset, mask = offset[:, : -fields * taps], (1 + np.tanh(offset[:, -fields * taps :] / 2)) / 2
    y = np.zeros((len(x), len(w), *offset.shape[2:]))
    for n, *out in np.ndindex(len(x), *offset.shape[2:]):
        moves = offset[(n, ..., *out)].reshape(fields, taps, rank)[..., ::flip]
        gains = np.ones((fields, taps)) if mask is None else mask[(n, ..., *out)].reshape(fields, taps)
        for t, tap in enumerate(np.ndindex(kernel[::flip])):
            column = []
            for g, planes in enumerate(np.split(x[n], fields)):
                point = []
                for axis, index in enumerate(tap[::flip]):
                    centre = spec.dilations[axis] * (kernel[axis] - 1) // 2
                    moved = index * spec.dilations[axis] - centre + moves[g, t, axis]
                    point.append(
                        out[axis] * spec.strides[axis] - spec.pads[axis] + centre + moved * spec.offset_scale
                    )
                column.extend(sample(planes, point) * gains[g, t])
            read = np.repeat(np.reshape(column, (spec.group, -1)), len(w) // spec.group, axis=0)
            y[(n, ..., *out)] += (w[(..., *tap[::flip])] * read).sum(1)
    assert_matches(case, activated(y if bias is None else y + bias.reshape(-1, *[1] * rank), spec))


def test_blocks_join_up():
    """The table's cases fit in one working block; this one takes many."""
    rng = np.random.default_rng(0)
    x, w = rng.normal(size=(2, 40, 70, 90)), rng.normal(size=(6, 40, 3, 3))
    plain = np.einsum("nchwt,mct->nmhw", windows(x, (3, 3)), w.reshape(6, 40, 9))
    np.testing.assert_allclose(reference.deform_conv(x, w, np.zeros((2, 18, 68, 88))), plain, atol=1e-11)
    scale, spec = rng.normal(size=40), SPECS["BlurPool"].create({"kernel_shape": [4, 3]})
    y = reference.blur_pool(x, scale, kernel_shape=[4, 3])
    np.testing.assert_allclose(y, padded_blur(x, spec) * scale[:, None, None], atol=1e-13)


def test_deform_conv_keeps_no_column_buffer():
    x, w, offset = (np.ones(shape, np.float32) for shape in [(1, 32, 64, 64), (8, 32, 7, 7), (1, 98, 64, 64)])
    tracemalloc.start()
    reference.deform_conv(x, w, offset, pads=[3] * 4)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 49 * x.size * 8 / 4


@pytest.mark.parametrize("size", [3, 4, 5])
@pytest.mark.parametrize("framework", ["timm", "kornia"])
@pytest.mark.parametrize("with_max", [False, True])
def test_padding_by_name_matches_the_framework(framework, size, with_max):
    torch = pytest.importorskip("torch")
    x = torch.from_numpy(np.random.default_rng(size).normal(size=(2, 3, 11, 14)).astype(np.float32))
    if framework == "timm":
        blur = pytest.importorskip("timm.layers").BlurPool2d(3, size, stride=2)
        expected = blur(torch.nn.functional.max_pool2d(x, 3, 1, 1) if with_max else x)
    else:
        filters = pytest.importorskip("kornia.filters")
        expected = (filters.max_blur_pool2d if with_max else filters.blur_pool2d)(x, size, 2)
    function = reference.max_blur_pool if with_max else reference.blur_pool
    y = function(x.numpy(), **opset.blur_attributes(framework, size, with_max=with_max))
    np.testing.assert_allclose(y, expected.numpy(), atol=1e-6)


@each([table(op_type)[1] for op_type in SPECS])
def test_new_ops_of_the_evaluator(case):
    for portable in (True, False):
        evaluator = ReferenceEvaluator(case.model(portable=portable), new_ops=reference.OPS)
        np.testing.assert_array_equal(evaluator.run(None, case.feeds())[0], case.expected())
