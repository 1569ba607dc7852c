"""The build backend: scikit-build-core, with Zig as the compiler where the system has none that will do."""

import os
import platform
import shutil
import sys
import sysconfig

from scikit_build_core.build import *  # noqa: F403


def _platform_for_zig() -> str:
    if sys.platform == "win32":  # MSVC has no vector extensions.
        return sysconfig.get_platform().replace("-", "_")
    if sys.platform == "darwin":  # Without Xcode, `c++` exists and only offers to install it.
        return f"macosx_13_0_{platform.machine()}"
    if "CXX" in os.environ or any(map(shutil.which, ("c++", "g++", "clang++"))):
        return ""
    return f"manylinux_2_17_{platform.machine()}"


os.environ.setdefault("ONNXSHIFT_PLATFORM", _platform_for_zig())
