"""`lower(slice_pads=True)` leaves no reflect or wrap Pad. The oracle is numpy, and OpenVINO runs it too."""

import numpy as np
import pytest

from onnxshift import OnnxShiftError, lower, models, reference
from onnxshift.graph.protos import all_nodes
from tests.forms import run
from tests.rewriting import build, noise
from tests.test_lower import lowered, run_in_openvino

X = noise(2, 3, 12, 5).astype(np.float32)
SHAPES = {"static": X.shape, "dynamic": ("N", 3, "H", "W")}


def padded(x, pads, mode):
    sides = np.reshape(pads, (2, -1)).T
    kept = tuple(slice(max(-before, 0), min(after, 0) or None) for before, after in sides)
    return np.pad(x[kept], np.maximum(sides, 0), mode)


def assert_gives(model, feeds, expected):
    """Returns the op types."""
    result = lowered(model, slice_pads=True)
    ops = {node.op_type for node in all_nodes(result)}
    assert "Pad" not in ops
    np.testing.assert_allclose(run(result, feeds), expected, atol=1e-6)
    np.testing.assert_allclose(run_in_openvino(result, feeds), expected, atol=1e-6)
    return ops


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("mode", ["reflect", "wrap"])
@pytest.mark.parametrize(
    "pads", [[0, 1, 1, 4, 0, 0, 2, 0], [0, 0, 11, -1, 0, 0, 9, 2], [0, 0, 3, 0, 0, 0, -2, -1]]
)
def test_a_pad_of_the_model(pads, mode, shape):
    model = build(f'y = Pad <mode = "{mode}"> (x, p)', SHAPES[shape], p=pads)
    assert assert_gives(model, {"x": X}, padded(X, pads, mode)) == {"Slice", "Concat"}


@pytest.mark.parametrize(("mode", "shape"), [("wrap", "static"), ("wrap", "dynamic"), ("reflect", "static")])
def test_a_border_wider_than_the_image(mode, shape):
    model = build(f'y = Pad <mode = "{mode}"> (x, p, "", axes)', SHAPES[shape], p=[13, 7], axes=[-1])
    assert_gives(model, {"x": X}, padded(X, [0, 0, 0, 13, 0, 0, 0, 7], mode))


@pytest.mark.parametrize("mode", ["reflect", "wrap"])
def test_widths_that_only_a_run_tells(mode):
    model = build(f'y = Pad <mode = "{mode}"> (x, p)', SHAPES["dynamic"], inputs=", int64[8] p")
    pads = np.array([0, 0, -2, 4, 0, 0, 3, 0])
    assert_gives(model, {"x": X[:1], "p": pads}, padded(X[:1], pads, mode))


def test_an_old_pad_in_a_branch():
    body = """y = If (flag) <
        then_branch = a () => (float[] t) { t = Pad <mode = "reflect", pads = [0, 0, 1, 2, 0, 0, 3, 0]> (x) },
        else_branch = b () => (float[] e) {
            e = Pad <mode = "reflect", pads = [0, 0, 0, 0, 0, 0, 0, 0]> (x) }>"""
    model = build(body, X.shape, opset=9, inputs=", bool flag")
    for flag, expected in ((True, padded(X, [0, 0, 1, 2, 0, 0, 3, 0], "reflect")), (False, X)):
        assert_gives(model, {"x": X, "flag": np.array(flag)}, expected)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("border", ["reflect", "wrap"])
@pytest.mark.parametrize("padding", [{"pads": [1, 2, 2, -1]}, {"auto_pad": "SAME_UPPER"}])
def test_the_border_of_a_blur(padding, border, dynamic):
    blur = {"kernel_shape": [4, 3], "strides": [2, 2], "border": border, **padding}
    model = models.blur_pool(X.shape, fused=True, dynamic=dynamic, **blur)
    ops = assert_gives(model, {model.graph.input[0].name: X}, reference.blur_pool(X, **blur))
    assert ops == {"Slice", "Concat", "Conv"} or (dynamic and "auto_pad" in padding)


def test_a_pad_inside_a_function_body():
    x, blur = X.astype(np.float64), {"kernel_shape": [3, 3], "border": "reflect"}
    model = models.blur_pool(x.shape, fused=True, dynamic=True, dtype="float64", **blur)
    result = lowered(model, slice_pads=True)
    assert not [each for node in all_nodes(result) for each in node.attribute if each.s == b"reflect"]
    np.testing.assert_allclose(run(result, {model.graph.input[0].name: x}), reference.blur_pool(x, **blur))


def test_unknown_axes_are_refused():
    model = build('y = Pad <mode = "wrap"> (x, p, "", axes)', inputs=", int64[1] axes", p=[1, 1])
    with pytest.raises(OnnxShiftError, match="its axes are not known"):
        lower(model, slice_pads=True)
