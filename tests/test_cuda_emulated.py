"""Executes the shipped CUDA sources on the CPU, under sanitizers: see native/gpu/emulation."""

import json
import os
import platform
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks.gpu.checks import sanitize
from onnxshift.cases import TF32_TOLERANCE, Case, random_case
from onnxshift.spec import SPECS
from tests.native.build import BUILDS, ROOT, build, run
from tests.native.driver import run_cases, wrong_cases
from tests.native.fuzzing import FLAGS, fuzz
from tests.native.gpu.cases import gpu_table

pytestmark = [
    pytest.mark.toolchain,
    pytest.mark.skipif(
        (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="fibers need x86-64"
    ),
]
SOURCE = ROOT / "tests" / "native" / "gpu"
SANITIZE = "-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all"

# Name: the file, a piece of it, that piece with a fault where MUTATED holds, a case, and the report.
MUTANTS = {
    "no-barrier-between-steps": (
        "gpu/pack.cuh", "__syncthreads();", "if (!MUTATED) __syncthreads();",
        "DeformConv-tile-128-float16", "Sanitizer|runtime error|two runs differ",
    ),
    "no-barrier-before-the-output": (
        "deform_conv/gpu_product.cuh", "strides);\n  __syncthreads();",
        "strides); if (!MUTATED) __syncthreads();",
        "DeformConv-tile-128-float32", "two runs differ",
    ),
    "no-wait-for-copies": (
        "gpu/pack.cuh", "__pipeline_wait_prior(0);", "__pipeline_wait_prior(MUTATED);",
        "BlurPool-bands-float32", "copies in flight",
    ),
    "corner-one-past-the-image": (
        "deform_conv/gpu_sampler.cuh", "cell == axes[a].size - 1", "cell == axes[a].size - 1 + MUTATED",
        "DeformConv-depthwise-multiplier-float32", "AddressSanitizer",
    ),
    "one-thread-too-many": (
        "blur_pool/gpu_pixels.cuh", "item >= p.items", "item >= p.items + MUTATED",
        "BlurPool-3d-same-float32", "AddressSanitizer",
    ),
    "one-output-too-few": (
        "blur_pool/gpu_planes.cuh", "n < outputs;", "n < outputs - MUTATED;",
        "BlurPool-bands-float32", "two runs differ",
    ),
    "too-little-shared-memory": (
        "blur_pool/gpu_planes.cuh", "kPlaneThreads, int(bytes)", "kPlaneThreads, int(bytes) - 64 * MUTATED",
        "BlurPool-bands-float32", "AddressSanitizer",
    ),
    "misaligned-pack": (
        "blur_pool/gpu_pixels.cuh", "is_aligned(problem.x) && is_aligned(y)",
        "(MUTATED || (is_aligned(problem.x) && is_aligned(y)))",
        "BlurPool-stride-1-last-float32", "misaligned address",
    ),
    "misaligned-matrix": (
        "gpu/product.cuh", "(left, left_lines", "(left, 8 * MUTATED + left_lines",
        "DeformConv-tile-128-float16", "a matrix is misaligned",
    ),
    "misaligned-lines": (
        "deform_conv/gpu_product.cuh", "last ? TileStrides{1,",
        "MUTATED ? TileStrides{kTileColumns + 4, 1} : last ? TileStrides{1,",
        "DeformConv-tile-128-float16", "lines are misaligned",
    ),
    "shared-memory-not-asked-for": (
        "gpu/launch.cuh", "bytes <= kPlainShared", "MUTATED || bytes <= kPlainShared",
        "DeformConv-tile-128-float32", "invalid argument",
    ),
    "default-stream": (
        "gpu/launch.cuh", "config.stream = ", "config.stream = MUTATED ? nullptr : ",
        "BlurPool-bands-float32", "during a capture",
    ),
}  # fmt: skip


def emulated(target: str) -> Path:
    return build("emulation", target, "g++", SANITIZE, SOURCE)


def case_named(name: str) -> Case:
    """A row comes in only one layout in float16, and either serves."""
    return next(case for case in gpu_table() if name in (case.name, case.name.replace("-last", "")))


@pytest.fixture(scope="module")
def driver():
    return emulated("emulated_driver") / "emulated_driver"


@pytest.fixture(scope="module")
def mutant_driver():
    """Holds every mutant, so that one build serves. The variable MUTANT picks one."""
    texts = {file: (ROOT / "ops" / file).read_text() for file, *_ in MUTANTS.values()}
    for name, (file, original, mutated, *_) in MUTANTS.items():
        assert texts[file].count(original) == 1, name
        texts[file] = texts[file].replace(
            original, mutated.replace("MUTATED", f'emulation::mutated("{name}")')
        )
    for file, text in texts.items():
        path = BUILDS / "emulation" / "mutants" / file
        path.parent.mkdir(parents=True, exist_ok=True)
        if not path.exists() or path.read_text() != text:
            path.write_text(text)
    return emulated("mutant_driver") / "mutant_driver"


@pytest.mark.parametrize("target", ["strict", "oldest"])
def test_the_table_and_random_cases(driver, target):
    drawn = [random_case(op_type, seed) for op_type in SPECS for seed in range(60)]
    assert wrong_cases([driver, target], [*gpu_table(), *drawn]) == {}


def test_the_table_in_tf32(driver):
    cases = [case for case in gpu_table() if case.may_use_tf32]
    errors = [case.error(got) for case, got in zip(cases, run_cases([driver, "tf32"], cases), strict=True)]
    assert 1e-4 < max(errors) <= TF32_TOLERANCE


def test_tf32_rounds_to_nearest(driver):
    """Cutting the low bits off either operand would shrink the result by 3e-4."""
    case = case_named("DeformConv-tile-256-float32")
    (got,), expected = run_cases([driver, "tf32"], [case]), case.expected().astype(np.float64)
    assert abs(np.vdot(got, expected) / np.vdot(expected, expected) - 1) < 3e-5


def test_each_failed_allocation_is_an_error_and_leaks_nothing(driver):
    cases = [case for case in gpu_table() if any(word in case.name for word in ("varying", "split", "large"))]
    assert wrong_cases([driver, "strict", "--fail-allocations"], cases) == {}


def test_the_mutant_driver_is_right_until_mutated(mutant_driver):
    assert wrong_cases([mutant_driver, "strict"], [case_named(row[3]) for row in MUTANTS.values()]) == {}


@pytest.mark.parametrize("name", MUTANTS)
def test_the_emulation_catches(mutant_driver, name, monkeypatch):
    monkeypatch.setenv("MUTANT", name)
    *_, case, report = MUTANTS[name]
    with pytest.raises(RuntimeError, match=report):
        (got,) = run_cases([mutant_driver, "strict"], [case_named(case)])
        raise RuntimeError(got if isinstance(got, str) else "it ran")


def test_a_short_fuzzing_run(tmp_path):
    folder = build("emulation-fuzzer", "emulated_fuzzer", "clang++", FLAGS, SOURCE)
    fuzz(folder / "emulated_fuzzer", tmp_path, 1000)


def run_sanitized_python(*arguments, **variables) -> str:
    # The C++ library comes second, so that AddressSanitizer finds the function that throws.
    preload = [run("g++", f"-print-file-name={name}").strip() for name in ("libasan.so", "libstdc++.so")]
    variables |= {"LD_PRELOAD": " ".join(preload), "ASAN_OPTIONS": "detect_leaks=0"}
    return run(sys.executable, *arguments, cwd=ROOT, env=os.environ | variables)


def test_the_binding_in_real_sessions():
    library = emulated("emulated_session") / "libemulated_session.so"
    checks = SOURCE / "session_checks.py"
    report = run_sanitized_python(
        "-m", "pytest", "-qs", "-pno:cacheprovider", checks, ONNXSHIFT_LIBRARY=library
    )
    assert " passed" in report


def test_the_gpu_command_on_the_emulation(tmp_path):
    pytest.importorskip("torchvision")
    emulated("emulated_driver")
    record = tmp_path / "record.json"
    run_sanitized_python(
        "-m", "benchmarks.gpu", "--rehearse", emulated("emulated_layers"), "--record", record
    )
    found = json.loads(record.read_text())
    assert found["card"] == "none: emulated" and len(found["sources"]) == 64 and found["passed"]
    assert {row["op"] for row in found["layers"]} == {
        "DeformConv",
        "MaxBlurPool",
        "BlurPool",
        "DeformAttention",
        "BlurUpsample",
        "AliasFreeActivation",
    }
    assert {row["precision"] for row in found["layers"]} == {"float32", "tf32", "float16"}
    assert found["sessions"]


def test_the_gpu_command_reports_what_the_sanitizer_finds(driver, tmp_path, monkeypatch):
    stand_in = tmp_path / "compute-sanitizer"
    stand_in.write_text(
        '#!/bin/sh\n[ "$1" = --tool=racecheck ] && echo a race > "${3#*=}" && exit 1\nshift 3\nexec "$@"\n'
    )
    stand_in.chmod(0o755)
    (tmp_path / "driver").symlink_to(driver)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    failures = sanitize(tmp_path / "driver", [case_named("DeformConv-v1-float32")])
    assert failures["memcheck"] == failures["synccheck"] == [] and "a race\n" in failures["racecheck"]
