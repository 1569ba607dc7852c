"""Each builder gives valid, seeded models whose two forms agree."""

import numpy as np
import onnx
import pytest

from onnxshift import OnnxShiftError, lower, models, opset
from onnxshift.measure.error import relative_error
from tests.forms import run, session

SMALL = {
    "blur_pool": {"shape": (2, 5, 13, 12), "size": 4, "border": "wrap"},
    "max_blur_pool": {"shape": (2, 5, 13)},
    "conv_blur_pool": {"shape": (1, 5, 13, 12), "filters": 7},
    "conv3x3": {"shape": (1, 13, 12, 5), "filters": 7, "channels_last": 1, "transpose_output": 1},
    "deform_conv": {"shape": (2, 9, 8, 6), "filters": 4, "group": 2, "dilations": [2, 1], "channels_last": 1},
    "blur_upsample": {"shape": (2, 5, 7, 6), "size": 5},
    "alias_free_activation": {"shape": (2, 5, 13)},
    "deform_roi_pool": {"shape": (2, 5, 13, 12), "boxes": 6},
    "deform_ps_roi_pool": {"shape": (2, 18, 13, 12), "boxes": 6, "size": 3},
    "deformable_attention": {"shape": (2, 12, 7, 6), "levels": 2, "heads": 3},
    "tensorflow_block": {"shape": (1, 13, 12, 5), "size": 5},
    "deformable_block": {"shape": (1, 8, 13, 12), "filters": 6, "stride": 2, "modulated": False},
    "per_channel_block": {"shape": (1, 5, 13, 12), "filters": 6},
    "centernet_neck": {"shape": (1, 16, 13, 12), "filters": (8, 8)},
    "birefnet_pyramid": {"shape": (1, 8, 13, 12), "filters": 6},
    "resnet": {"shape": (1, 3, 64, 48), "depth": 50, "width": 8, "classes": 10, "deformable": True},
    "mobilenet_v2": {"shape": (1, 3, 64, 48), "classes": 10},
}


def count(model, op_type):
    return sum(node.op_type == op_type for node in model.graph.node)


@pytest.mark.parametrize("name", SMALL)
@pytest.mark.parametrize("dynamic", [False, True])
def test_both_forms_agree(name, dynamic):
    standard, fused = (getattr(models, name)(**SMALL[name], fused=f, dynamic=dynamic) for f in (False, True))
    for model in (standard, fused):
        onnx.checker.check_model(model, full_check=True)
    assert {node.domain for node in standard.graph.node} == {""}
    assert opset.DOMAIN in {node.domain for node in fused.graph.node}
    feeds = models.example_inputs(standard)
    if dynamic and len(feeds) == 1:
        x = feeds["input"]
        feeds["input"] = np.concatenate([np.concatenate([x, -x], axis=2)] * 2)
    if count(standard, "DeformConv"):  # Not every supported runtime has it.
        standard = lower(standard, deform_conv=False)
    y = run(fused, feeds, library=True)
    assert relative_error(y, run(standard, feeds)) < 1e-4
    assert 0.05 < y.std() < 5


def test_every_builder_is_tried():
    quantized = {
        f"quantized_{name}" for name in ("blur_pool", "conv_to_float", "deform_conv")
    }  # tried with their ops
    assert {*SMALL, *quantized, "EXAMPLE_ROUNDING", "example_inputs", "gather_form", "Feature", "Net"} == set(
        models.__all__
    )


@pytest.mark.parametrize("border", ["reflect", "edge", "wrap"])
def test_a_standard_blur_is_what_exporters_write(border):
    assert [node.op_type for node in models.blur_pool(border=border).graph.node] == ["Pad", "Conv"]


@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_types_and_seeds(dtype):
    def build(**options):
        return models.deformable_block((1, 4, 6, 5), 3, fused=True, dtype=dtype, **options)

    assert build() == build(seed=0) != build(seed=1)
    assert {tensor.data_type for tensor in build().graph.initializer} == {
        onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    }
    layer = models.deform_conv((1, 4, 6, 5), 3, fused=True, dtype=dtype)
    assert run(layer, models.example_inputs(layer), library=True).dtype == dtype


@pytest.mark.parametrize("depth", [18, 50])
@pytest.mark.parametrize("blur", [0, 3])
def test_resnets_are_laid_out_as_timm_lays_them_out(depth, blur):
    torch, timm = pytest.importorskip("torch"), pytest.importorskip("timm")
    with torch.device("meta"):
        original = timm.create_model(f"resnet{'blur' * bool(blur)}{depth}")
    convs = [module for module in original.modules() if isinstance(module, torch.nn.Conv2d)]
    model = models.resnet(depth=depth, blur=blur, fused=True)
    shapes = {tensor.name: tuple(tensor.dims) for tensor in model.graph.initializer}
    assert [
        (shapes[node.input[1]], tuple(onnx.helper.get_node_attr_value(node, "strides")))
        for node in model.graph.node
        if node.op_type == "Conv"
    ] == [(tuple(conv.weight.shape), conv.stride) for conv in convs]
    blurs = sum(isinstance(module, timm.layers.BlurPool2d) for module in original.modules())
    assert count(model, "BlurPool") + count(model, "MaxBlurPool") == blurs


def test_offsets_stay_near_two_pixels_at_any_depth():
    model = models.resnet((1, 3, 160, 160), 50, blur=0, deformable=True, width=16, fused=True)
    names = [node.input[2] for node in model.graph.node if node.op_type == "DeformConv"]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    offsets = session(model, library=True).run(names, models.example_inputs(model))
    assert len(offsets) == 13
    assert all(1 < offset.std() < 4 for offset in offsets)


def test_refusals():
    with pytest.raises(OnnxShiftError, match=r"depth among .* got 19"):
        models.resnet(depth=19)
    with pytest.raises(OnnxShiftError, match="got 'stride'"):
        models.blur_pool(stride=2)
    with pytest.raises(OnnxShiftError, match=r"a model from onnxshift\.models"):
        models.example_inputs(onnx.ModelProto())
