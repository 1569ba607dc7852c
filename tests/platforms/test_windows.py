"""The Windows wheel in a Windows Python and ONNX Runtime, under Wine.

The environment, the temporary folder and the models have spaces and non-ASCII letters in their paths.
"""

import json
import shutil

import onnx
import pytest

from onnxshift import models
from onnxshift.library import build_info
from tests.native.build import ROOT
from tests.platforms import systems
from tests.rewriting import our_ops

pytestmark = pytest.mark.toolchain


@pytest.fixture(scope="module")
def windows(shared):
    return systems.windows(shared / "windows")


@pytest.fixture
def folder(tmp_path):
    (path := tmp_path / "mes modèles 模型").mkdir()
    return path


def json_of(windows, *arguments):
    """With no screen, the runtime also prints that it found no graphics card."""
    lines = windows.run("onnxshift.exe", *arguments, "--json").splitlines()
    return json.loads(next(line for line in lines if line.startswith("{")))


def test_it_finds_the_instruction_sets_that_linux_does(windows):
    info = json_of(windows, "info")
    assert info["library"].endswith("環境\\Lib\\site-packages\\onnxshift\\lib\\onnxshift.dll")
    assert info["isas"] == build_info()["isas"]


@pytest.mark.parametrize("isa", ["baseline", "avx2", "avx512"])
def test_check(windows, isa):
    if isa not in build_info()["isas"]:
        pytest.skip(f"this processor has no {isa}")
    printed = windows.run("onnxshift.exe", "check", ONNXSHIFT_ISA=isa)
    assert f"match the reference on CPUExecutionProvider ({isa})" in printed


def test_demo(windows):
    assert "Every result matches stock's" in windows.run("onnxshift.exe", "demo")


@pytest.mark.parametrize("external", [False, True])
def test_optimize_in_place(windows, folder, external):
    path = folder / "réseau 网络.onnx"
    model = models.resnet((1, 3, 32, 32), 10, width=16, classes=5)
    onnx.save(model, path, save_as_external_data=external, location="poids 权重.data")
    before = set(folder.iterdir())
    assert "Compared with the original" in windows.run("onnxshift.exe", "optimize", path, "-o", path)
    assert "MaxBlurPool" in our_ops(onnx.load(path))
    assert set(folder.iterdir()) == before


def test_bench_measures_memory(windows, folder):
    onnx.save(models.blur_pool((1, 2, 5, 5)), path := folder / "flou 模糊.onnx")
    result = json_of(windows, "bench", path, "--seconds", "0.1")
    assert result["error"] < 2e-5
    assert result["ours"]["peak_bytes"] > 10 << 20


def test_the_library_outlives_the_options(windows):
    script = """import ctypes, onnxruntime, onnxshift
onnxshift.register(onnxruntime.SessionOptions())
assert ctypes.windll.kernel32.GetModuleHandleW("onnxshift.dll")"""
    windows.run("python.exe", "-c", script)


def test_the_file_and_session_tests(windows, folder):
    shutil.copytree(ROOT / "tests", folder / "tests")  # so that they import the installed package
    names = (f"tests/test_{name}.py" for name in ("files", "session", "session_options"))
    # The runtime's quantizer cannot use a temporary folder with such a name.
    options = "-q", "--tb=short", "-k", "not patched_quantizer"
    windows.run("python.exe", "-m", "pytest", *options, *names, cwd=folder)
