"""mmcv's, mmdeploy's and InternImage's nodes, against their own formulas."""

import itertools

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper

import onnxshift
from onnxshift import reference
from onnxshift.measure.error import relative_error
from onnxshift.rewrite import optimize_with_report
from tests.forms import run
from tests.rewriting import noise

CONV = {"stride": [2, 1], "padding": [2, 0], "dilation": [1, 2], "groups": 2, "deform_groups": 3}
SAMPLER = {"interpolation_mode": 0, "padding_mode": 0, "align_corners": 0}
ROI = {"pooled_height": 2, "pooled_width": 3, "spatial_scale": 0.5, "sampling_ratio": 2.0, "gamma": 0.25}


def graph(nodes, feeds, version=11, dynamic=False, **constants):
    """As torch exports it: with no shapes past a custom node."""
    dtype = next(iter(feeds.values())).dtype
    kind = helper.np_dtype_to_tensor_dtype(dtype)
    shapes = {name: [None] * x.ndim if dynamic else x.shape for name, x in feeds.items()}
    body = helper.make_graph(
        nodes,
        "net",
        [helper.make_tensor_value_info(name, kind, shape) for name, shape in shapes.items()],
        [helper.make_tensor_value_info("y", kind, [None] * feeds["x"].ndim)],
        [onnx.numpy_helper.from_array(x.astype(dtype), name) for name, x in constants.items()],
    )
    imports = {node.domain: 1 for node in nodes} | {"": version}
    return helper.make_model(
        body, ir_version=7, opset_imports=[helper.make_opsetid(*i) for i in imports.items()]
    )


def node(op, inputs, output="y", **attributes):
    domain, _, op_type = op.rpartition("::")
    return helper.make_node(op_type, inputs.split(" "), [output], domain=domain, **attributes)


def arrays(dtype=np.float32, **shapes):
    return {name: (2 * noise(*shape)).astype(dtype) for name, shape in shapes.items()}


def assert_gives(model, feeds, expected, tolerance=1e-5):
    optimized = onnxshift.optimize(model)
    onnx.checker.check_model(optimized, full_check=True)
    assert {entry.domain for entry in optimized.opset_import} <= {"", "ai.onnxshift"}
    assert relative_error(run(optimized, feeds), expected) < tolerance
    session = onnxshift.InferenceSession(model.SerializeToString())
    assert relative_error(session.run(None, feeds)[0], expected) < tolerance
    return optimized


def sample(image, y, x):
    """Bilinear sampling of `[H, W, C]` as a sum of tents, so that all outside is zero."""
    rows, columns = (
        np.maximum(1 - abs(np.arange(size) - p), 0) for size, p in zip(image.shape, (y, x), strict=False)
    )
    return np.einsum("h,w,hwc->c", rows, columns, image)


