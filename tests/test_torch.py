"""PyTorch models export to our ops, and keep torch's results at other batches and sizes."""

import onnx
import pytest

import onnxshift
from onnxshift.measure.error import relative_error
from tests.forms import run
from tests.rewriting import our_ops

torch = pytest.importorskip("torch")
torchvision = pytest.importorskip("torchvision")
nn = torch.nn
pytestmark = pytest.mark.filterwarnings("ignore")


class Deformable(nn.Module):
    def __init__(self, modulated):
        super().__init__()
        geometry = {"kernel_size": (3, 2), "stride": (2, 1), "padding": (2, 0), "dilation": (1, 2)}
        self.offset = nn.Conv2d(4, 24, **geometry)
        self.mask = nn.Conv2d(4, 12, **geometry) if modulated else None
        self.conv = torchvision.ops.DeformConv2d(4, 4, groups=2, bias=modulated, **geometry)

    def forward(self, x):
        return self.conv(x, 3 * self.offset(x), self.mask and self.mask(x).sigmoid())


@pytest.fixture
def network():
    torch.manual_seed(0)
    norm = nn.BatchNorm2d(4)
    norm.running_mean.normal_()
    return nn.Sequential(Deformable(True), norm, nn.ReLU(), Deformable(False))


def assert_matches(model, module, *shapes, **settings):
    for shape in shapes:
        x = torch.randn(shape)
        got = run(model, {model.graph.input[0].name: x.numpy()}, **settings)
        assert relative_error(got, module.eval()(x).detach().numpy()) < 1e-5


def dims(value):
    return [dim.dim_param or dim.dim_value for dim in value.type.tensor_type.shape.dim]


def test_export_is_dynamic_portable_and_in_eval_mode(network, tmp_path):
    network[3].eval()
    model = onnxshift.torch.export(network, torch.randn(1, 4, 12, 12), tmp_path / "net.onnx")
    assert network[1].training and not network[3].training
    assert onnx.load(tmp_path / "net.onnx") == model
    onnx.checker.check_model(model, full_check=True)
    assert dims(model.graph.input[0]) == ["batch", 4, "height", "width"]
    assert our_ops(model) == ["DeformConv"] * 2
    assert not {"BatchNormalization", "Relu"} & {node.op_type for node in model.graph.node}
    for library in (False, True):
        assert_matches(model, network, (1, 4, 12, 12), (3, 4, 9, 14), library=library)


def test_blur_modules_of_timm_and_kornia():
    timm, kornia = pytest.importorskip("timm.layers"), pytest.importorskip("kornia.filters")
    blurs = [
        timm.BlurPool2d(3),
        timm.BlurPool2d(filt_size=5, stride=1, pad_mode="constant"),
        timm.BlurPool2d(3, stride=1, pad_mode="circular"),
        kornia.BlurPool2D(4),
        kornia.MaxBlurPool2D(3),
    ]
    network = nn.Sequential(*blurs)
    model = onnxshift.torch.export(network, (torch.randn(2, 3, 32, 32),), input_names=["image"])
    assert [node.op_type for node in model.graph.node] == ["BlurPool"] * 4 + ["MaxBlurPool"]
    assert_matches(model, network, (1, 3, 41, 26), library=True)


def test_offsets_as_inputs_get_their_own_axes():
    layer = torchvision.ops.DeformConv2d(2, 3, 3, stride=2)
    example = torch.randn(2, 2, 9, 9), torch.randn(2, 18, 4, 4)
    model = onnxshift.torch.export(layer, example, kwargs={"mask": torch.rand(2, 9, 4, 4)})
    inputs = {
        "input": torch.randn(3, 2, 7, 12),
        "offset": torch.randn(3, 18, 3, 5),
        "mask": torch.rand(3, 9, 3, 5),
    }
    got = run(model, {name: x.numpy() for name, x in inputs.items()}, library=True)
    assert relative_error(got, layer(**inputs).detach().numpy()) < 1e-5


@pytest.mark.parametrize(
    ("options", "expected"),
    [({"dynamic": False}, [2, 4, 8, 9]), ({"dynamic_shapes": ({0: "n"},)}, ["n", 4, 8, 9])],
)
def test_the_caller_chooses_the_dynamic_axes(options, expected):
    model = onnxshift.torch.export(Deformable(False), torch.randn(2, 4, 8, 9), **options)
    assert dims(model.graph.input[0]) == expected


def test_a_size_that_the_model_fixes_stays_static():
    class Branching(nn.Module):
        def forward(self, x):
            return x / int(x.shape[2]) if x.shape[0] == 1 else x

    model = onnxshift.torch.export(Branching(), torch.randn(1, 4, 6, 5))
    assert dims(model.graph.input[0]) == [1, 4, 6, "width"]


def test_filters_that_are_inputs_keep_their_shape():
    class Functional(nn.Module):
        def forward(self, x, offset, weight):
            return torchvision.ops.deform_conv2d(x, offset, weight, padding=1)

    def inputs(batch, *size):
        shapes = {"x": (batch, 4, *size), "offset": (batch, 36, *size), "weight": (6, 2, 3, 3)}
        return {name: torch.randn(shape) for name, shape in shapes.items()}

    model = onnxshift.torch.export(Functional(), tuple(inputs(1, 8, 8).values()))
    assert dims(model.graph.input[2]) == [6, 2, 3, 3]
    other = inputs(3, 7, 9)
    got = run(model, {name: tensor.numpy() for name, tensor in other.items()})
    assert relative_error(got, Functional()(**other).numpy()) < 1e-5


def test_export_points_the_legacy_exporter_to_register():
    with pytest.raises(onnxshift.OnnxShiftError, match="register"):
        onnxshift.torch.export(nn.ReLU(), torch.zeros(2), dynamo=False)


@pytest.mark.parametrize(("dynamo", "version"), [(True, 18), (False, 11), (False, 20)])
def test_registration_for_torchs_own_exporters(network, tmp_path, dynamo, version):
    onnxshift.torch.register()
    axes = {0: "n", 2: "h", 3: "w"}
    options = {"dynamic_axes": {"x": axes}}
    if dynamo:
        options = {"dynamic_shapes": (axes,), "custom_translation_table": onnxshift.torch.translation_table()}
    path = tmp_path / "net.onnx"
    example = (torch.randn(2, 4, 12, 11),)
    torch.onnx.export(
        network.eval(), example, path, dynamo=dynamo, opset_version=version, input_names=["x"], **options
    )
    exported = onnx.load(path)
    assert our_ops(exported) == ["DeformConv"] * 2
    assert dims(exported.graph.output[0])[1] == 4
    assert_matches(exported, network, (3, 4, 9, 14), library=True)
    assert_matches(onnxshift.optimize(path), network, (1, 4, 10, 13))
