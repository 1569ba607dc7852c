"""Compiles the kernels and their two test hosts with nothing but nvcc."""

import hashlib
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parents[2]
_OPS, _NATIVE = ROOT / "ops", ROOT / "tests" / "native"


def kernel_sources() -> list[Path]:
    patterns = ("op_table.cc", "*/*.cu", "core/*.cc", "*/problem.cc")
    return sorted(path for pattern in patterns for path in _OPS.glob(pattern))


def source_hash() -> str:
    """Of everything that decides what the CUDA kernels do."""
    patterns = ("core/*.h", "gpu/*", "*/gpu*", "*/problem.h", "*/sampling.h")
    digest = hashlib.sha256()
    for path in sorted({*kernel_sources(), *(path for pattern in patterns for path in _OPS.glob(pattern))}):
        digest.update(f"{path.relative_to(_OPS).as_posix()}\0".encode() + path.read_bytes())
    return digest.hexdigest()


def build(folder: Path, architecture: str = "native") -> tuple[Path, Path]:
    """Returns the driver of the case table, and the library that is timed."""
    folder.mkdir(parents=True, exist_ok=True)
    nvcc = ["nvcc", "-std=c++17", "-O3", "-lineinfo", f"-arch={architecture}", "-Xcompiler=-fPIC"]
    nvcc += [f"-I{_OPS}", f"-I{_NATIVE}", f'-DONNXSHIFT_ARCHITECTURES="{architecture}"']

    def compiled(source: Path) -> Path:
        target = folder / f"{source.parent.name}_{source.stem}.o"
        subprocess.run([*nvcc, "-c", source, "-o", target], check=True)
        return target

    hosts = [
        _NATIVE / name for name in ("job.cc", "run.cc", "gpu/device_target.cc", "driver.cc", "gpu/layers.cc")
    ]
    with ThreadPoolExecutor(8) as pool:
        *common, main, layers = pool.map(compiled, [*kernel_sources(), *hosts])
    driver, library = folder / "driver", folder / "liblayers.so"
    subprocess.run([*nvcc, *common, main, "-o", driver], check=True)
    subprocess.run([*nvcc, *common, layers, "-shared", "-o", library], check=True)
    return driver, library
