"""`onnxshift.InferenceSession` stands in for the runtime's own."""

import concurrent.futures
import json
import multiprocessing
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import onnxshift
from onnxshift import _session_model, models
from onnxshift._measure.error import relative_error
from onnxshift._screen import may_hold_ours
from onnxshift._session_options import DATA_FOLDER
from tests.rewriting import STOCK_HAS_DEFORM_CONV, binomial, build, noise, our_ops, stock

EXPORTS = Path(__file__).parent / "data" / "exports"
NETWORK = EXPORTS / "timm_resnetblur18_narrow__legacy_dyn.onnx"
CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
FEEDS = {"x": noise(1, 16, 14, 15).astype(np.float32)}


def error_of(session, path=NETWORK):
    sample = np.load(path.with_suffix(".npz"))
    feeds = {value.name: sample[f"in:{value.name}"] for value in session.get_inputs()}
    return relative_error(session.run(None, feeds), [sample[f"out:{y.name}"] for y in session.get_outputs()])


def error_in_worker(path):
    return error_of(onnxshift.InferenceSession(path))


@pytest.mark.parametrize("form", [str, Path, Path.read_bytes])
def test_runs_our_kernels_also_after_set_providers(form, tmp_path):
    options = onnxruntime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    session = onnxshift.InferenceSession(form(NETWORK), options, onnxruntime.get_available_providers()[-2:])
    assert isinstance(session, onnxruntime.InferenceSession)
    session.set_providers([CPU])
    assert error_of(session) < 2e-5
    events = json.loads(Path(session.end_profiling()).read_text())
    assert "MaxBlurPool" in {event["args"].get("op_name") for event in events}


@pytest.mark.parametrize("path", sorted(EXPORTS.glob("[kt]*_dyn.onnx")), ids=lambda path: path.stem)
def test_describes_the_model_as_stock_does(path):
    if "dcn" in path.name and not STOCK_HAS_DEFORM_CONV:
        pytest.skip("this runtime has no DeformConv to compare with")

    def describe(session):
        meta = session.get_modelmeta()
        values = [(v.name, v.type, v.shape) for v in session.get_inputs() + session.get_outputs()]
        return values, [getattr(meta, name) for name in dir(meta) if not name.startswith("_")]

    assert describe(onnxshift.InferenceSession(path)) == describe(onnxruntime.InferenceSession(path))


def test_one_options_object_serves_many_sessions():
    options = onnxshift.register(onnxruntime.SessionOptions())
    sessions = [onnxshift.InferenceSession(NETWORK, options) for _ in range(2)]
    sessions.append(onnxruntime.InferenceSession(NETWORK, options))
    assert max(map(error_of, sessions)) < 2e-5


def block(**changes):
    """Conv, blur and MatMul, whose weights are all large enough to be saved as external data."""
    body = """a = Conv<pads=[1,1,1,1]>(x, k) t = Pad<mode="edge">(a, p) b = Conv<group=32>(t, w)
              c = Conv<pads=[1,1,1,1]>(b, q) y = MatMul(c, u)"""
    weights = {
        "k": noise(32, 16, 3, 3),
        "w": binomial(32, 3, 3),
        "q": noise(16, 32, 3, 3),
        "u": noise(15, 20),
    }
    return build(body, FEEDS["x"].shape, p=[0, 0, 1, 1] * 2, **weights | changes)


@pytest.mark.parametrize("name", ["k", "w", "q", "u"])
@pytest.mark.parametrize("external", [False, True])
def test_weights_that_the_options_replace(name, external, tmp_path):
    model = block()
    (shape,) = (tensor.dims for tensor in model.graph.initializer if tensor.name == name)
    weight = np.random.default_rng(1).standard_normal(tuple(shape), np.float32)
    value, options = onnxruntime.OrtValue.ortvalue_from_numpy(weight), onnxruntime.SessionOptions()
    if external:
        options.add_external_initializers([name], [value])
    else:
        options.add_initializer(name, value)
        # The runtime's blocked layout would take the filters from the file.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=external)
    session = onnxshift.InferenceSession(tmp_path / "m.onnx", options)
    assert relative_error(session.run(None, FEEDS), stock(block(**{name: weight})).run(None, FEEDS)) < 1e-5
    assert not session.get_overridable_initializers()


