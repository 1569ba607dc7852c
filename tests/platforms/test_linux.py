"""Installs into new environments, beside no runtime and beside the real onnxruntime-gpu."""

import json
import re
import shlex
import shutil

import pytest

from tests.native.build import ROOT, need
from tests.platforms import systems

pytestmark = pytest.mark.toolchain


@pytest.fixture
def wheel():
    return systems.wheel("manylinux_2_17_x86_64")


@pytest.fixture
def linux(wheel, tmp_path):
    yield systems.linux(tmp_path)
    shutil.rmtree(tmp_path / "venv")  # It takes a gigabyte.


def install(linux, *requirements, **variables):
    linux.run("python", *systems.PIP_INSTALL, "--no-compile", *requirements, **variables)


def advice(linux):
    """The command that the error gives."""
    with pytest.raises(AssertionError, match=r"ended with 1:\nerror: .*\n$") as failure:
        linux.run("onnxshift", "info")
    return re.search("`(pip .*?)`", str(failure.value))[1]


def assert_works_beside_the_gpu_runtime(linux):
    assert re.findall(r"^onnxruntime[\w-]*", linux.run("pip", "list"), re.MULTILINE) == ["onnxruntime-gpu"]
    info = json.loads(linux.run("onnxshift", "info", "--json"))
    assert "CUDAExecutionProvider" in info["providers"]
    assert info["library"].startswith(str(linux.folder))
    assert "Conv3x3" in linux.run("python", systems.NETWORKS)


def test_the_wheel_leaves_the_runtime_to_the_user(linux, wheel):
    install(linux, wheel)
    assert advice(linux) == "pip install onnxruntime"
    install(linux, f"{wheel}[gpu]")
    install(linux, "--force-reinstall", "--no-deps", wheel)
    assert_works_beside_the_gpu_runtime(linux)
    assert "match the reference" in linux.run("onnxshift", "check")

    # The two runtimes share their files, so this leaves the remains of one.
    install(linux, f"{wheel}[cpu]")
    linux.run("pip", "uninstall", "--yes", "onnxruntime")
    linux.run(*shlex.split(advice(linux)))
    assert_works_beside_the_gpu_runtime(linux)


def test_a_git_url_on_a_machine_with_no_compiler(linux, tmp_path):
    need("git")
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    (tools := tmp_path / "tools").mkdir()
    for name in ("git", "uname"):
        (tools / name).symlink_to(shutil.which(name))
    install(linux, "onnxruntime-gpu")
    install(linux, f"git+{ROOT.as_uri()}", PATH=str(tools), CMAKE_ARGS="-DONNXSHIFT_ISAS=baseline")
    assert_works_beside_the_gpu_runtime(linux)
