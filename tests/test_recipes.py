"""Runs each recipe of docs/recipes.md on a small stand-in for its model, and checks what it made."""

import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

import onnxshift
from onnxshift import cli, models
from onnxshift.measure.error import relative_error
from tests import forms
from tests.rewriting import our_ops
from tests.test_docs import RECIPES, steps


@pytest.fixture
def follow(tmp_path, monkeypatch):
    """Runs the section of this title with these names defined, and returns the names after it."""
    monkeypatch.chdir(tmp_path)

    def follow(title, **names):
        for step in steps(RECIPES.read_text().partition(f"\n## {title}\n")[2].partition("\n## ")[0]):
            if isinstance(step, str):
                exec(step, names)
                continue
            monkeypatch.setattr(sys, "argv", step)
            with pytest.raises(SystemExit) as ending:
                cli.main()
            assert not ending.value.code
        return names

    yield follow
    onnxshift.unpatch()


def small_network(side):
    """An image's mask, from one deformable layer on a small map."""
    net = models.Net("stand_in")
    x = net.deform_block(net.conv(net.input("input", (1, 3, side, side)), 8, 1, 32), 8)
    return net.finish(net.conv(x, 1))


def test_rembg(follow, tmp_path, monkeypatch):
    pytest.importorskip("rembg", "2.0.86")
    monkeypatch.setenv("REMBG_HOME", str(tmp_path))
    monkeypatch.delenv("U2NET_HOME", raising=False)
    path = tmp_path / "models" / "birefnet-general" / "birefnet-general.onnx"
    path.parent.mkdir(parents=True)
    onnx.save(models.gather_form(small_network(1024)), path)
    monkeypatch.setattr("pooch.retrieve", lambda *_, **__: pytest.fail("rembg ignored the local file"))
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (90, 120, 3), np.uint8)).save("photo.jpg")
    session = follow("rembg")["session"]
    assert [fusion.op_type for fusion in session.inner_session.report.fused] == ["DeformConv"]
    cutout = np.asarray(Image.open("cutout.png"))
    assert cutout.shape == (90, 120, 4) and cutout[..., 3].std() > 10


def test_exporting_birefnet(follow):
    torch, torchvision = pytest.importorskip("torch"), pytest.importorskip("torchvision")

    class StandIn(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.stem, self.regular = torch.nn.Conv2d(3, 8, 1, 64), torch.nn.Conv2d(8, 1, 3, bias=False)
            self.offset, self.modulator = (torch.nn.Conv2d(8, count, 3, padding=1) for count in (18, 9))

        def forward(self, image):
            x = self.stem(image)
            mask = 2 * torch.sigmoid(self.modulator(x))
            return [
                x,
                torchvision.ops.deform_conv2d(x, self.offset(x), self.regular.weight, padding=1, mask=mask),
            ]

    torch.manual_seed(0)
    names = follow("Exporting BiRefNet", birefnet=StandIn())
    assert our_ops(onnx.load("birefnet.onnx")) == ["DeformConv"]
    assert relative_error(names["logits"], names["birefnet"](names["image"])[-1].detach().numpy()) < 1e-5


def test_a_centernet_file(follow):
    standard, custom = small_network(512), small_network(512)
    (layer,) = (node for node in custom.graph.node if node.op_type == "DeformConv")
    x, w, offset, bias, mask = layer.input
    settings = {"stride": [1, 1], "padding": [1, 1], "dilation": [1, 1], "deformable_groups": 1}
    layer.CopyFrom(onnx.helper.make_node("DCNv2", [x, offset, mask, w, bias], layer.output, **settings))
    Path("centernet.onnx").write_bytes(custom.SerializeToString())
    session, feeds = follow("A CenterNet file")["session"], models.example_inputs(standard)
    expected = forms.run(onnxshift.lower(standard, deform_conv=False), feeds)
    results = session.run(None, feeds)[0], forms.run("served.onnx", feeds, library=True)
    assert max(relative_error(result, expected) for result in results) < 1e-5
    assert {node.domain for node in onnx.load("standard.onnx").graph.node} == {""}


@pytest.mark.filterwarnings("ignore")
def test_a_detr_from_transformers(follow):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    from models.exporting import randomize
    from models.from_transformers import detector

    torch.manual_seed(0)
    backbone = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8] * 4, depths=[1] * 4, layer_type="basic", out_indices=[2, 3, 4]
    )
    sizes = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 2, "num_queries": 7}
    images = torch.randn(2, 3, 320, 320)
    network = randomize(detector("deformable_detr", backbone_config=backbone, **sizes), images)
    session = follow("A DETR from transformers", detr=network.network)["session"]
    assert [fusion.op_type for fusion in session.report.fused] == ["DeformAttention"] * 3
    for ours, theirs in zip(session.run(None, {"image": images.numpy()}), network(images), strict=True):
        np.testing.assert_allclose(ours, theirs.detach(), atol=1e-4)
