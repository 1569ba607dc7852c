"""The build backend: scikit-build-core, with Zig as the compiler unless this is Linux and it has one.

MSVC cannot compile the kernels, and a Mac without Xcode has a `c++` that only offers to install it.
"""

import os
import shutil
import sys

from packaging.tags import platform_tags
from scikit_build_core.build import *  # noqa: F403

if sys.platform != "linux" or not ("CXX" in os.environ or any(map(shutil.which, ("c++", "g++", "clang++")))):
    # Unlike a manylinux tag, a plain one does not say which glibc to link to.
    os.environ.setdefault(
        "ONNXSHIFT_PLATFORM", next(tag for tag in platform_tags() if not tag.startswith("linux"))
    )
