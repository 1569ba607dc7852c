"""`onnxshift.InferenceSession` stands in for the runtime's own."""

import concurrent.futures
import json
import multiprocessing
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime import quantization

import onnxshift
from onnxshift.graph.parse import Parsed
from onnxshift.measure.error import relative_error
from onnxshift.measure.runtime import open_session, quiet_options
from onnxshift.rewrite import optimize_with_report
from onnxshift.session.screen import screen
from tests.rewriting import STOCK_HAS_DEFORM_CONV, build, noise, our_ops, stock

EXPORTS = Path(__file__).parent / "data" / "exports"
NETWORK = EXPORTS / "timm_resnetblur18_narrow__legacy_dyn.onnx"
CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"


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
    for name, cause in (("pointer.onnx", "Git LFS"), ("missing.onnx", "No such file|not found|cannot find")):
        with pytest.raises(onnxshift.OnnxShiftError, match=f"{name}.*({cause})"):
            onnxshift.InferenceSession(tmp_path / name)
    assert not capsys.readouterr().out


def test_imports_only_what_the_model_needs(tmp_path):
    body = "c = Conv<group=64>(x, w) s = Neg(k) y = Conv(c, s)"
    model = build(body, (1, 64, 5, 5), w=noise(64, 1, 3, 3), k=noise(8, 64, 3, 3))
    onnx.save(model, tmp_path / "learned.onnx", save_as_external_data=True)
    script = """import sys, onnxshift
for path in sys.argv[1:]:
    onnxshift.InferenceSession(path)
    print("onnx_ir" in sys.modules, "onnxscript" in sys.modules)"""
    command = [sys.executable, "-c", script, tmp_path / "learned.onnx", NETWORK]
    assert subprocess.check_output(command, text=True).splitlines() == ["False False", "True False"]


def test_the_screen_passes_over_only_whole_files_with_nothing_of_ours():
    for line in (EXPORTS / "INDEX.tsv").read_text().splitlines():
        name, _, expect = line.split()
        assert expect != "fused" or not screen(Parsed(str(EXPORTS / f"{name}.onnx"))), name
    content = build("y = Conv<group=4>(x, w)", w=noise(4, 1, 3, 3)).SerializeToString()
    assert screen(Parsed(content))
    assert not any(screen(Parsed(content[:size])) for size in range(0, len(content) - 20, 7))
    branch = "() => (float[?,?,?,?] r) { r = Conv<group=4>(x, w) }"
    nested = build(f"y = If(flag)<then_branch=a {branch}, else_branch=b {branch}>", inputs=", bool flag")
    assert not screen(Parsed(nested.SerializeToString()))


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


@pytest.mark.parametrize(
    "path", [NETWORK, *sorted(EXPORTS.glob("synthetic_mm*.onnx"))], ids=lambda path: path.stem
)
def test_the_report_is_that_of_optimize(path):
    expected, report = optimize_with_report(path)[1], onnxshift.InferenceSession(path, tune=False).report
    assert report.fused
    assert (report.fused, report.declined, report.unknown) == (expected.fused, expected.declined, [])


def test_a_declined_layer_is_in_the_report():
    model = build(
        't = Pad<mode="edge">(x, p) y = Conv<group=4>(t, w)', p=[0, 0, 1, 1] * 2, w=noise(4, 1, 3, 3)
    )
    (refusal,) = onnxshift.InferenceSession(model.SerializeToString()).report.declined
    assert "separable" in refusal.reason


def test_a_model_that_cannot_be_rewritten_still_runs(tmp_path):
    """The bodies of a saved model need a later opset, which cannot give a batch's statistics."""
    body = (
        "b = Conv<group=4>(x, w) n, m, v, mean, deviation = BatchNormalization(b, s, s, s, s) y = Mul(n, n)"
    )
    model = build(body, opset=13, outputs=", float[4] mean", s=np.arange(1.0, 5))
    options, feeds = onnxruntime.SessionOptions(), {"x": noise(2, 4, 9, 8).astype(np.float32)}
    options.optimized_model_filepath = str(tmp_path / "saved.onnx")
    session = onnxshift.InferenceSession(model.SerializeToString(), options)
    assert "eval mode" in session.report.notes[0]
    np.testing.assert_allclose(
        session.run(["y"], feeds), stock(model).run(["y"], feeds), rtol=1e-4, atol=1e-5
    )


def test_string_constants_survive_tuning():
    body = "c = Conv(x, k) y = Conv<group=4>(c, w) i = ArgMax<axis=1>(y) label = Gather(names, i)"
    model = build(body, outputs=", string[?,?,?,?] label", k=noise(4, 4, 1, 1), names=list("abcé"))
    session, feeds = (
        onnxshift.InferenceSession(model.SerializeToString()),
        {"x": np.float32(noise(2, 4, 9, 8))},
    )
    assert session.report.tuned
    assert relative_error(session.run(None, feeds), stock(model).run(None, feeds)) < 1e-5


def test_provider_options_that_are_no_list_fall_back_as_in_stock():
    assert error_of(onnxshift.InferenceSession(NETWORK, None, [CPU], {"device_id": 0})) < 1e-4


@pytest.fixture
def patched():
    original = onnxruntime.InferenceSession
    onnxshift.patch()
    onnxshift.patch()
    yield original
    onnxshift.unpatch()
    onnxshift.unpatch()
    assert onnxruntime.InferenceSession is original


def test_patch_gives_applications_our_session_and_leaves_our_baselines_alone(patched):
    session = onnxruntime.InferenceSession(NETWORK, sess_options=None, providers=[CPU])
    assert isinstance(session, onnxruntime.InferenceSession)
    assert session.report.tuned
    assert error_of(session) < 2e-5
    assert type(open_session(str(NETWORK), quiet_options())) is patched


def test_a_patched_quantizer_writes_none_of_our_nodes(patched, tmp_path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    assert not onnxruntime.InferenceSession(NETWORK, options).report.fused
    quantization.quant_pre_process(NETWORK, tmp_path / "prepared.onnx", skip_symbolic_shape=True)
    assert {node.domain for node in onnx.load(tmp_path / "prepared.onnx").graph.node} == {""}
