"""A session obeys the caller's options as the runtime does, and needs little from the machine around it."""

import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import onnxshift
from onnxshift.measure.error import relative_error
from onnxshift.session import handover, keys, runtime
from tests.rewriting import binomial, build, noise, stock

FEEDS = {"x": noise(1, 16, 14, 15).astype(np.float32)}
ROOT = Path(__file__).parents[1]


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
    monkeypatch.setattr(handover, "LARGE_BYTES", 0)
    onnx.save(block(), path := tmp_path / "m.onnx", save_as_external_data=True, location="model.data")
    options = onnxruntime.SessionOptions()
    if from_bytes:
        options.add_session_config_entry(keys.DATA_FOLDER, str(tmp_path))
    session = onnxshift.InferenceSession(path.read_bytes() if from_bytes else path, options)
    assert not list(scratch.iterdir())
    assert relative_error(session.run(None, FEEDS), stock(block()).run(None, FEEDS)) < 1e-5


def save_twins(tmp_path):
    """Two models that differ only in their external data. The second has no blur."""
    for name, changes in (("old", {}), ("new", {"w": noise(32, 1, 3, 3), "k": -noise(32, 16, 3, 3)})):
        (tmp_path / name).mkdir()
        onnx.save(block(**changes), tmp_path / name / "m.onnx", save_as_external_data=True, location="m.data")
    return tmp_path / "old" / "m.onnx", tmp_path / "new"


@pytest.mark.parametrize("form", [str, Path.read_bytes])
@pytest.mark.parametrize("way", ["folder", "memory"])
def test_external_data_that_the_options_replace(way, form, tmp_path):
    path, new = save_twins(tmp_path)
    options, data = onnxruntime.SessionOptions(), (new / "m.data").read_bytes()
    if runtime.VERSION < (1, 22) and (way == "memory" or form is not str):
        pytest.skip("this runtime has no such option")
    if way == "folder":
        options.add_session_config_entry(keys.DATA_FOLDER, str(new))
    else:
        options.add_external_initializers_from_files_in_memory(["m.data"], [data], [len(data)])
    expected = onnxruntime.InferenceSession(form(path), options).run(None, FEEDS)
    got = onnxshift.InferenceSession(form(path), options).run(None, FEEDS)
    np.testing.assert_allclose(got, expected, atol=1e-5 * np.std(expected), rtol=1e-4)
    is_replaced = relative_error(got, onnxruntime.InferenceSession(path).run(None, FEEDS)) > 0.1
    assert is_replaced == (runtime.VERSION >= (1, 28) or way == "memory" or form is not str)


def test_every_option_and_config_key_of_this_runtime_is_classified():
    """A new one needs a look: it may change the weights, the providers or the graph."""
    package = Path(onnxruntime.__file__).parent
    binary = next(package.glob("capi/onnxruntime_pybind11_state*.[sp][oy]*")).read_bytes()
    found = {
        key.decode() for key in re.findall(rb"\0((?:session|optimization)\.[a-z][a-z0-9_.]+)(?=\0)", binary)
    }
    for header in Path(os.environ.get("ONNXSHIFT_ORT_PREFIX", package)).rglob(
        "*session_options_config_keys.h"
    ):
        found |= set(re.findall(r'=\s*"([a-z]+\.[a-z0-9_.]+)";', header.read_text()))
    found |= {name for name in dir(onnxruntime.SessionOptions) if not name.startswith("_")}
    assert {"session.save_model_format", "add_initializer"} <= found
    listed = {*keys.STOP_REWRITING, *keys.STOP_TUNING, *keys.READ, *" ".join(keys.PASSED_ON.values()).split()}
    prefixes = tuple(name for name in listed if name.endswith((".", "_")))
    assert not {name for name in found - listed if not name.startswith(prefixes)}


def test_an_option_that_names_nodes_keeps_them(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # The runtime writes that file.
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.node_partition_config_file", "partition.json")
    report = onnxshift.InferenceSession(block().SerializeToString(), options).report
    assert not report.fused
    assert "node_partition_config_file" in report.notes[0]


def test_the_options_of_a_session_serve_the_next():
    content, options = block().SerializeToString(), None
    for _ in range(3):
        session = onnxshift.InferenceSession(content, options)
        assert session.report.tuned
        assert relative_error(session.run(None, FEEDS), stock(block()).run(None, FEEDS)) < 1e-5
        options = session.get_session_options()


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("trouble", ["absent", "full"])
def test_a_bad_temporary_folder_never_fails_a_session(trouble, is_large, tmp_path, monkeypatch):
    if trouble == "absent":
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    elif Path("/dev/full").exists():
        monkeypatch.setattr(tempfile, "TemporaryFile", lambda: Path("/dev/full").open("r+b"))  # noqa: SIM115
    monkeypatch.setattr(handover, "LARGE_BYTES", 0 if is_large else handover.LARGE_BYTES)
    session = onnxshift.InferenceSession(block().SerializeToString())
    assert session.report.fused
    assert session.report.tuned or runtime.VERSION < (1, 32)
    assert relative_error(session.run(None, FEEDS), stock(block()).run(None, FEEDS)) < 1e-5


def run_script(script, *arguments, **environment):
    settings = {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path]), **environment}
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGTERM that a process can outlive")
@pytest.mark.parametrize("limit", ["LARGE_BYTES", "MAX_MESSAGE_BYTES"])
def test_a_sigterm_while_loading_leaves_no_files(limit, tmp_path):
    script = f"""import os, signal, sys, onnxruntime, onnxshift
from onnxshift.graph import save
from onnxshift.session import handover
handover.{limit} = save.SINGLE_FILE_BYTES = 0
def load(self, source, *_, **__):
    assert os.path.getsize(source)
    os.kill(os.getpid(), signal.SIGTERM)
onnxruntime.InferenceSession.__init__ = load
onnxshift.InferenceSession(sys.argv[1], tune=False)"""
    onnx.save(block(), path := tmp_path / "m.onnx")
    child = run_script(script, path, TMPDIR=str(tmp_path))
    assert child.returncode in (-signal.SIGTERM, 128 + signal.SIGTERM), child.stderr
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.skipif(not hasattr(onnxruntime, "set_global_thread_pool_sizes"), reason="this runtime has none")
def test_a_global_thread_pool_does_not_stop_tuning(tmp_path):
    script = """import sys, onnxruntime, onnxshift
onnxruntime.set_global_thread_pool_sizes(2, 1)
options = onnxruntime.SessionOptions()
options.use_per_session_threads = False
print(onnxshift.InferenceSession(sys.argv[1], options).report.why_not_tuned)"""
    onnx.save(block(), path := tmp_path / "m.onnx")
    child = run_script(script, path)
    assert child.stdout.strip() == "None", child.stderr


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
