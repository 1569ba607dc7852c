"""A wrong shape or attribute is refused by name, and output shapes are inferred."""

import re

import numpy as np
import pytest
from onnx import TensorProto, helper

from onnxshift import OnnxShiftError, opset, reference
from onnxshift.cases import table
from tests.forms import RUNTIME_VERSION, assert_right, each, one_variant_of_each, run, session

_SHAPES = {
    "BlurPool": {"X": (1, 4, 6, 7), "scale": (4,), "bias": (4,)},
    "MaxBlurPool": {"X": (1, 4, 6, 7), "scale": (4,), "bias": (4,)},
    "ConvBlurPool": {"X": (1, 4, 6, 7), "W": (6, 4, 3, 3), "B": (6,)},
    "Conv3x3": {"X": (1, 4, 6, 7), "W": (6, 4, 3, 3), "B": (6,), "addend": (1, 6, 6, 7)},
    "DeformConv": {
        "X": (1, 4, 6, 7),
        "W": (6, 4, 3, 3),
        "offset": (1, 18, 4, 5),
        "B": (6,),
        "mask": (1, 9, 4, 5),
    },
}

# The op, the input, its wrong shape, and numbers that the message must hold: one expected, one that came.
_WRONG_SHAPES = [
    ("BlurPool", "X", (1, 4, 6), ("4|2", 6)),
    ("BlurPool", "X", (1, 4, 0, 7), (1, 0)),
    ("BlurPool", "scale", (5,), (4, 5)),
    ("BlurPool", "bias", (1,), (4, 1)),
    ("BlurPool", "bias", (2, 2), (4, 2)),
    ("MaxBlurPool", "X", (1, 4, 1, 7), (2, 1)),
    ("ConvBlurPool", "X", (1, 5, 6, 7), (4, 5)),
    ("ConvBlurPool", "W", (6, 4, 1, 9), (3, 9)),
    ("ConvBlurPool", "B", (5,), (6, 5)),
    ("Conv3x3", "addend", (1, 6, 7, 6), (6, 7)),
    ("DeformConv", "X", (1, 4, 2, 7), (3, 2)),
    ("DeformConv", "X", (1, 2, 6, 7), (4, 2)),
    ("DeformConv", "offset", (1, 36, 4, 5), (18, 36)),
    ("DeformConv", "offset", (1, 18, 5, 4), (4, 5)),
    ("DeformConv", "offset", (2, 18, 4, 5), (1, 2)),
    ("DeformConv", "offset", (1, 18, 20), (5, 20)),
    ("DeformConv", "B", (7,), (6, 7)),
    ("DeformConv", "mask", (1, 1, 4, 5), (9, 1)),
    ("DeformConv", "mask", (180,), (9, 180)),
]

_WRONG_ATTRIBUTES = [
    ("BlurPool", "kernel_shape", [0, 3], "0"),
    ("BlurPool", "kernel_shape", [3, 65], "65"),
    ("BlurPool", "kernel_shape", [3] * 4, "3, 3, 3, 3|4"),
    ("BlurPool", "taps", [0.5, 0.5], "2"),
    ("BlurPool", "strides", [2, 0], "0"),
    ("BlurPool", "strides", [4097, 2], "4097"),
    ("BlurPool", "strides", [2], "2|1"),
    ("BlurPool", "pads", [1, 1], "1, 1|2"),
    ("BlurPool", "pads", [2**40, 1, 1, 1], str(2**40)),
    ("BlurPool", "auto_pad", "VALID", "VALID"),
    ("BlurPool", "border", "mirror", "mirror"),
    ("BlurPool", "channels_last", 2, "2"),
    ("BlurPool", "activation", "gelu", "gelu"),
    ("MaxBlurPool", "max_kernel_shape", [2, 65], "65"),
    ("MaxBlurPool", "max_pads", [0, 2, 0, 0], "2"),
    ("MaxBlurPool", "max_pads", [-1, 0, 0, 0], "-1"),
    ("ConvBlurPool", "conv_pads", [1, -1, 1, 1], "-1"),
    ("Conv3x3", "transpose_output", 2, "2"),
    ("DeformConv", "mask_in_offset", 2, "2"),
    ("DeformConv", "strides", [1, -1], "-1"),
    ("DeformConv", "dilations", [0, 1], "0"),
    ("DeformConv", "pads", [0, 0, -1, 0], "-1"),
    ("DeformConv", "group", 0, "0"),
    ("DeformConv", "group", 3, "3"),
    ("DeformConv", "offset_group", 3, "3"),
    ("DeformConv", "offset_scale", float("inf"), "inf"),
    ("DeformConv", "offset_order", "hw", "hw"),
]


def defaults(op_type):
    return {"DeformConv": {"strides": [1, 1]}, "Conv3x3": {}}.get(op_type, {"kernel_shape": [3, 3]})


