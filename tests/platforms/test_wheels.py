"""What is in each wheel of `./run wheels`. For macOS, this is all that can be tested on Linux."""

import re
import sys
import zipfile

import pytest

from tests.native.build import ROOT, run
from tests.platforms.systems import wheel

# The name of each platform's library, its processor, and the system libraries that it may need.
GLIBC = r"lib(c|m|dl|pthread)\.so\.\d|ld-linux.*"
PLATFORMS = {
    "manylinux_2_17_x86_64": ("libonnxshift.so", "X86_64", GLIBC),
    "manylinux_2_17_aarch64": ("libonnxshift.so", "ARM64", GLIBC),
    "win_amd64": ("onnxshift.dll", "X86_64", r"KERNEL32\.dll|api-ms-win-crt-.*"),
    "macosx_13_0_arm64": ("libonnxshift.dylib", "ARM64", r"/usr/lib/libSystem\.B\.dylib"),
}
# Zig's linker for macOS cannot hide its own marks, or operator new and delete, which yield to the system's.
ON_MACOS = r"___dso_handle|__mh_dylib_header|__Z(n[wa]m|d[la]Pv).*"


@pytest.mark.parametrize("platform", PLATFORMS)
def test_a_wheel_holds_the_sources_and_one_library(platform):
    names = zipfile.ZipFile(wheel(platform)).namelist()
    packed = {name for name in names if not re.search(r"\.dist-info/|/$", name)}
    sources = {str(path.relative_to(ROOT)) for path in (ROOT / "onnxshift").rglob("*.py")}
    assert packed == sources | {"onnxshift/py.typed", f"onnxshift/lib/{PLATFORMS[platform][0]}"}


@pytest.mark.parametrize("platform", PLATFORMS)
def test_a_library_exports_the_entry_points_and_needs_only_the_system(platform, tmp_path):
    name, processor, system_libraries = PLATFORMS[platform]
    path = zipfile.ZipFile(wheel(platform)).extract(f"onnxshift/lib/{name}", tmp_path)
    library = pytest.importorskip("lief").parse(path)
    assert library.abstract.header.architecture.name == processor
    if platform.startswith("macosx"):
        assert library.has_code_signature  # An Arm Mac loads nothing without one.
        assert library.build_version.minos == [13, 0, 0]
        symbols = (entry.symbol.name for entry in library.dyld_info.exports)
        exported = {symbol[1:] for symbol in symbols if not re.fullmatch(ON_MACOS, symbol)}
    else:
        exported = {function.name for function in library.exported_functions}
    assert exported == {"OnnxShiftBuildInfo", "RegisterCustomOps"}
    needed = set(library.abstract.libraries) - {name}
    assert needed
    assert not [other for other in needed if not re.fullmatch(system_libraries, other)]


@pytest.mark.parametrize("platform", [name for name in PLATFORMS if name.startswith("manylinux")])
def test_a_linux_wheel_keeps_the_promise_of_its_tag(platform):
    built = wheel(platform)
    pytest.importorskip("auditwheel")
    report = " ".join(run(sys.executable, "-m", "auditwheel", "show", built).split())
    assert f'is consistent with the following platform tag: "{platform}"' in report