def mmcv_conv(x, offset, mask, w, stride, padding, dilation, groups, deform_groups):
    (filters, _, kh, kw), (batch, _, oh, ow) = w.shape, offset.shape
    offset = offset.reshape(batch, deform_groups, kh, kw, 2, oh, ow)
    mask = np.broadcast_to(mask, (batch, deform_groups * kh * kw, oh, ow)).reshape(batch, -1, kh, kw, oh, ow)
    images = np.stack(np.split(x, deform_groups, 1), 1).transpose(0, 1, 3, 4, 2)
    columns = np.zeros((*mask.shape, images.shape[-1]))
    for n, g, i, j, h, v in np.ndindex(mask.shape):
        p = (
            np.multiply((h, v), stride)
            - padding
            + np.multiply((i, j), dilation)
            + offset[n, g, i, j, :, h, v]
        )
        columns[n, g, i, j, h, v] = mask[n, g, i, j, h, v] * sample(images[n, g], *p)
    columns = np.moveaxis(columns, -1, 2).reshape(batch, groups, -1, oh, ow)
    y = np.einsum("ngkhw,gmk->ngmhw", columns, w.reshape(groups, filters // groups, -1))
    return y.reshape(batch, filters, oh, ow)


def dcnv3(x, offset, mask, kernel, stride, pad, dilation, groups, scale, remove_center):
    taps = [(j, i) for i in range(kernel[1]) for j in range(kernel[0])]
    taps = [tap for tap in taps if not remove_center or tap != (kernel[0] // 2, kernel[1] // 2)]
    half = np.multiply(dilation, np.subtract(kernel, 1)) // 2
    images = np.split(x, groups, -1)
    y = np.zeros((*mask.shape[:3], groups, x.shape[-1] // groups))
    for n, h, w in np.ndindex(mask.shape[:3]):
        centre = half - pad + np.multiply((h, w), stride)
        for k, (g, tap) in enumerate(itertools.product(range(groups), taps)):
            dx, dy = offset[n, h, w, 2 * k : 2 * k + 2]
            p = centre + (np.multiply(tap, dilation) - half + (dy, dx)) * scale
            y[n, h, w, g] += mask[n, h, w, k] * sample(images[g][n], *p)
    return y.reshape(*mask.shape[:3], -1)


def dcnv3_node(inputs, output, kernel, stride, pad, dilation, groups, channels, scale, **others):
    lists = {"kernel": kernel, "stride": stride, "pad": pad, "dilation": dilation}
    others |= {f"{name}_{axis}": pair[at] for name, pair in lists.items() for at, axis in enumerate("hw")}
    return node(
        "mmdeploy::TRTDCNv3",
        inputs,
        output,
        group=groups,
        group_channels=channels,
        offset_scale=scale,
        **others,
    )


@pytest.mark.parametrize(
    ("op", "inputs", "written"),
    [
        ("mmcv::MMCVDeformConv2d", "x offset w", {"bias": 0, "im2col_step": 32}),
        ("mmdeploy::MMCVDeformConv2d", "x offset w", {"padding": [2, 2, 0, 0]}),
        ("mmcv::MMCVModulatedDeformConv2d", "x offset mask w", {}),
        ("mmcv::MMCVModulatedDeformConv2d", "x offset mask w ", {}),
        ("mmdeploy::MMCVModulatedDeformConv2d", "x offset mask w b", {}),
    ],
)
@pytest.mark.parametrize("dynamic", [False, True])
def test_deformable_convolutions(op, inputs, written, dynamic):
    feeds = arrays(x=(2, 6, 5, 6), offset=(2, 36, 4, 4), mask=(2, 18, 4, 4))
    w, b = noise(4, 3, 3, 2), noise(4)
    model = graph([node(op, inputs, **CONV | written)], feeds, dynamic=dynamic, w=w, b=b)
    expected = mmcv_conv(feeds["x"], feeds["offset"], feeds["mask"] if "mask" in inputs else 1, w, **CONV)
    assert_gives(model, feeds, expected + b[:, None, None] * inputs.endswith("b"))


def test_one_number_for_both_axes():
    feeds, w = arrays(x=(1, 2, 5, 6), offset=(1, 18, 3, 3)), noise(2, 2, 3, 3)
    plain = {"stride": 2, "padding": 1, "dilation": 1, "groups": 1, "deform_groups": 1}
    model = graph([node("mmcv::MMCVDeformConv2d", "x offset w", **plain)], feeds, w=w)
    assert_gives(model, feeds, mmcv_conv(feeds["x"], feeds["offset"], 1, w, **plain))


def pairs(*values):
    return st.tuples(*[st.sampled_from(values)] * 2)


@settings(max_examples=20, derandomize=True, deadline=None)
@given(pairs(2, 3, 5), pairs(1, 2), pairs(1, 2), pairs(1, 2), st.data())
def test_dcnv3(kernel, stride, pad, dilation, data):
    groups, scale = data.draw(st.integers(1, 3)), data.draw(st.sampled_from([1.0, 0.5, 2.0]))
    remove_center, stated = data.draw(st.booleans()), data.draw(st.booleans())
    dtype = data.draw(st.sampled_from([np.float32, np.float16]))
    out = (
        np.add((7, 8), np.multiply(pad, 2)) - np.multiply(dilation, np.subtract(kernel, 1)) - 1
    ) // stride + 1
    depth = groups * (kernel[0] * kernel[1] - remove_center)
    feeds = arrays(dtype, x=(2, 7, 8, 2 * groups), offset=(2, *out, 2 * depth), mask=(2, *out, depth))
    flag = {"remove_center": int(remove_center)} if stated else {}
    nodes = [dcnv3_node("x offset mask", "y", kernel, stride, pad, dilation, groups, 2, scale, **flag)]
    model = graph(nodes, feeds, dynamic=stated)
    expected = dcnv3(*feeds.values(), kernel, stride, pad, dilation, groups, scale, remove_center)
    optimized = assert_gives(model, feeds, expected, 1e-5 if dtype == np.float32 else 5e-3)
    ops = [node.op_type for node in optimized.graph.node]
    assert "Transpose" not in ops
    assert remove_center or ops == ["DeformConv"]


def test_a_removed_centre_reads_no_pixel():
    feeds = arrays(x=(1, 5, 5, 2), offset=(1, 5, 5, 16), mask=(1, 5, 5, 8))
    feeds["offset"][:], feeds["x"][0, 2, 2] = 0, np.inf
    nodes = [dcnv3_node("x offset mask", "y", (3, 3), (1, 1), (2, 2), (2, 2), 1, 2, 1.0, remove_center=1)]
    y = run(onnxshift.optimize(graph(nodes, feeds)), feeds, library=True)
    assert np.isfinite(y[0, 2, 2]).all() and not np.isfinite(y[0, 0, 0]).any()


@pytest.mark.parametrize(
    ("inputs", "ratio"), [("x rois offset", 2), ("x rois", 0), ("x rois ", -1), ("x rois e", 1)]
)
def test_roi_pool(inputs, ratio):
    feeds = arrays(x=(2, 3, 8, 9), offset=(2, 2, 2, 3))
    feeds["rois"] = np.array([[1, 0.5, 2, 12, 9.3], [0, 4, -1, 17, 14]], np.float32)
    model = graph(
        [node("mmcv::MMCVDeformRoIPool", inputs, **ROI | {"sampling_ratio": float(ratio)})],
        feeds,
        e=np.zeros(0),
    )
    expected = reference.deform_roi_pool(
        feeds["x"],
        feeds["rois"],
        feeds["offset"] if "offset" in inputs else None,
        pooled_shape=[2, 3],
        spatial_scale=0.5,
        sampling_ratio=max(ratio, 0),
        offset_scale=0.25,
    )
    assert_gives(model, feeds, expected)


@pytest.mark.parametrize(("mode", "border", "corners"), list(np.ndindex(3, 3, 2)))
@pytest.mark.parametrize(
    ("domain", "version", "rank"), [("mmcv", 11, 2), ("mmdeploy", 20, 2), ("mmdeploy", 13, 3)]
)
def test_grid_sampler(domain, version, rank, mode, border, corners):
    torch = pytest.importorskip("torch")
    if (rank, mode) == (3, 2):
        pytest.skip("torch has no tricubic sampling")
    feeds = arrays(x=(2, 3, 6, 7, 5)[: 2 + rank], grid=(2, *(8, 9, 3)[:rank], rank))
    feeds["grid"] /= 2
    sampler = node(
        f"{domain}::grid_sampler",
        "x grid",
        interpolation_mode=mode,
        padding_mode=border,
        align_corners=corners,
    )
    expected = torch.grid_sampler(*map(torch.from_numpy, feeds.values()), mode, border, bool(corners))
    assert_gives(graph([sampler], feeds, version), feeds, expected.numpy())


def test_shapes_and_types_reach_the_end_of_a_chain():
    feeds = arrays(np.float16, x=(2, 6, 5, 6), offset=(2, 36, 4, 4), grid=(2, 3, 5, 2), rois=(7, 5))
    nodes = [
        node("mmcv::MMCVDeformConv2d", "x offset w", "a", **CONV),
        node("mmdeploy::grid_sampler", "a grid", "b", **SAMPLER),
        node("mmcv::MMCVDeformRoIPool", "b rois", "c", **ROI),
        node("MatMul", "c to_offset", "o"),
        node("MatMul", "c to_mask", "m"),
        dcnv3_node("c o m", "d", (3, 3), (1, 1), (1, 1), (1, 1), 1, 3, 1.0),
        node("Exp", "d", "e"),
        node("Exp", "e"),
    ]
    model = graph(nodes, feeds, w=noise(4, 3, 3, 2), to_offset=noise(3, 18), to_mask=noise(3, 9))
    optimized, report = optimize_with_report(model)
    values = {value.name: value for node in optimized.graph for value in node.outputs}
    shapes = [values[name].shape.numpy() for name in "abce"]
    assert shapes == [(2, 4, 4, 4), (2, 4, 3, 5), (7, 4, 2, 3), (7, 4, 2, 3)]
    assert values["e"].dtype.numpy() == np.float16
    assert len(report.fused) == 4 and not report.unknown


@pytest.mark.parametrize(
    ("bad", "reason"),
    [
        (
            node("mmcv::MMCVDeformConv2d", "x x x", **CONV | {"padding": [1, 2, 1, 2]}),
            "not a height and a width",
        ),
        (node("mmcv::MMCVDeformConv2d", "x x x", **CONV | {"stride": 5000}), "strides"),
        (node("mmcv::MMCVDeformConv2d", "x x x", **CONV, bias=1), "claims a bias"),
        (node("mmcv::MMCVDeformConv2d", "x x x x", **CONV), "inputs"),
        (node("mmcv::MMCVModulatedDeformConv2d", "x x x", **CONV), "inputs"),
        (node("mmcv::MMCVDeformRoIPool", "x x"), "lacks the attribute pooled_height"),
        (node("mmcv::MMCVDeformRoIPool", "x x", **ROI | {"sampling_ratio": 1e6}), "sampling_ratio"),
        (node("mmcv::MMCVDeformRoIPool", "x x", **ROI | {"sampling_ratio": np.nan}), "sampling_ratio"),
        (node("mmcv::MMCVDeformConv2d", "x x x", **CONV | {"groups": "two"}), "groups"),
        (node("mmcv::grid_sampler", "x x", **SAMPLER | {"padding_mode": 3}), "not 0, 1 or 2"),
        (dcnv3_node("x x x", "y", (3, 3), (1, 1), (1, 1), (1, 1), 2, 3, 1.0), "number of channels"),
        (dcnv3_node("x x x", "y", (1, 1), (1, 1), (0, 0), (1, 1), 2, 1, 1.0, remove_center=1), "no tap"),
    ],
)
def test_a_node_that_cannot_be_read_stays_and_is_named(bad, reason):
    _, report = optimize_with_report(graph([bad], arrays(x=(2, 2, 2, 2))))
    assert reason in report.declined[0].reason
    assert report.unknown == [f"{bad.domain}::{bad.op_type}"]
