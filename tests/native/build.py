"""Builds native test programs with CMake. A test whose tools are missing is skipped."""

import fcntl
import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# Kept between runs, so that only what changed is compiled again.
BUILDS = Path(os.environ.get("ONNXSHIFT_TEST_BUILDS", ROOT / "build" / "tests"))


def need(*tools: str) -> None:
    if missing := [tool for tool in tools if not shutil.which(tool)]:
        pytest.skip(f"needs {', '.join(missing)}")


def run(*command: str | Path, **options) -> str:
    """The command's output, which is also the message if it fails."""
    done = subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace", check=False, **options
    )
    assert done.returncode == 0, f"{command} ended with {done.returncode}:\n{done.stdout[-6000:]}"
    return done.stdout


def build(
    name: str, target: str, compiler: str, flags: str, source: Path = Path(__file__).parent, **settings: str
) -> Path:
    """Makes a CMake target in the build folder of this name, and returns the folder."""
    need("cmake", "ninja", compiler)
    folder = BUILDS / name
    folder.mkdir(parents=True, exist_ok=True)
    settings = {
        "CMAKE_BUILD_TYPE": "None",
        "CMAKE_CXX_COMPILER": compiler,
        "CMAKE_CXX_FLAGS": flags,
        "ONNXSHIFT_CUDA": "OFF",
        **settings,
    }
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # test processes share the folder
        run("cmake", "-GNinja", "-S", source, "-B", folder, *(f"-D{k}={v}" for k, v in settings.items()))
        run("cmake", "--build", folder, "--target", target)
    return folder


def runtime_prefix() -> Path:
    """Where ONNX Runtime's include/ and lib/ are, as conda-forge's onnxruntime-cpp installs them."""
    if not (prefix := os.environ.get("ONNXSHIFT_ORT_PREFIX")):
        pytest.skip("set ONNXSHIFT_ORT_PREFIX to an installation of ONNX Runtime's C++ API")
    return Path(prefix)


def runtime_headers() -> Path:
    return next((runtime_prefix() / "include").rglob("onnxruntime_c_api.h")).parent
