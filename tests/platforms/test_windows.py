"""The Windows wheel in a Windows Python and ONNX Runtime, under Wine. Every path has a space and non-ASCII letters."""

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


def test_it_finds_the_instruction_sets_that_linux_does(windows):
    info = json.loads(windows.run("onnxshift.exe", "info", "--json"))
    assert info["library"].endswith("環境\\Lib\\site-packages\\onnxshift\\lib\\onnxshift.dll")
    assert info["isas"] == build_info()["isas"]


@pytest.mark.parametrize("isa", ["baseline", "avx2", "avx512"])
def test_check(windows, isa):
    if isa not in build_info()["isas"]:
        pytest.skip(f"this processor has no {isa}")
    printed = windows.run("onnxshift.exe", "check", ONNXSHIFT_ISA=isa)
    assert f"match the reference on CPUExecutionProvider ({isa})" in printed


def test_demo(windows, folder):
    assert "Every result matches stock's" in windows.run("onnxshift.exe", "demo", TMPDIR=str(folder))
    assert not list(folder.iterdir())


def test_networks_are_tuned(windows):
    assert "Conv3x3" in windows.run("python.exe", systems.NETWORKS)


@pytest.mark.parametrize("external", [False, True])
def test_optimize_in_place_and_bench(windows, folder, external):
    path = folder / "réseau 网络.onnx"
    model = models.resnet((1, 3, 32, 32), 10, width=16, classes=5)
    onnx.save(model, path, save_as_external_data=external, location="poids 权重.data")
    before = set(folder.iterdir())
    assert "Compared with the original" in windows.run("onnxshift.exe", "optimize", path, "-o", path)
    assert "MaxBlurPool" in our_ops(onnx.load(path))
    assert set(folder.iterdir()) == before
    result = json.loads(windows.run("onnxshift.exe", "bench", path, "--seconds", "0.1", "--json"))
    assert result["error"] < 2e-5
    assert result["ours"]["peak_bytes"] > 10 << 20


def test_the_library_outlives_the_options(windows):
    script = """import ctypes, onnxruntime, onnxshift
onnxshift.register(onnxruntime.SessionOptions())
assert ctypes.windll.kernel32.GetModuleHandleW("onnxshift.dll")"""
    windows.run("python.exe", "-c", script)


@pytest.mark.parametrize("name", ["test_files.py", "test_session.py", "test_session_options.py"])
def test_the_portable_tests(windows, folder, name):
    shutil.copytree(ROOT / "tests", folder / "tests")  # so that they import the installed package
    (path,) = (folder / "tests").rglob(name)
    (temporary := folder / "temporary").mkdir()
    windows.run(
        "python.exe", "-m", "pytest", "-q", path.relative_to(folder), cwd=folder, TMPDIR=str(temporary)
    )
