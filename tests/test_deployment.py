"""The packages, the library's binary interface, and its use from C++."""

import os
import re
import sys
import zipfile

import numpy as np
import onnx
import pytest

import onnxshift
from onnxshift import models
from onnxshift.measure.error import relative_error
from tests import forms
from tests.native.build import ROOT, build, need, run, runtime_headers, runtime_prefix

# These builds test the packaging, so they compile little.
_QUICK = {
    "ONNXSHIFT_CUDA": "OFF",
    "CMAKE_ARGS": "-DONNXSHIFT_ISAS=baseline -DCMAKE_CXX_FLAGS_RELEASE=-O0",
    "ONNXSHIFT_LIBRARY": "",
    "ONNXSHIFT_ISA": "",
}
_USE = """
import onnxshift
from onnxshift import models
model = models.blur_pool((1, 2, 5, 5))
feeds = models.example_inputs(model)
(y,) = onnxshift.InferenceSession(model.SerializeToString()).run(None, feeds)
assert abs(y - onnxshift.reference.blur_pool(feeds["input"], kernel_shape=[3, 3])).max() < 1e-6
print(onnxshift.__file__, onnxshift.get_library_path())
"""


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


def install_and_use(requirement, folder):
    """Installs into a folder of its own, and runs from another."""
    site, env = folder / "site", os.environ | _QUICK
    pip = sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--no-cache-dir"
    run(*pip, "--target", site, requirement, env=env)
    env["PYTHONPATH"] = str(site)
    paths = run(sys.executable, "-c", _USE, cwd=folder, env=env).split()[-2:]
    assert paths == [f"{site}/onnxshift/__init__.py", f"{site}/onnxshift/lib/libonnxshift.so"]
    assert str(site) in "".join(run(site / "bin" / "onnxshift", "info", cwd=folder, env=env).split())


@pytest.mark.toolchain
def test_the_sdist_builds_one_wheel_that_works_outside_the_checkout(tmp_path):
    for module in ("auditwheel", "build.__main__", "pip", "scikit_build_core"):
        pytest.importorskip(module)
    dist = tmp_path / "dist"
    run(
        sys.executable,
        "-m",
        "build",
        "--no-isolation",
        "-o",
        dist,
        ROOT,
        cwd=tmp_path,
        env=os.environ | _QUICK,
    )
    (wheel,) = dist.glob("*.whl")
    assert re.fullmatch(r"onnxshift-[\d.]+-py3-none-linux_\w+\.whl", wheel.name)
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if not re.search(r"\.dist-info/|/$", name)}
    sources = {str(path.relative_to(ROOT)) for path in (ROOT / "onnxshift").rglob("*.py")}
    assert packed == sources | {"onnxshift/py.typed", "onnxshift/lib/libonnxshift.so"}
    report = " ".join(run(sys.executable, "-m", "auditwheel", "show", wheel).split())
    assert 'is consistent with the following platform tag: "manylinux_' in report
    install_and_use(wheel, tmp_path)


@pytest.mark.toolchain
def test_install_from_a_git_url(tmp_path):
    need("git")
    for module in ("pip", "scikit_build_core"):
        pytest.importorskip(module)
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    install_and_use(f"git+{ROOT.as_uri()}", tmp_path)


@pytest.mark.toolchain
def test_the_cpp_example_with_a_library_from_clang_and_plain_cmake(tmp_path):
    example = build(
        "example", "all", "g++", "", ROOT / "examples" / "cpp", CMAKE_PREFIX_PATH=str(runtime_prefix())
    )
    run("cmake", "--install", build("clang", "all", "clang++", "-O0", ROOT / "ops"), "--prefix", tmp_path)
    options = {"shape": (1, 3, 32, 32), "depth": 10, "deformable": True, "width": 8, "classes": 10}
    model = models.resnet(**options, fused=True)
    x = np.sin(np.arange(3 * 32 * 32)).reshape(1, 3, 32, 32).astype(np.float32)
    expected = forms.run(model, {"input": x}).ravel()
    model.ClearField("functions")  # so that only the library can run it
    onnx.save(model, tmp_path / "model.onnx")
    for library in (tmp_path / "lib" / "libonnxshift.so", onnxshift.get_library_path()):
        printed = run(example / "run_model", library, tmp_path / "model.onnx")
        assert relative_error(np.float32(printed.split()), expected) < 2e-5
