"""`antialias` on real architectures equals the same surgery done in PyTorch, and cures a pretrained one."""

import copy
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxshift
from onnxshift import analysis
from onnxshift.measure.error import relative_error

torch = pytest.importorskip("torch")
torchvision = pytest.importorskip("torchvision")
nn, F = torch.nn, torch.nn.functional


class Blur(nn.Module):
    def __init__(self, taps):
        super().__init__()
        line = torch.tensor(np.polynomial.polynomial.polypow([0.5, 0.5], taps - 1), dtype=torch.float32)
        self.filter, self.pads = torch.outer(line, line), [(taps - 1) // 2, taps // 2] * 2

    def forward(self, x):
        filters = self.filter.expand(x.shape[1], 1, -1, -1)
        return F.conv2d(F.pad(x, self.pads, "reflect"), filters, stride=2, groups=x.shape[1])


def resnet_surgery(net, taps):
    net.maxpool = nn.Sequential(nn.MaxPool2d(3, 1, 1), Blur(taps))
    for block in (net.layer2[0], net.layer3[0], net.layer4[0]):
        strided, following = ("conv1", "conv2") if block.conv1.stride == (2, 2) else ("conv2", "conv3")
        getattr(block, strided).stride = block.downsample[0].stride = (1, 1)
        setattr(block, following, nn.Sequential(Blur(taps), getattr(block, following)))
        block.downsample = nn.Sequential(Blur(taps), block.downsample)


def vgg_surgery(net, taps):
    for index, layer in enumerate(net):
        if isinstance(layer, nn.MaxPool2d):
            net[index] = nn.Sequential(nn.MaxPool2d(2, 1), Blur(taps))


def densenet_surgery(net, taps):
    net.pool0 = nn.Sequential(nn.MaxPool2d(3, 1, 1), Blur(taps))
    for transition in (net.transition1, net.transition2, net.transition3):
        transition.pool = Blur(taps)


def mobilenet_surgery(net, taps):
    for unit in list(net[1:].modules()):
        if isinstance(unit, torchvision.ops.Conv2dNormActivation) and unit[0].stride == (2, 2):
            unit[0].stride = (1, 1)
            unit.append(Blur(taps))


NETWORKS = {
    "resnet50": (
        lambda: torchvision.models.ResNet(
            torchvision.models.resnet.Bottleneck, [1] * 4, 10, width_per_group=8
        ),
        resnet_surgery,
    ),
    "vgg": (lambda: torchvision.models.vgg.make_layers([8, "M", 16, "M", 16, 16, "M"], True), vgg_surgery),
    "densenet": (lambda: torchvision.models.DenseNet(8, (2, 2, 2, 2), 16).features, densenet_surgery),
    "mobilenet_v2": (lambda: torchvision.models.MobileNetV2(width_mult=0.25).features, mobilenet_surgery),
}


def export(net, path, size):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        dynamic = {"input": {0: "batch", 2: "height", 3: "width"}}
        example = (torch.zeros(1, 3, size, size),)
        torch.onnx.export(net, example, path, input_names=["input"], dynamic_axes=dynamic, dynamo=False)
    return path


def assert_equals_surgery(changed, net, surgery, taps, size):
    surgery(operated := copy.deepcopy(net), taps)
    x = torch.randn(2, 3, size, size, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        expected, original = operated(x).numpy(), net(x).numpy()
    (got,) = onnxshift.InferenceSession(changed.SerializeToString()).run(None, {"input": x.numpy()})
    assert relative_error(got, expected) < 1e-4 < 0.01 < relative_error(original, expected)


@pytest.mark.parametrize(
    ("name", "taps"), [("resnet50", 5), ("vgg", 4), ("densenet", 3), ("mobilenet_v2", 3)]
)
def test_equals_the_surgery_in_pytorch(tmp_path, name, taps):
    torch.manual_seed(0)
    build, surgery = NETWORKS[name]
    net = build()
    for module in net.modules():  # With their initial statistics, deep networks fade to a constant.
        module.momentum = 1.0
    net(torch.randn(4, 3, 96, 96))
    path = export(net.eval(), tmp_path / "net.onnx", 96)
    changed = onnxshift.antialias(path, taps)
    onnx.checker.check_model(changed, full_check=True)
    assert_equals_surgery(changed, net, surgery, taps, 96)

    odd = torch.randn(1, 3, 101, 87)
    (got,) = onnxshift.InferenceSession(changed.SerializeToString()).run(None, {"input": odd.numpy()})
    assert got.shape == net(odd).shape


def test_pretrained_resnet18_jitters_less(tmp_path):
    timm, matplotlib = pytest.importorskip("timm"), pytest.importorskip("matplotlib")
    try:
        net = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    except (OSError, RuntimeError) as error:
        pytest.skip(f"the weights cannot be downloaded: {error}")
    path = export(net, tmp_path / "resnet18.onnx", 224)
    changed = onnxshift.antialias(path)
    assert_equals_surgery(changed, net, resnet_surgery, 3, 224)
    photo = Path(matplotlib.get_data_path(), "sample_data", "grace_hopper.jpg")
    before, after = (analysis.shift(model, photo, max_shift=16).jitter for model in (path, changed))
    assert after <= 0.7 * before
