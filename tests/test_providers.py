"""A session's graph suits the providers that really start. The graphs for other providers run on the CPU."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import onnxshift
from onnxshift import models
from onnxshift.session import inference, providers
from onnxshift.session.providers import target_of
from onnxshift.session.runtime import CPU, CUDA, HAS_DEFORM_CONV, StockSession
from tests.rewriting import loaded, our_ops, stock

TENSORRT, OTHER = "TensorrtExecutionProvider", "DmlExecutionProvider"
NETWORK = models.resnet((1, 3, 40, 33), 10, width=16, classes=5, deformable=True)
STANDARD = "DeformConv" if HAS_DEFORM_CONV else "GridSample"


@pytest.fixture(autouse=True)
def cuda_build(monkeypatch):
    monkeypatch.setattr(providers, "build_info", lambda: {"cuda": "sm_90"})


def graph_for(model, *names, **cuda_options):
    target = target_of({name: cuda_options if name == CUDA else {} for name in (*names, CPU)})
    result, _ = loaded(model, target)
    assert_same(stock(onnxshift.opset.attach(result)), model)
    return result


def assert_same(session, model=NETWORK):
    feeds = models.example_inputs(model)
    expected = stock(onnxshift.lower(model, deform_conv=False)).run(None, feeds)
    np.testing.assert_allclose(session.run(None, feeds), expected, atol=1e-4)


def standard_ops(model):
    return {node.op_type for node in model.graph.node if node.domain == ""}


def test_cuda_gets_our_kernels():
    assert set(our_ops(graph_for(NETWORK, CUDA))) == {"BlurPool", "MaxBlurPool", "DeformConv"}


@pytest.mark.parametrize("activation", ["none", "relu", "leaky_relu", "clip"])
def test_cuda_runs_conv_blur_pool_as_conv_and_blur(activation):
    model = models.conv_blur_pool((1, 16, 9, 8), fused=True, activation=activation, alpha=0.1, beta=0.7)
    assert our_ops(graph_for(model, CUDA)) == ["BlurPool"]


def test_prefer_nhwc_gets_our_nodes_channels_last():
    ours = [node for node in graph_for(NETWORK, CUDA, prefer_nhwc="1").graph.node if node.domain]
    assert {onnx.helper.get_node_attr_value(node, "channels_last") for node in ours} == {1}


def test_tensorrt_gets_the_standard_deform_conv_and_leaves_us_what_has_no_such_form():
    result = graph_for(NETWORK, TENSORRT, CUDA)
    assert not our_ops(result)
    assert STANDARD in standard_ops(result)
    pool = models.deform_roi_pool((1, 4, 9, 8), boxes=3, fused=True)
    assert our_ops(graph_for(pool, TENSORRT, CUDA)) == ["DeformRoIPool"]
    assert not our_ops(graph_for(pool, TENSORRT))


def test_any_other_provider_gets_common_ops(monkeypatch):
    assert "GridSample" in standard_ops(graph_for(NETWORK, OTHER))
    blurred = models.resnet((1, 3, 40, 33), 10, width=16, classes=5)
    assert graph_for(blurred, OTHER) == blurred
    monkeypatch.setattr(providers, "build_info", lambda: {"cuda": None})
    assert STANDARD in standard_ops(graph_for(NETWORK, CUDA))


@pytest.fixture
def machine(monkeypatch):
    """Offers TensorRT and CUDA. Those named in `starts` seem to start, and each loaded model is kept."""
    state, create = {"starts": [], "loaded": [], "fault": None}, StockSession.__init__

    def fake(self, source, options=None, wanted=None, *_, **keywords):
        names = [each[0] if isinstance(each, tuple) else each for each in wanted or ()]
        self.started = [*(name for name in names if name in state["starts"]), CPU]
        if isinstance(self, onnxshift.InferenceSession):
            state["source"] = source
            state["loaded"].append(
                onnx.load(source) if isinstance(source, str) else onnx.load_from_string(source)
            )
            if state["fault"] and our_ops(state["loaded"][-1]):
                raise onnxruntime.capi.onnxruntime_pybind11_state.Fail(state["fault"])
        create(self, source, options, [CPU], **keywords)

    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [TENSORRT, CUDA, CPU])
    monkeypatch.setattr(StockSession, "__init__", fake)
    monkeypatch.setattr(StockSession, "get_providers", lambda self: self.started)
    return state


@pytest.mark.parametrize("starts", [[], [CUDA], [TENSORRT, CUDA]])
def test_the_providers_that_start_decide(machine, starts):
    machine["starts"] = starts
    session = onnxshift.InferenceSession(NETWORK.SerializeToString(), providers=[TENSORRT, CUDA, CPU])
    assert session.report.tuned == (not starts)
    assert any(node.domain for node in machine["loaded"][-1].graph.node) == (TENSORRT not in starts)
    assert len(machine["loaded"]) == 1 + (TENSORRT not in starts)
    assert_same(session)


def test_kernels_that_fail_their_self_check_give_way_to_standard_ops(machine):
    machine.update(starts=[CUDA], fault=f"BlurPool {inference._SELF_CHECK}: no kernel image")
    with pytest.warns(RuntimeWarning, match="no kernel image") as caught:
        session = onnxshift.InferenceSession(NETWORK.SerializeToString(), providers=[CUDA])
    assert len(caught) == 1
    assert "no kernel image" in session.report.notes[0]
    assert STANDARD in standard_ops(machine["loaded"][-1])
    assert_same(session)


@pytest.mark.skipif(not hasattr(onnxruntime, "get_ep_devices"), reason="this runtime has no such options")
@pytest.mark.parametrize("way", ["devices", "policy"])
def test_the_cpu_through_the_options_gets_our_kernels(way, tmp_path):
    options = onnxruntime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    if way == "devices":
        options.add_provider_for_devices([d for d in onnxruntime.get_ep_devices() if d.ep_name == CPU], {})
    else:
        options.set_provider_selection_policy(onnxruntime.OrtExecutionProviderDevicePolicy.PREFER_CPU)
    session = onnxshift.InferenceSession(NETWORK.SerializeToString(), options)
    assert session.report.tuned
    assert_same(session)
    profile = Path(session.end_profiling())
    assert list(tmp_path.iterdir()) == [profile]
    assert "MaxBlurPool" in {event["args"].get("op_name") for event in json.loads(profile.read_text())}


def test_a_provider_that_names_its_cache_after_the_file_sees_that_name(machine, tmp_path):
    machine["starts"] = [TENSORRT]
    onnx.save(NETWORK, tmp_path / "first.onnx")
    assert_same(onnxshift.InferenceSession(tmp_path / "first.onnx", providers=[TENSORRT]))
    assert Path(machine["source"]).name == "first.onnx"
    assert not Path(machine["source"]).exists()
