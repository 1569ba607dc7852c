"""Builds with the real nvcc, and loads the result on a machine that may have no driver."""

import ctypes
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.gpu import build as gpu_command
from tests.native.build import BUILDS, ROOT, build, need, run

pytestmark = pytest.mark.toolchain

NO_SPILLS = "-Xptxas=--warn-on-spills,--warning-as-error"
RUN_CASES = """
import sys, onnxruntime, onnxshift
from onnxshift.cases import table
assert sys.argv[1] in onnxruntime.get_available_providers()
for case in [case for case in table() if case.x.itemsize < 8][::20]:  # the CPU has no float64 Conv
    model, providers = case.model().SerializeToString(), [(sys.argv[1], {"use_tf32": "0"})]
    options = onnxshift.register(onnxruntime.SessionOptions())
    for module, given in (onnxruntime, options), (onnxshift, None):
        session = module.InferenceSession(model, given, providers)
        assert case.error(session.run(None, case.feeds())[0]) <= case.tolerance, case
print("all right")
"""
LOWER = """
from onnxshift.cases import table
from onnxshift.session.providers import target_of
from tests.rewriting import loaded
model, _ = loaded(table("DeformConv")[0].model(), target_of({"CUDAExecutionProvider": {}}, trusts_cuda=False))
print(*(node.domain + node.op_type for node in model.graph.node))
"""


@pytest.fixture(scope="module")
def library():
    """For every shipped architecture."""
    need("nvcc")
    settings = {"ONNXSHIFT_CUDA": "ON", "ONNXSHIFT_ISAS": "baseline", "CMAKE_CUDA_FLAGS": NO_SPILLS}
    settings["CMAKE_PROJECT_INCLUDE"] = str(ROOT / "tests/native/gpu/no_local_memory.cmake")
    return build("cuda", "onnxshift", "g++", "", ROOT / "ops", **settings) / "libonnxshift.so"


@pytest.fixture
def gpu_wheel():
    if not (folder := os.environ.get("ONNXSHIFT_TEST_ORT_GPU")):
        pytest.skip("ONNXSHIFT_TEST_ORT_GPU names a `pip install --no-deps --target` of onnxruntime-gpu")
    return folder


def run_cases(library: Path, provider: str, **variables: str) -> str:
    variables["ONNXSHIFT_LIBRARY"] = str(library)
    return run(sys.executable, "-c", RUN_CASES, provider, cwd=ROOT, env=os.environ | variables)


def test_it_builds_without_spills_and_says_so(library):
    describe = ctypes.CDLL(str(library)).OnnxShiftBuildInfo
    describe.restype = ctypes.c_char_p
    built = json.loads(describe())["cuda"]
    assert built["architectures"] == "75-real 80-real 90"
    assert f"release {built['toolkit']}," in run("nvcc", "--version")


def test_a_spill_would_fail_the_build(tmp_path):
    need("nvcc")
    starved = (ROOT / "ops/roi_pool/gpu.cu").read_text().replace("sizeof(T) < 8 ? 3 : 2", "8")
    (tmp_path / "starved.cu").write_text(starved)
    with pytest.raises(AssertionError, match="spill"):
        run(
            "nvcc",
            "-std=c++17",
            "-arch=sm_90",
            NO_SPILLS,
            f"-I{ROOT}/ops",
            "-cubin",
            "starved.cu",
            cwd=tmp_path,
        )


def test_it_needs_no_cuda_library_and_exports_only_its_entry_points(library):
    need("nm", "readelf")
    needed = [line for line in run("readelf", "-d", library).splitlines() if "NEEDED" in line]
    assert needed and not any("libcu" in line for line in needed)
    exported = run("nm", "-D", "--defined-only", "--format=just-symbols", library).split()
    assert sorted(exported) == ["OnnxShiftBuildInfo", "RegisterCustomOps"]


def test_it_serves_the_cpu(library):
    assert "all right" in run_cases(library, "CPUExecutionProvider")


def test_it_loads_in_the_gpu_wheel(gpu_wheel, library):
    """Without a GPU the runtime falls back to the CPU. With one, this runs the CUDA kernels."""
    assert "all right" in run_cases(library, "CUDAExecutionProvider", PYTHONPATH=gpu_wheel)


def test_a_build_without_cuda_kernels_in_the_gpu_wheel(gpu_wheel):
    """It must choose standard ops without loading the wheel's other providers, which can crash."""
    assert (
        "DeformConv"
        in run(sys.executable, "-c", LOWER, cwd=ROOT, env=os.environ | {"PYTHONPATH": gpu_wheel}).split()
    )


@pytest.mark.parametrize("refuses", ["*", "*roi_pool*"], ids=["every source", "only ours"])
def test_a_broken_nvcc_stops_the_build_only_if_cuda_is_demanded(tmp_path, refuses):
    need("nvcc", "cmake", "ninja")
    nvcc = tmp_path / "nvcc"
    refusal = f'case "$*" in {refuses}) echo unsupported GNU version >&2; exit 1;; esac'
    nvcc.write_text(f'#!/bin/sh\n{refusal}\nexec {shutil.which("nvcc")} "$@"\n')
    nvcc.chmod(0o755)
    configure = ("cmake", "-GNinja", "-S", ROOT / "ops", "-B", tmp_path / "build")
    env = os.environ | {"CUDACXX": str(nvcc)}
    assert "Building without the CUDA kernels" in run(*configure, env=env)
    with pytest.raises(AssertionError, match="ONNXSHIFT_CUDA is ON, but"):
        run(*configure, "-DONNXSHIFT_CUDA=ON", env=env)


def test_the_gpu_command_builds_and_fails_plainly_without_a_gpu():
    need("nvcc")
    driver, layers = gpu_command.build(BUILDS / "gpu", "sm_90")
    assert run(driver).split() == ["strict", "tf32"]
    assert ctypes.CDLL(str(layers)).layer_run
    job = b"BlurPool 1 1 kernel_shape ints 1 3 1 0 3 1 1 1 4 abcd "
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([driver, "strict"], input=job, capture_output=True, env=hidden, check=False)
    assert done.returncode and b"CUDA" in done.stderr
