"""Compile the kernels into the wheel. This needs no GPU and no nvcc."""

import os
import shutil
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

try:
    import jitcache
except ModuleNotFoundError:
    raise SystemExit("Install jitcache from a clone, not from PyPI, and give pip --no-build-isolation.") from None

ARCH = os.environ.get("FIRLIB_ARCH", "75, 80, 86, 89, 90, 100, 120")


class BuildWithCubins(build_py):
    def run(self):
        super().run()
        if self.editable_mode:  # the kernels are then compiled on first use
            return
        package = Path(self.build_lib, "firlib")
        shutil.rmtree(package / "cubins", ignore_errors=True)  # those of an earlier build
        # No other tier: a kernel that was found in one might not be written to the wheel.
        jitcache.configure(dir=package / "cubins", local_dir="off", prebuilt="", remote="", on_miss="compile")
        jitcache.warmup(package / "kernels", arch=ARCH)


setup(cmdclass={"build_py": BuildWithCubins})
