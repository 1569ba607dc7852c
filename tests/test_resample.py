"""BlurUpsample and AliasFreeActivation against PyTorch, and the accuracy of the sine."""

from pathlib import Path

import numpy as np
import onnx
import pytest

from onnxshift import OnnxShiftError, opset
from onnxshift.cases import random_case
from onnxshift.measure.error import relative_error
from tests.forms import FORMS, case_of, kernel, run

_MODES = {"reflect": "reflect", "edge": "edge", "zero": "constant", "wrap": "wrap"}


def upsampled_by_torch(x, op):
    torch = pytest.importorskip("torch")
    rank, channels = op.rank, x.shape[1]
    x = np.pad(x, [(0, 0)] * 2 + [op.pads[a::rank] for a in range(rank)], _MODES[op.border])
    taps = np.outer(*op.axis_taps) if rank == 2 else op.axis_taps[0]
    w = torch.from_numpy(np.tile(taps, (channels, 1, *[1] * rank)))
    convolve = getattr(torch, f"conv_transpose{rank}d")
    y = convolve(torch.from_numpy(x), w, stride=op.strides, groups=channels).numpy()
    y = np.pad(y, [(0, 0)] * 2 + [np.maximum(np.negative(op.crops[a::rank]), 0) for a in range(rank)])
    kept = (slice(max(op.crops[a], 0), min(-op.crops[rank + a], 0) or None) for a in range(rank))
    return y[(..., *kept)]


def test_upsampling_equals_a_transposed_convolution():
    for seed in range(60):
        drawn = random_case("BlurUpsample", seed)
        x = np.moveaxis(drawn.x, -1, 1) if drawn.spec.channels_last else drawn.x
        attributes = drawn.attributes | {"channels_last": 0, "activation": "none"}
        case = case_of("BlurUpsample", x.astype(np.float64), **attributes)
        np.testing.assert_allclose(case.expected(), upsampled_by_torch(case.x, case.spec), atol=1e-12)


def test_the_authoring_helper_gives_the_layer_that_bigvgan_exports():
    sample = np.load(Path(__file__).parent / "data" / "exports" / "aliasfree_leaky__dynamo_static.npz")
    attributes = opset.alias_free_attributes() | {"activation": "leaky_relu", "alpha": 0.1}
    case = case_of("AliasFreeActivation", sample["in:x0"], **attributes)
    assert relative_error(case.expected(), sample["out:y"]) < 1e-6


@pytest.mark.parametrize("form", FORMS.values(), ids=list(FORMS))
def test_by_default_a_constant_stays_and_sizes_grow_by_the_stride(form):
    y = form(case_of("BlurUpsample", np.full((1, 2, 3, 4), 5, np.float32), kernel_shape=[3, 6]))
    np.testing.assert_array_equal(y, np.full((1, 2, 6, 8), 5))


def squared_sine(angles):
    """The signal is tiny and the frequency a power of two, so the result is the sine's alone."""
    same = {"kernel_shape": [1], "up_kernel_shape": [1], "strides": [1], "up_strides": [1]}
    x = (angles * 2.0**-100).astype(np.float32).reshape(1, 1, -1)
    return kernel(case_of("AliasFreeActivation", x, np.float32([2.0**100]), **same)).ravel()


def test_the_sine_is_accurate_for_any_argument():
    rng = np.random.default_rng(0)
    angles = (np.sort(2 ** rng.uniform(-20, 60, 40_000)) * rng.choice([-1, 1], 40_000)).astype(np.float32)
    exact, got = np.sin(angles.astype(np.float64)) ** 2, squared_sine(angles)
    assert np.abs(got - exact).max() < 4e-7
    np.testing.assert_allclose(got[np.abs(angles) < 1], exact[np.abs(angles) < 1], rtol=4e-7)
    order = rng.permutation(len(angles))  # A sample's result does not depend on its neighbours' sizes.
    np.testing.assert_array_equal(squared_sine(angles[order]), got[order])


@pytest.mark.parametrize(
    ("op_type", "attributes", "message"),
    [
        ("BlurUpsample", {"kernel_shape": [2, 2, 2]}, "kernel_shape"),
        ("BlurUpsample", {"kernel_shape": [4], "pads": [-1, 0]}, "pads"),
        ("BlurUpsample", {"kernel_shape": [4], "strides": [0]}, "strides"),
        ("BlurUpsample", {"kernel_shape": [4], "crops": [9, 9]}, "once upsampled"),
        ("AliasFreeActivation", {"kernel_shape": [4]}, "up_kernel_shape"),
        ("AliasFreeActivation", {"kernel_shape": [4], "up_kernel_shape": [3], "up_taps": [1.0]}, "up_taps"),
    ],
)
def test_bad_attributes_are_named(op_type, attributes, message):
    x = np.ones((1, 2, 3), np.float32)
    case = case_of(op_type, x, **attributes)
    with pytest.raises(OnnxShiftError, match=message):
        case.expected()
    model = case_of(
        op_type, x, kernel_shape=[1], **{"up_kernel_shape": [1]} if "Free" in op_type else {}
    ).model(portable=False)
    model.graph.node[0].ClearField("attribute")
    model.graph.node[0].attribute.extend(onnx.helper.make_attribute(*item) for item in attributes.items())
    with pytest.raises(Exception, match=message):
        run(model, {"X": x}, library=True)
