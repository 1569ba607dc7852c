"""Installs the wheels of `./run wheels` as users would: here, under Wine and under QEMU."""

import dataclasses
import fcntl
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import pytest

from tests.native.build import need, run

PIP_INSTALL = "-m", "pip", "install", "--quiet", "--disable-pip-version-check"
NETWORKS = Path(__file__).with_name("networks.py")
_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"
_NEOVERSE = """processor : {}
CPU implementer : 0x41
CPU architecture: 8
CPU variant : 0x4
CPU part : 0xd0c
CPU revision : 1

"""
# Nothing may lead a new environment back to the checkout or to its library.
_CLEAN = {name: value for name, value in os.environ.items() if not name.startswith(("ONNXSHIFT_", "PYTHON"))}


def wheel(platform: str) -> Path:
    if not (folder := os.environ.get("ONNXSHIFT_TEST_WHEELS")):
        pytest.skip("set ONNXSHIFT_TEST_WHEELS to the folder that `./run wheels` writes")
    (found,) = Path(folder).resolve().glob(f"onnxshift-*-py3-none-{platform}.whl")
    return found


@dataclasses.dataclass
class System:
    """A Python in a folder of its own, and the emulator that starts its programs."""

    folder: Path
    scripts: Path
    launcher: tuple[str, ...] = ()
    variables: dict[str, str] = dataclasses.field(default_factory=dict)

    def run(
        self, program: str | Path, *arguments: str | Path, cwd: Path | None = None, **variables: str
    ) -> str:
        command = *self.launcher, self.scripts / program, *arguments
        env = _CLEAN | self.variables | variables
        return run(*command, cwd=cwd or self.folder, env=env, stdin=subprocess.DEVNULL)


def linux(folder: Path) -> System:
    """An environment that holds only pip."""
    run(sys.executable, "-m", "venv", folder / "venv")
    return System(folder, folder / "venv" / "bin")


def windows(folder: Path) -> System:
    built = wheel("win_amd64")
    need("wine", "micromamba")
    variables = {
        "WINEPREFIX": str(folder / "wine"),
        "WINEDEBUG": "-all",
        # numpy needs Microsoft's C runtime, and Wine's C++ one crashes on that. The rest are downloads.
        "WINEDLLOVERRIDES": "ucrtbase,msvcp140,msvcp140_1=n,b;mscoree,mshtml=",
        "LC_ALL": "C.UTF-8",
    }
    system = System(folder, folder / "my vénv 環境" / "Scripts", ("wine",), variables)

    def install() -> None:
        run("wine", "winecfg", "-v", "win10", env=_CLEAN | variables)
        (folder / "wine" / "drive_c" / "mon témp 一時").mkdir()
        setting = r"HKCU\Environment", "/v", "TEMP", "/d", r"C:\mon témp 一時", "/f"
        run("wine", "reg", "add", *setting, env=_CLEAN | variables)
        missing = folder / "wine" / "drive_c" / "windows" / "system32" / "bcryptprimitives.dll"
        compiler = sys.executable, "-m", "ziglang", "cc", "-target", "x86_64-windows-gnu", "-O3", "-s"
        run(*compiler, "-shared", Path(__file__).with_name("process_prng.c"), "-o", missing)
        system.run(_python(folder, "win-64") / "python.exe", "-m", "venv", system.scripts.parent)
        packages = f"{built}[cpu]", "hypothesis", "pytest"
        system.run("python.exe", *PIP_INSTALL, "--no-compile", *packages, PYTHONIOENCODING="utf-8")

    _once(folder, install)
    return system


def arm(folder: Path) -> System:
    built = wheel("manylinux_2_17_aarch64")
    need("qemu-aarch64", "aarch64-linux-gnu-g++", "micromamba")  # The compiler brings the C library.
    launcher = "qemu-aarch64", "-L", str(folder / "root")
    variables = {"PYTHONPATH": str(folder / "site"), "OPENBLAS_CORETYPE": "ARMV8", "QEMU_CPU": "neoverse-n1"}

    def install() -> None:
        _python(folder, "linux-aarch64")
        # QEMU prefers the files under this root. The runtime crashes on an x86 processor's description.
        (folder / "root" / "proc").mkdir(parents=True)
        (folder / "root" / "proc" / "cpuinfo").write_text(
            "".join(map(_NEOVERSE.format, range(os.cpu_count())))
        )
        (folder / "root" / "lib").symlink_to("/usr/aarch64-linux-gnu/lib")
        tags = (f"--platform=manylinux_2_{minor}_aarch64" for minor in range(17, 35))
        target = *tags, "--only-binary=:all:", "--target", folder / "site"
        run(sys.executable, *PIP_INSTALL, *target, f"{built}[cpu]")

    _once(folder, install)
    return System(folder, folder / "python" / "bin", launcher, variables)


def _python(folder: Path, platform: str) -> Path:
    options = "--yes", "--quiet", "--platform", platform, "--channel", "conda-forge"
    run("micromamba", "create", *options, "--prefix", folder / "python", f"python={_VERSION}")
    return folder / "python"


def _once(folder: Path, install: Callable[[], None]) -> None:
    """Test processes share the folder."""
    folder.mkdir(exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "installed").exists():
            install()
            (folder / "installed").touch()