@pytest.mark.parametrize("from_bytes", [False, True])
def test_a_large_model_outlives_its_temporary_files(from_bytes, tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    monkeypatch.setattr(_session_model, "_LARGE_BYTES", 0)
    onnx.save(block(), path := tmp_path / "m.onnx", save_as_external_data=True, location="model.data")
    options = onnxruntime.SessionOptions()
    if from_bytes:
        options.add_session_config_entry(DATA_FOLDER, str(tmp_path))
    session = onnxshift.InferenceSession(path.read_bytes() if from_bytes else path, options)
    assert not list(scratch.glob("onnxshift*"))
    assert relative_error(session.run(None, FEEDS), stock(block()).run(None, FEEDS)) < 1e-5


def test_io_binding_free_dimensions_and_one_profile(tmp_path):
    model, options = block(), onnxruntime.SessionOptions()
    model.graph.input[0].type.tensor_type.shape.dim[2].dim_param = "height"
    options.add_free_dimension_override_by_name("height", 14)
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    session = onnxshift.InferenceSession(model.SerializeToString(), options)
    assert session.get_inputs()[0].shape == list(FEEDS["x"].shape)
    binding = session.io_binding()
    binding.bind_cpu_input("x", FEEDS["x"])
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    assert relative_error(binding.copy_outputs_to_cpu(), stock(model).run(None, FEEDS)) < 1e-5
    assert [Path(session.end_profiling())] == list(tmp_path.iterdir())


def test_worker_process():
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert pool.submit(error_in_worker, NETWORK).result() < 2e-5


def test_the_saved_optimized_model_runs_without_the_library(tmp_path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "saved.onnx")
    assert error_of(onnxshift.InferenceSession(NETWORK, options)) < 2e-5
    assert our_ops(onnx.load(tmp_path / "saved.onnx"))
    assert error_of(onnxruntime.InferenceSession(tmp_path / "saved.onnx")) < 2e-5


def test_a_file_that_stock_saved_after_the_library_was_loaded(tmp_path):
    onnxshift.InferenceSession(NETWORK)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = saved = str(tmp_path / "saved.onnx")
    onnxruntime.InferenceSession(NETWORK, options)
    assert error_of(onnxshift.InferenceSession(saved)) < 2e-5
    assert "MaxBlurPool" in our_ops(optimized := onnxshift.optimize(saved))
    assert error_of(stock(optimized)) < 2e-5


def test_ort_format(tmp_path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "saved.ort")
    with pytest.warns(UserWarning, match="only with the library"):
        onnxshift.InferenceSession(NETWORK, options)
    assert error_of(onnxshift.InferenceSession(tmp_path / "saved.ort")) < 2e-5


def test_a_bad_file_is_named_and_nothing_is_printed(tmp_path, capsys):
    (tmp_path / "pointer.onnx").write_text("version https://git-lfs.github.com/spec/v1\n")
    for name, cause in (("pointer.onnx", "Git LFS"), ("missing.onnx", "No such file")):
        with pytest.raises(onnxshift.OnnxShiftError, match=f"{name}.*{cause}"):
            onnxshift.InferenceSession(tmp_path / name)
    assert not capsys.readouterr().out


def test_imports_only_what_the_model_needs(tmp_path):
    onnx.save(build("y = Conv<group=4>(x, w)", w=noise(4, 1, 3, 3)), tmp_path / "learned.onnx")
    script = """import sys, onnxshift
for path in sys.argv[1:]:
    onnxshift.InferenceSession(path)
    print("onnx_ir" in sys.modules, "onnxscript" in sys.modules)"""
    command = [sys.executable, "-c", script, tmp_path / "learned.onnx", NETWORK]
    assert subprocess.check_output(command, text=True).splitlines() == ["False False", "True False"]


def test_the_screen_passes_over_only_whole_files_with_nothing_of_ours():
    for line in (EXPORTS / "INDEX.tsv").read_text().splitlines():
        name, _, expect = line.split()
        assert expect != "fused" or may_hold_ours(str(EXPORTS / f"{name}.onnx")), name
    content = build("y = Conv<group=4>(x, w)", w=noise(4, 1, 3, 3)).SerializeToString()
    assert not may_hold_ours(content)
    assert all(may_hold_ours(content[:size]) for size in range(0, len(content) - 20, 7))
    branch = "() => (float[?,?,?,?] r) { r = Conv<group=4>(x, w) }"
    nested = build(f"y = If(flag)<then_branch=a {branch}, else_branch=b {branch}>", inputs=", bool flag")
    assert may_hold_ours(nested.SerializeToString())


@pytest.fixture
def loaded_on_cuda(monkeypatch):
    """The model that a CUDA session would load. It then runs on the CPU, through the function bodies."""
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CUDA, CPU])

    def load(source, cuda):
        monkeypatch.setattr(_session_model, "build_info", lambda: {"cuda": cuda})
        with _session_model.session_model(source, onnxruntime.SessionOptions(), [(CUDA, {}), CPU]) as content:
            return onnx.load_from_string(content)

    return load


def test_a_provider_without_our_kernels_gets_standard_ops(loaded_on_cuda):
    assert loaded_on_cuda(NETWORK.read_bytes(), None) == onnx.load(NETWORK)
    path = EXPORTS / "synthetic_mmdeploy_mdcn_bias.onnx"
    lowered = loaded_on_cuda(path.read_bytes(), None)
    assert {node.domain for node in lowered.graph.node} == {""}
    assert ("DeformConv" in [node.op_type for node in lowered.graph.node]) == STOCK_HAS_DEFORM_CONV
    assert error_of(stock(lowered), path) < 2e-5


@pytest.mark.parametrize("activation", ["none", "relu", "leaky_relu", "clip"])
def test_cuda_runs_conv_blur_pool_as_conv_and_blur(loaded_on_cuda, activation):
    model = models.conv_blur_pool((1, 16, 9, 8), fused=True, activation=activation, alpha=0.1, beta=0.7)
    loaded = onnxshift.opset.attach(loaded_on_cuda(model.SerializeToString(), "sm_90"))
    assert our_ops(loaded) == ["BlurPool"]
    feeds = models.example_inputs(model)
    assert relative_error(stock(loaded).run(None, feeds), stock(model).run(None, feeds)) < 1e-5


@pytest.mark.parametrize("body", ["y = Conv<group=4>(x, w)", "y = Add(x, w)"])
def test_data_outside_the_folder_is_never_read(body, tmp_path):
    model = build(body, w=noise(4, 1, 3, 3))
    (tmp_path / "secret").write_bytes(model.graph.initializer[0].raw_data)
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], "../secret")
    model.graph.initializer[0].ClearField("raw_data")
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "model.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(onnxshift.OnnxShiftError, match="outside the model's folder"):
        onnxshift.InferenceSession(tmp_path / "model" / "model.onnx")
