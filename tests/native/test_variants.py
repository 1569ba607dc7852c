"""Every build of the CPU kernels gives the reference's results."""

import os
import platform
import sys

import pytest

from onnxshift.cases import table
from onnxshift.library import build_info
from tests.forms import assert_right, case_of, kernel, one_variant_of_each
from tests.native.build import ROOT, build, need, run
from tests.native.driver import run_cases, wrong_cases

_PRODUCTS = ("QuantizedDeformConv", "QuantizedConvToFloat")
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 machine")


def check_in_sessions(isa, every):
    """Runs in a process of its own, since the library chooses once."""
    assert build_info()["isa"] == isa
    for case in table() if every == 1 else one_variant_of_each(table())[::every]:
        assert_right(case, kernel(case))
    os.environ["ONNXSHIFT_DOT_PRODUCT"] = "0"
    for case in table(*_PRODUCTS)[::every]:
        assert_right(case, kernel(case))


def python_checking(isa, every=1):
    return sys.executable, "-c", f"import {__name__} as tests; tests.check_in_sessions({isa!r}, {every})"


@pytest.mark.parametrize("isa", ["baseline", "avx2", "avx512", "neon"])
def test_forced_instruction_set(isa):
    if isa not in build_info()["isas"]:
        pytest.skip(f"this processor has no {isa}")
    run(*python_checking(isa), cwd=ROOT, env=os.environ | {"ONNXSHIFT_ISA": isa})


def test_an_unknown_instruction_set_is_refused():
    code = "import onnxruntime, onnxshift; onnxshift.register(onnxruntime.SessionOptions())"
    with pytest.raises(AssertionError, match=r"ONNXSHIFT_ISA must be one of \w+.* got 'mmx'"):
        run(sys.executable, "-c", code, cwd=ROOT, env=os.environ | {"ONNXSHIFT_ISA": "mmx"})


@on_x86
@pytest.mark.toolchain
@pytest.mark.parametrize(("processor", "isa"), [("Nehalem", "baseline"), ("Haswell", "avx2")])
def test_the_installed_library_on_an_old_processor(processor, isa):
    """An instruction that the processor lacks ends the emulator."""
    need("qemu-x86_64")
    env = os.environ | {"ONNXSHIFT_ISA": "", "OPENBLAS_CORETYPE": processor}
    run("qemu-x86_64", "-cpu", processor, *python_checking(isa, 2), cwd=ROOT, env=env)


@pytest.fixture(scope="module")
def wide():
    return [build("wide", "driver", "g++", "-O1", ONNXSHIFT_ISAS="wide") / "driver", "wide"]


@pytest.mark.toolchain
def test_sixteen_lanes_and_every_allocation_failing_in_turn(wide):
    assert wrong_cases([*wide, "--fail-allocations"], table()) == {}


@pytest.mark.toolchain
def test_the_driver_reports_a_refusal_and_goes_on(wide):
    good = table("BlurPool")[0]
    refusal, result = run_cases(wide, [case_of("BlurPool", good.x, kernel_shape=[3, 65]), good])
    assert "kernel_shape" in refusal
    assert_right(good, result)


@pytest.mark.toolchain
@pytest.mark.parametrize(("number", "refusal"), [(6, "no kernel for int32"), (16, "type 16 is unknown")])
def test_a_type_is_never_taken_for_another(wide, number, refusal):
    assert refusal in run(*wide, input=f"BlurPool {number} 1 kernel_shape ints 1 3 1 0 3 1 1 1 4 abcd ")


@pytest.mark.toolchain
def test_neon():
    need("qemu-aarch64")
    settings = {
        "CMAKE_SYSTEM_NAME": "Linux",
        "CMAKE_SYSTEM_PROCESSOR": "aarch64",
        "CMAKE_EXE_LINKER_FLAGS": "-static",
    }
    # From -O2 on, GCC fuses multiplies and additions as it does in a release.
    folder = build("neon", "driver", "aarch64-linux-gnu-g++", "-O2", **settings)
    assert wrong_cases(["qemu-aarch64", folder / "driver", "neon"], table()) == {}
    without_dot_product = ["qemu-aarch64", "-cpu", "cortex-a53", folder / "driver", "neon"]
    assert wrong_cases(without_dot_product, table(*_PRODUCTS)) == {}
