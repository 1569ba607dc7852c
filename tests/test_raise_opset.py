"""An older model means the same once its opset is raised. The oracle is the runtime on the original."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import helper, parser

from onnxshift import OnnxShiftError, opset
from onnxshift.graph.save import to_proto
from onnxshift.graph.upgrade import _CHANGES, raise_opset
from tests.forms import session

X = np.random.default_rng(0).standard_normal((2, 4, 7, 6), np.float32)
_BLUR = "blurred = ai.onnxshift.BlurPool <kernel_shape = [3, 3]> (x)"
_EMPTY = "none = Constant <value = float[0] {}> ()"
_OLD_RULE = 'coordinate_transformation_mode = "tf_half_pixel_for_nn"'
_PAIRS = "g = Transpose <perm = [1, 2, 3, 0]> (x)"
_SIZES = "sizes = Constant <value = int64[4] {2, 4, 9, 13}> ()"


def _scales(*values):
    return f"s = Constant <value = float[4] {{1, 1, {values[0]}, {values[1]}}}> ()"


# Only a run tells these scales: 4/7 and 7/4.
_COMPUTED_SCALES = """n = Shape (x) f = Cast <to = 1> (n) i = Constant <value = int64[4] {0, 1, 1, 2}> ()
    j = Constant <value = int64[4] {0, 1, 2, 1}> () p = Gather (f, i) q = Gather (f, j) s = Div (p, q)"""

_GRAPHS = [
    *(
        graph
        for mode in ("", '<mode = "linear">')
        for graph in (
            (9, f"{_scales(2, 2)} y = Upsample {mode} (x, s)"),
            (9, f"{_scales(3, 1.7)} y = Upsample {mode} (x, s)"),
            *((10, f"{_scales(*s)} y = Resize {mode} (x, s)") for s in ((2.5, 3), (0.6, 0.7), (0.6, 1.7))),
            (10, f"{_COMPUTED_SCALES} y = Resize {mode} (x, s)"),
        )
    ),
    (7, "y = Upsample <scales = [1.0, 1.0, 1.5, 3.0]> (x)"),
    (
        7,
        "v = Constant <value = float[4] {1, 2, 3, 4}> ()"
        " y = BatchNormalization <spatial = 1> (x, v, v, v, v)",
    ),
    (7, "y, mask = Dropout <ratio = 0.3> (x)"),
    (9, "y = Slice <starts = [1, -4], ends = [100, -1], axes = [3, 2]> (x)"),
    (9, "y = Slice <starts = [1, 0], ends = [2, 3]> (x)"),
    (9, "a = Constant <value = int64[1] {1}> () b = Add (a, a) y = DynamicSlice (x, a, b, b)"),
    (9, "y, where = TopK <k = 3, axis = 2> (x)"),
    (9, "v, where = TopK <k = 2> (x) n = Neg (v) y = Scatter <axis = 3> (x, where, n)"),
    *((10, f"y = Clip {bounds} (x)") for bounds in ("", "<max = 0.5>", "<min = -0.3, max = 0.5>")),
    (9, "f = Floor (x) h = Cast <to = 10> (f) c = Clip <min = 0.25, max = 1e30> (h) y = Cast <to = 1> (c)"),
    *(
        (9, f"y = Pad <pads = [0, 0, 1, 2, 0, 0, 3, -1]{more}> (x)")
        for more in ("", ", value = 1.5", ', mode = "reflect"', ', mode = "edge", value = 0.0')
    ),
    *(
        (11, f"y = {op} {axis} (x)")
        for op in ("Softmax", "LogSoftmax", "Hardmax")
        for axis in ("", "<axis = -2>")
    ),
    (12, "y = Softmax <axis = 3> (x)"),
    (11, "y = Dropout <ratio = 0.3> (x)"),
    (11, "u = Unsqueeze <axes = [0, -1]> (x) y = Squeeze <axes = [0]> (u)"),
    (11, "u = Unsqueeze <axes = [2]> (x) y = Squeeze (u)"),
    (11, "a, y = Split <axis = 1, split = [1, 3]> (x)"),
    (11, "a, y = Split <axis = 1> (x)"),
    (13, "a, b, y = Split <axis = 3> (x)"),
    (13, "parts = Constant <value_ints = [5, 2]> () a, y = Split <axis = 2> (x, parts)"),
    (11, "y = ReduceSum <axes = [1, -1], keepdims = 0> (x)"),
    (11, "y = ReduceMean (x)"),
    *(
        (17, f"a = Abs (x) y = Reduce{kind} <axes = [2]> (a)")
        for kind in ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")
    ),
    (11, f'{_EMPTY} {_SIZES} y = Resize <mode = "linear"> (x, none, none, sizes)'),
    (
        11,
        f"{_EMPTY} {_SIZES} y = Resize <{_OLD_RULE}> (x, none, none, sizes)",
    ),
    (11, f"{_EMPTY} scales = Constant <value = float[4] {{1, 1, 2, 1.5}}> () y = Resize (x, none, scales)"),
    (11, "v = Constant <value = float[4] {1, 2, 3, 4}> () y = BatchNormalization (x, v, v, v, v)"),
    (
        11,
        "boxes = Constant <value = float[1, 4] {0.5, 1, 4, 5}> () images = Constant <value = int64[1] {1}> ()"
        " y = RoiAlign <output_height = 2, output_width = 3> (x, boxes, images)",
    ),
    *(
        (11, f"y = AveragePool <kernel_shape = [3, 3], strides = [2, 2], {more}> (x)")
        for more in (
            "ceil_mode = 1",
            "count_include_pad = 1, pads = [1, 1, 1, 1]",
            "ceil_mode = 1, count_include_pad = 1",
            "ceil_mode = 1, count_include_pad = 1, pads = [1, 1, 1, 1]",
        )
    ),
    *(
        (
            16,
            f"{_PAIRS} h = Transpose <perm = [1, 0, 2, 3]> (x) y = GridSample {mode} (h, g)",
        )
        for mode in ("", '<mode = "bilinear">', '<mode = "bicubic">', '<mode = "nearest">')
    ),
    *((17, f"{_PAIRS} y = DFT {axis} (g)") for axis in ("", "<axis = 2>")),
    (
        11,
        "flag = Constant <value = bool {1}> () y = If (flag) <"
        " then_branch = a () => (float[] t) { t = Softmax (x) },"
        " else_branch = b () => (float[] e) { e = Neg (x) }>",
    ),
]


def parse(version, nodes, functions=""):
    header = f'<ir_version: 8, opset_import: ["": {version}, "local": 1]>'
    return parser.parse_model(f"{header} g (float[N,4,H,W] x) => (float[] y) {{ {nodes} }} {functions}")


def assert_same_when_raised(model, target):
    editable = ir.from_proto(model)
    opset.normalize(editable)
    if editable.opset_imports[""] < 11:
        opset.infer_shapes(editable)
    raise_opset(editable, target)
    raised = to_proto(editable)
    assert raised.opset_import[0].version == target
    expected = session(model).run(None, {"x": X})[0]
    raised.graph.output[0].type.CopyFrom(helper.make_tensor_type_proto(1, [None] * expected.ndim))
    onnx.checker.check_model(raised, full_check=True)
    np.testing.assert_allclose(session(raised).run(None, {"x": X})[0], expected, atol=1e-5, strict=True)
    return raised


@pytest.mark.parametrize(("version", "nodes"), _GRAPHS)
def test_meaning_survives(version, nodes):
    for target in (11, 16, 19, 20):
        if target > version:
            assert_same_when_raised(parse(version, nodes), target)


def test_every_adapted_op_is_tried():
    tried = {node.op_type for version, nodes in _GRAPHS for node in parse(version, nodes).graph.node}
    assert {op_type for _, op_types, _ in _CHANGES for op_type in op_types} <= tried


@pytest.mark.parametrize("axes", ["[1]", "@over"])
def test_local_functions(axes):
    function = f"""<domain: "local", opset_import: ["": 12]>
        Mean <over> (p) => (q) {{ s = Softmax (p) q = ReduceMean <axes: ints = {axes}> (s) }}"""
    assert_same_when_raised(parse(12, "y = local.Mean <over = [2]> (x)", function), 19)


def test_all_else_survives(tmp_path):
    model = parse(11, f"{_BLUR} s = Softmax (blurred) t = Mul (s, w) y = other.Op (t)")
    model.ir_version, model.doc_string, model.model_version = 3, "about", 7
    model.opset_import.append(helper.make_opsetid("other", 5))
    helper.set_model_props(model, {"labels": "cat,dog"})
    model.graph.node[1].name = "softmax"
    weight = np.arange(2000, dtype=np.float32).reshape(-1, 1, 1, 1, 1)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    model.graph.input.append(helper.make_tensor_value_info("w", 1, weight.shape))
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True)

    result = opset.attach(tmp_path / "model.onnx")
    assert (result.ir_version, result.doc_string, result.model_version) == (9, "about", 7)
    assert result.metadata_props == model.metadata_props
    imports = {entry.domain: entry.version for entry in result.opset_import}
    assert imports == {"": 19, "local": 1, "other": 5, "ai.onnxshift": 1}
    assert "softmax" in [node.name for node in result.graph.node]
    # IR version 3 took `w` as a constant. As an input of version 9 it could be overridden.
    assert list(result.graph.input) == [model.graph.input[0]]
    np.testing.assert_array_equal(onnx.numpy_helper.to_array(result.graph.initializer[0]), weight)


@pytest.mark.parametrize(
    ("version", "nodes", "message"),
    [
        (6, "y = Relu (x)", "has opset 6: export it at opset 7 or later"),
        (7, "y = BatchNormalization <spatial = 0> (x, x, x, x, x)", "statistics for each pixel"),
        (9, "d, y = Dropout (x)", "mask as floats"),
        (11, "d, m = Dropout (x) y = Cast <to = 1> (m)", "changed in opset 12"),
        (8, "y = MeanVarianceNormalization <across_channels = 1> (x)", "withdrawn"),
        (9, "y = ImageScaler (x)", "withdrawn"),
        (9, "u = local.Op (x) c = Clip <min = 0.0> (u) y = local.Op (c)", "unknown element type"),
        (11, "n, m, v, y, b = BatchNormalization (x, x, x, x, x)", "eval mode"),
    ],
)
def test_refusals(version, nodes, message):
    with pytest.raises(OnnxShiftError, match=message):
        opset.attach(parse(version, f"{_BLUR} {nodes}"))


def test_an_old_softmax_is_valid_where_opset_13_is_asked_for():
    original = parser.parse_model("""<ir_version: 6, opset_import: ["": 11]>
        g (float[2, 4, 7, 6] x) => (float[2, 4, 7, 6] y) { y = Softmax <axis = 1> (x) }""")
    model = ir.from_proto(original)
    raise_opset(model, 13)
    expected, got = (session(each).run(None, {"x": X})[0] for each in (original, to_proto(model)))
    np.testing.assert_allclose(got, expected, rtol=1e-6)
