"""The library's binary interface, and its use from C++."""

import os
import re
import sys

import numpy as np
import onnx
import pytest

import onnxshift
from onnxshift import models
from onnxshift.measure.error import relative_error
from tests import forms
from tests.native.build import ROOT, build, need, run, runtime_headers, runtime_prefix
from tests.rewriting import every_conv3x3_pays, our_ops

RESNET = {"shape": (1, 3, 32, 32), "depth": 10, "deformable": True, "width": 8, "classes": 10}
X = np.sin(np.arange(3 * 32 * 32)).reshape(1, 3, 32, 32).astype(np.float32)  # as in the examples


def test_only_the_entry_points_are_exported():
    need("nm")
    symbols = run("nm", "-D", "--defined-only", "--format=just-symbols", onnxshift.get_library_path())
    assert set(symbols.split()) == {"OnnxShiftBuildInfo", "RegisterCustomOps"}


def test_the_library_needs_only_the_system_libraries():
    need("readelf")
    needed = re.findall(r"NEEDED.*\[(.+)\]", run("readelf", "-d", onnxshift.get_library_path()))
    assert needed
    assert [
        name for name in needed if not re.match(r"lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+)\.|ld-", name)
    ] == []


def test_the_c_api_matches_the_official_header(tmp_path):
    need("g++")
    headers = runtime_headers()
    official = [f"-I{headers.parents[1]}", "-include", headers / "onnxruntime_c_api.h"]
    for cuda in runtime_prefix().glob("include/**/cuda_resource.h"):
        official += ["-include", cuda]
    check = "g++", "-std=c++17", "-fsyntax-only", "-w", "-DONNXSHIFT_CHECK_API", *official, "-x", "c++"
    ours = ROOT / "ops" / "ort" / "api.h"
    run(*check, ours)
    (tmp_path / "wrong.h").write_text(ours.read_text().replace("X(26,", "X(27,"))
    with pytest.raises(AssertionError, match="static assertion failed"):
        run(*check, tmp_path / "wrong.h")


def test_the_library_outlives_the_options():
    script = """import ctypes, os, onnxruntime, onnxshift
onnxshift.register(onnxruntime.SessionOptions())
ctypes.CDLL(onnxshift.get_library_path(), os.RTLD_NOLOAD)"""
    run(sys.executable, "-c", script, cwd=ROOT)


@pytest.mark.parametrize("deform_conv", [True, False])
def test_a_lowered_file_runs_in_node(deform_conv, tmp_path):
    need("node")
    if not (modules := os.environ.get("ONNXSHIFT_TEST_NODE_MODULES")):
        pytest.skip("set ONNXSHIFT_TEST_NODE_MODULES to a node_modules folder that holds onnxruntime-node")
    model = models.resnet(**RESNET, fused=True, dynamic=True)
    onnx.save(onnxshift.lower(model, deform_conv), tmp_path / "model.onnx")
    script, env = ROOT / "examples" / "node" / "run_model.js", os.environ | {"NODE_PATH": modules}
    printed = run("node", script, tmp_path / "model.onnx", *map(str, X.shape), env=env)
    assert (
        relative_error(np.float32(printed.split()), forms.run(model, {"input": X}, library=True).ravel())
        < 2e-5
    )


@pytest.mark.toolchain
def test_the_cpp_example_with_a_library_from_clang_and_plain_cmake(tmp_path):
    example = build(
        "example", "all", "g++", "", ROOT / "examples" / "cpp", CMAKE_PREFIX_PATH=str(runtime_prefix())
    )
    run("cmake", "--install", build("clang", "all", "clang++", "-O0", ROOT / "ops"), "--prefix", tmp_path)
    model = models.resnet(**RESNET, fused=True)
    expected = forms.run(model, {"input": X}).ravel()
    with every_conv3x3_pays():
        model = onnxshift.optimize(model, target="cpu")
    assert "Conv3x3" in our_ops(model)
    model.ClearField("functions")  # so that only the library can run it
    onnx.save(model, tmp_path / "model.onnx")
    for library in (tmp_path / "lib" / "libonnxshift.so", onnxshift.get_library_path()):
        printed = run(example / "run_model", library, tmp_path / "model.onnx")
        assert relative_error(np.float32(printed.split()), expected) < 2e-5

    old = ROOT / "tests" / "data" / "version1" / "gather_network.onnx"
    feeds = {"input": X.ravel()[: 4 * 9 * 8].reshape(1, 4, 9, 8)}
    printed = run(example / "run_model", onnxshift.get_library_path(), old)
    assert relative_error(np.float32(printed.split()), forms.run(str(old), feeds).ravel()) < 2e-5
