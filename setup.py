"""The build steps that pyproject.toml cannot express."""

from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py


class BuildWithKernels(build_py):
    """Copy kernels_src/ into the package. Mapping it there instead would give editable installs a slow import hook."""

    def run(self) -> None:
        super().run()
        self.copy_tree("kernels_src", str(Path(self.build_lib, "jitcache", "kernels_src")))


setup(cmdclass={"build_py": BuildWithKernels})
