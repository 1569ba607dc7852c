"""The Gather form becomes one node a layer. Whatever differs from it in meaning keeps its own result."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import onnxshift
from onnxshift import models
from onnxshift.graph.build import Builder
from onnxshift.graph.load import load_model
from onnxshift.graph.save import to_proto
from onnxshift.measure.error import relative_error
from onnxshift.rewrite import optimize_ir
from tests.forms import run, session
from tests.rewriting import build, noise, our_ops, stock

SQUARE = {"shape": (2, 4, 5, 5), "filters": 4, "size": 3, "pads": [1] * 4, "offset_group": 2}


def layer(elements=False, **arguments):
    """A layer, and inputs whose offsets reach past every border. Equal sizes let more mistakes run."""
    standard = models.deform_conv(**(arguments or SQUARE))
    return models.gather_form(standard, elements), models.example_inputs(standard, sigma=3)


def rewritten(model, feeds, tolerance=1e-5):
    """Returns the op types that are left and the reasons, once the result is known to be the same."""
    expected = stock(model).run(None, feeds)
    result = load_model(model)
    report = optimize_ir(result)
    onnxshift.opset.complete(result)
    got = session(to_proto(result), library=True, optimize=False).run(None, feeds)
    assert relative_error(got, expected) < tolerance
    return [node.op_type for node in result.graph], "; ".join(refusal.reason for refusal in report.declined)


def edited(model, op_type, edit, index=0):
    editable = load_model(model)
    edit([node for node in editable.graph if node.op_type == op_type][index])
    for value in [value for node in editable.graph for value in node.outputs if not value.is_graph_output()]:
        value.shape = value.type = None
    editable.graph.sort()
    return to_proto(editable)


def operand(index, change):
    def edit(node):
        node.resize_inputs(max(index + 1, len(node.inputs)))
        old = node.inputs[index]
        new = change(old.const_value.numpy().copy()) if callable(change) else change
        node.replace_input_with(index, Builder(node).constant(np.asarray(new)))

    return edit


def attribute(**values):
    return lambda node: node.attributes.update({a.name: a for a in ir.convenience.convert_attributes(values)})


def swap_inputs(node):
    first, second = node.inputs[:2]
    node.replace_input_with(0, second)
    node.replace_input_with(1, first)


def one_entry(delta):
    def change(grid):
        grid[0, 0, 7, 1, 3, 2] += delta
        return grid

    return change


def rounded_through(dtype):
    def edit(node):
        there = ir.node("Cast", node.inputs[:1], {"to": dtype.value})
        back = ir.node("Cast", there.outputs, {"to": 10 if dtype == ir.DataType.FLOAT else 1})
        node.prepend([there, back])
        node.replace_input_with(0, back.outputs[0])

    return edit


def pairs(*values):
    return st.lists(st.sampled_from(values), min_size=2, max_size=2)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.data())
def test_any_layer_becomes_one_node(data):
    kernel, dilations = data.draw(pairs(1, 2, 3, 7)), data.draw(pairs(1, 2))
    pads = data.draw(pairs(0, 1, 3)) + data.draw(pairs(0, 1, 3))
    spans = np.multiply(dilations, np.subtract(kernel, 1)) + 1
    size = np.maximum(spans - pads[:2] - pads[2:], 1) + data.draw(pairs(0, 1, 5))
    channels, group, offset_group = data.draw(st.sampled_from([(1, 1, 1), (4, 2, 4), (6, 3, 2), (6, 1, 1)]))
    strides, batch = data.draw(pairs(1, 2, 3)), data.draw(st.integers(1, 2))
    output = (size + pads[:2] + pads[2:] - spans) // strides + 1
    taps = offset_group * kernel[0] * kernel[1]
    shapes = {"x": (channels, *size), "offset": (2 * taps, *output), "mask": (taps, *output)}
    feeds = {name: 3 * noise(batch, *shape).astype(np.float32) for name, shape in shapes.items()}
    optional = data.draw(st.sampled_from(["", ", b", ", b, mask", ', "", mask']))
    standard = build(
        f"y = DeformConv <strides = {strides}, dilations = {dilations}, pads = {pads}, group = {group}, "
        f"offset_group = {offset_group}> (x, w, offset {optional})",
        feeds["x"].shape,
        inputs="".join(f", float{list(feeds[name].shape)} {name}" for name in ("offset", "mask")),
        w=noise(6, channels // group, *kernel),
        b=noise(6),
    )
    model = models.gather_form(standard, elements=data.draw(st.booleans()))
    assert rewritten(model, feeds) == (["DeformConv"], "")


def test_the_constants_go_and_the_attributes_come_back():
    geometry = {"strides": [2, 1], "dilations": [1, 2], "pads": [2, 0, 2, 0], "offset_group": 2}
    model, _ = layer(shape=(1, 4, 9, 8), filters=6, size=3, **geometry)
    optimized = onnxshift.optimize(model)
    (node,) = optimized.graph.node
    assert {
        a.name: onnx.helper.get_attribute_value(a) for a in node.attribute if a.name in geometry
    } == geometry
    assert sorted(list(tensor.dims) for tensor in optimized.graph.initializer) == [[6], [6, 4, 3, 3]]


CHANGES = {
    "one grid entry": ("Add", 0, operand(0, one_entry(1)), "not regular"),
    "one grid entry, slightly": ("Add", 0, operand(0, one_entry(1e-3)), "not regular"),
    "a grid between pixels": ("Add", 0, operand(0, lambda grid: grid + np.float32(0.5)), "not regular"),
    "a flipped kernel": ("Add", 0, operand(0, lambda grid: grid[:, :, ::-1]), "not regular"),
    "a grid that skips rows": ("Add", 0, operand(0, lambda grid: grid + 2), "does not cover"),
    "a lower clip bound": ("Clip", 1, operand(1, 1), "Clip"),
    "an upper clip bound": ("Clip", 3, operand(2, 5), "Clip"),
    "a corner two pixels on": ("Add", 1, operand(1, 2), "Add"),
    "a pad value": ("Pad", 0, operand(2, np.float32(0.5)), "pad value is not zero"),
    "reflection": ("Pad", 0, attribute(mode="reflect"), "not padded with zeros"),
    "an open side": ("Pad", 0, operand(1, [0, 0, 0, 1, 0, 0, 2, 1]), "four sides"),
    "swapped terms of a share": ("Sub", 1, swap_inputs, "Sub"),
    "the wrong share": ("Slice", 1, lambda node: [operand(i, [i])(node) for i in (1, 2)], "Mul"),
    "a corner twice": ("Sum", 0, lambda node: node.replace_input_with(0, node.inputs[1]), "Sum"),
    "a corner missing": ("Sum", 0, lambda node: node.resize_inputs(3), "Sum"),
    "swapped weights": (
        "Sum",
        0,
        lambda node: node.inputs[0].producer().replace_input_with(0, node.inputs[3].producer().inputs[0]),
        "Mul",
    ),
    "transposed patches": ("Transpose", -1, attribute(perm=[0, 1, 4, 3, 5, 2]), "one patch"),
    "a transposed output": ("Transpose", -1, attribute(perm=[0, 1, 5, 2, 4, 3]), "one patch"),
    "a mask in another order": ("Reshape", -3, operand(1, [2, 1, 2, 9, 5, 5]), "Mul"),
    "a shifted Conv": ("Conv", 0, attribute(pads=[1, 1, 0, 0]), "whole patch"),
    "rounded samples": ("Conv", 0, rounded_through(ir.DataType.FLOAT16), "Cast"),
    "an output": ("Floor", 0, lambda node: node.graph.outputs.append(node.outputs[0]), "used elsewhere"),
    "an overridable grid": ("Add", 0, lambda node: node.graph.inputs.append(node.inputs[0]), "overridden"),
}
ONE_KIND = [
    (False, ("Concat", 2, swap_inputs, "GatherND")),
    (False, ("Transpose", 0, attribute(perm=[0, 1, 4, 3, 2]), "GatherND")),
    (False, ("Transpose", 0, attribute(perm=[1, 0, 3, 4, 2]), "GatherND")),
    (False, ("Transpose", 1, attribute(perm=[0, 1, 2, 3]), "Mul")),
    (True, ("Mul", 0, operand(1, 6), "Mul")),
]


@pytest.mark.parametrize(
    ("elements", "change"),
    [pytest.param(kind, c, id=f"{name}-{kind}") for name, c in CHANGES.items() for kind in (False, True)]
    + ONE_KIND,
)
def test_another_meaning_is_left_alone(elements, change):
    op_type, index, edit, reason = change
    model, feeds = layer(elements)
    changed = edited(model, op_type, edit, index)
    ops, reasons = rewritten(changed, feeds)
    assert "DeformConv" not in ops
    assert reason in reasons
    if reason not in ("used elsewhere", "overridden"):
        assert not np.array_equal(stock(changed).run(None, feeds)[0], stock(model).run(None, feeds)[0])


def test_the_padded_image_may_be_shared():
    model, feeds = layer()
    shared = edited(model, "Pad", lambda node: node.graph.outputs.append(node.outputs[0]))
    assert rewritten(shared, feeds) == (["Pad", "DeformConv"], "")


def test_float16_with_nodes_kept_in_float32():
    model, feeds = layer(**SQUARE, dtype="float16")
    ops, _ = rewritten(edited(model, "Sum", rounded_through(ir.DataType.FLOAT)), feeds, 5e-3)
    assert ops == ["DeformConv"]


def test_a_dynamic_batch():
    model, _ = layer(shape=(5, 4, 6, 7), filters=4, size=3, offset_group=2)
    editable = load_model(model)
    for node in editable.graph:
        node.outputs[0].shape = None
        if node.op_type == "Reshape":
            operand(1, lambda shape: [0 if -1 in shape else -1, *shape[1:]])(node)
    for value in editable.graph.inputs:
        value.shape = ir.Shape(["n", *value.shape[1:]])
    _, feeds = layer(shape=(3, 4, 6, 7), filters=4, size=3, offset_group=2)
    assert rewritten(to_proto(editable), feeds) == (["DeformConv"], "")


def test_offsets_of_another_shape_are_reshaped():
    model, feeds = layer()
    editable = load_model(model)
    (offset,) = (value for value in editable.graph.inputs if value.name == "offset")
    offset.shape, feeds["offset"] = ir.Shape([2, 18, 10, 5]), feeds["offset"].reshape(2, 18, 10, 5)
    assert rewritten(to_proto(editable), feeds) == (["Reshape", "DeformConv"], "")


@pytest.mark.parametrize("elements", [False, True])
def test_layers_whose_common_nodes_were_merged(elements):
    onnxslim = pytest.importorskip("onnxslim")
    standard = models.birefnet_pyramid((1, 4, 6, 7), 4)
    first, second = [node for node in standard.graph.node if node.op_type == "DeformConv"][:2]
    second.input[2], second.input[4] = first.input[2], first.input[4]
    slim = onnxslim.slim(models.gather_form(standard, elements))
    assert sum(node.op_type == "Floor" for node in slim.graph.node) == 3
    ops, reasons = rewritten(slim, models.example_inputs(standard))
    assert (ops.count("DeformConv"), reasons) == (4, "")
    assert not {"Pad", "Floor", "Reshape", "Relu"} & set(ops[:-1])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("gather_nd", "version"), [(True, 12), (False, 13), (True, 20)])
def test_the_real_exporter_and_the_tools_after_it(tmp_path, gather_nd, version):
    exporter = pytest.importorskip("deform_conv2d_onnx_exporter")
    onnxslim = pytest.importorskip("onnxslim")
    torch, torchvision = pytest.importorskip("torch"), pytest.importorskip("torchvision")
    from onnxruntime.transformers.float16 import convert_float_to_float16

    pytest.importorskip("models.exporting").register_gather_form(gather_nd)
    torch.manual_seed(version)
    conv = torchvision.ops.DeformConv2d(6, 3, (3, 2), (1, 2), (0, 2), (2, 1), groups=3)
    inputs = {
        "x": torch.randn(2, 6, 9, 7),
        "offset": torch.randn(2, 24, 5, 5),
        "mask": torch.rand(2, 12, 5, 5),
    }
    path = tmp_path / "gather.onnx"
    try:
        torch.onnx.export(
            conv, tuple(inputs.values()), path, dynamo=False, opset_version=version, input_names=list(inputs)
        )
    finally:
        torch.onnx.unregister_custom_op_symbolic("torchvision::deform_conv2d", exporter.onnx_opset_version)
    expected = conv(*inputs.values()).detach().numpy()
    half = convert_float_to_float16(onnx.load(path), keep_io_types=True)
    for model, tolerance in ((onnx.load(path), 1e-5), (onnxslim.slim(onnx.load(path)), 1e-5), (half, 5e-3)):
        optimized = onnxshift.optimize(model)
        onnx.checker.check_model(optimized, full_check=True)
        assert our_ops(optimized) == ["DeformConv"]
        assert {node.op_type for node in optimized.graph.node} <= {"DeformConv", "Cast"}
        got = run(optimized, {name: x.numpy() for name, x in inputs.items()}, library=True)
        assert relative_error(got, expected) < tolerance
