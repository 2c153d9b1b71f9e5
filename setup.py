"""The build steps that pyproject.toml cannot express."""

from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_py import build_py


class BuildWithKernels(build_py):
    """Copy kernels_src/ into the package. Mapping it there instead would give editable installs a slow import hook."""

    def run(self) -> None:
        super().run()
        self.copy_tree("kernels_src", str(Path(self.build_lib, "jitcache", "kernels_src")))


fast_path = Extension(
    "jitcache._fastpath",
    sources=sorted(map(str, Path("src/fastpath").glob("*.c"))),
    depends=sorted(map(str, Path("src/fastpath").glob("*.h"))),
    extra_compile_args=["-O2", "-flto", "-fvisibility=hidden", "-Werror=implicit-function-declaration"],
    extra_link_args=["-flto"],
    libraries=["m"],
    py_limited_api=True,
    optional=True,  # without a C compiler, the Python launcher serves
)

setup(
    cmdclass={"build_py": BuildWithKernels},
    ext_modules=[fast_path],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