def feeds_for(op_type, **shapes):
    rng = np.random.default_rng(0)
    return {
        name: rng.standard_normal(shape, np.float32) for name, shape in (_SHAPES[op_type] | shapes).items()
    }


def shapeless_model(op_type, **attributes):
    names = list(_SHAPES[op_type])
    node = helper.make_node(
        op_type, names, ["Y"], "layer", domain=opset.DOMAIN, **defaults(op_type) | attributes
    )
    *inputs, output = (helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in [*names, "Y"])
    imports = [helper.make_opsetid("", 19), helper.make_opsetid(opset.DOMAIN, 1)]
    return helper.make_model(
        helper.make_graph([node], "g", inputs, [output]), opset_imports=imports, ir_version=9
    )


def assert_names(error, op_type, name, *values):
    message = str(error.value).rpartition(f"{op_type}: ")[2]
    for word in (name, *values):
        assert re.search(rf"(?<![\w.])({word})(?!\w)", message), str(error.value)


@pytest.mark.parametrize(("op_type", "name", "shape", "numbers"), _WRONG_SHAPES)
def test_wrong_shape(op_type, name, shape, numbers):
    good, bad = feeds_for(op_type), feeds_for(op_type, **{name: shape})
    model = shapeless_model(op_type)
    with pytest.raises(OnnxShiftError) as error:
        reference.FUNCTIONS[op_type](*bad.values(), **defaults(op_type))
    assert_names(error, op_type, name, *numbers)

    kernel = session(model, library=True)
    with pytest.raises(Exception, match=op_type) as error:
        kernel.run(None, bad)
    assert_names(error, op_type, name, *numbers)
    expected = reference.FUNCTIONS[op_type](*good.values(), **defaults(op_type))
    np.testing.assert_allclose(kernel.run(None, good)[0], expected, atol=1e-4)

    # A body cannot word a message, but it must not misread the input.
    body = session(opset.attach(model))
    np.testing.assert_allclose(body.run(None, good)[0], expected, atol=1e-4)
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        body.run(None, bad)

    for value, array in zip(model.graph.input, bad.values(), strict=True):
        value.type.CopyFrom(helper.make_tensor_type_proto(TensorProto.FLOAT, array.shape))
    with pytest.raises(OnnxShiftError, match="node 'layer'") as error:
        opset.attach(model)
    assert_names(error, op_type, name, *numbers)


@pytest.mark.parametrize(("op_type", "name", "value", "shown"), _WRONG_ATTRIBUTES)
def test_wrong_attribute(op_type, name, value, shown):
    feeds = feeds_for(op_type)
    with pytest.raises(OnnxShiftError) as error:
        reference.FUNCTIONS[op_type](*feeds.values(), **defaults(op_type) | {name: value})
    assert_names(error, op_type, name, shown)
    with pytest.raises(Exception, match=op_type) as error:
        run(shapeless_model(op_type, **{name: value}), feeds, library=True)
    assert_names(error, op_type, name, shown)


@pytest.mark.parametrize(
    ("inputs", "attributes", "message"),
    [
        ([np.ones((1, 1, 4), np.int32)], {}, "X to be float32, float16 or float64, got int32"),
        ([np.ones((1, 1, 4)), np.ones(1, np.float32)], {}, "scale to be float64, like X, got float32"),
        ([None], {}, "X to be a tensor, got None"),
        ([np.ones((1, 1, 4))], {"kernel_shape": None}, r"kernel_shape to be 1, 2 or 3 values, got \[\]"),
        ([np.ones((1, 1, 4))], {"strides": 2}, "strides to be a list of integers, got 2"),
        ([np.ones((1, 1, 4))], {"strides": [1.5]}, "strides to be a list of integers"),
        ([np.ones((1, 1, 4))], {"stride": [2]}, "attributes to be among .* got 'stride'"),
    ],
)
def test_wrong_python_arguments(inputs, attributes, message):
    with pytest.raises(OnnxShiftError, match=message):
        reference.blur_pool(*inputs, **{"kernel_shape": [3]} | attributes)


@each(one_variant_of_each(table())[::4])
@pytest.mark.parametrize("dims", ["static", "named", "unnamed", "unknown rank"])
def test_a_later_shape_node_is_right(case, dims):
    model = case.model(dynamic=dims != "static")
    for value in model.graph.input:
        if dims == "unknown rank":
            value.type.tensor_type.ClearField("shape")
        for dim in value.type.tensor_type.shape.dim if dims == "unnamed" else ():
            dim.Clear()
    model.graph.node.append(helper.make_node("Shape", ["Y"], ["shape"]))
    model.graph.output[0].type.tensor_type.ClearField("shape")
    model.graph.output.append(helper.make_tensor_value_info("shape", TensorProto.INT64, None))
    running = session(model, library=True)
    y, shape = running.run(None, case.feeds())
    assert_right(case, y)
    assert tuple(shape) == y.shape
    if dims == "static" and RUNTIME_VERSION > (1, 23):
        assert tuple(running.get_outputs()[0].shape) == y.shape
