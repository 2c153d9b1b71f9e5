import os
import sysconfig
from pathlib import Path

import pytest
from support import FILL, pinned_nvrtc, python

import jitcache
from jitcache import ToolchainError
from jitcache.compiler import discovery, headers

HALF = "#include <cuda_fp16.h>\n__global__ void k(__half* x) { *x = 1.0f; }"


def install(root, folder, names=("libnvrtc.so.12", "libnvrtc-builtins.so.12.8")):
    (root / folder).mkdir(parents=True)
    for name in names:
        source = pinned_nvrtc("12.8") / "nvidia/cuda_nvrtc/lib" / name
        try:
            os.link(source, root / folder / name)
        except OSError:
            (root / folder / name).write_bytes(source.read_bytes())
    return root


@pytest.mark.parametrize(
    ("variable", "folder"), [("CONDA_PREFIX", "lib"), ("CUDA_HOME", "lib64"), ("LD_LIBRARY_PATH", ".")]
)
def test_conda_and_the_toolkit_are_searched(tmp_path, variable, folder):
    root = install(tmp_path / "root", folder)
    code = "from jitcache.compiler import discovery; print(json.dumps([t.library for t in discovery.discover()[0]]))"
    assert str(root / folder / "libnvrtc.so.12") in python(code, **{variable: root})


def test_with_none_found_the_places_and_the_remedy_are_given(tmp_path):
    jitcache.configure(nvrtc=tmp_path)
    with pytest.raises(ToolchainError, match=rf"(?s)Found no NVRTC in.*{tmp_path}.*pip install nvidia-cuda-nvrtc-cu12"):
        jitcache.from_source(FILL).compile(80)


def test_an_install_without_its_builtins_is_passed_over_with_the_reason(tmp_path):
    jitcache.configure(nvrtc=install(tmp_path, "lib", ["libnvrtc.so.12"]))
    with pytest.raises(ToolchainError, match="libnvrtc-builtins is not beside it"):
        jitcache.from_source(FILL).compile(80)


def test_a_library_that_does_not_load_is_named(tmp_path):
    (install(tmp_path, "lib", ["libnvrtc.so.12"]) / "lib/libnvrtc-builtins.so.12.8").write_text("torn")
    jitcache.configure(nvrtc=tmp_path / "lib/libnvrtc.so.12")
    with pytest.raises(ToolchainError, match=r"(?s)libnvrtc-builtins.*Reinstall"):
        jitcache.from_source(FILL).compile(80)


def test_headers_come_from_the_compilers_own_install():
    for each in discovery.discover().toolchains[:2]:
        jitcache.configure(nvrtc=each.library)
        (version,) = [Path(d, "cuda.h") for d in headers.of(each).directories if Path(d, "cuda.h").exists()]
        assert f"#define CUDA_VERSION {each.release[0]}0" in version.read_text()
        assert jitcache.from_source(HALF).compile(80).cubin


def test_a_missing_toolkit_header_names_its_package(monkeypatch):
    monkeypatch.setattr(headers, "_other_installs", lambda toolchain: ())
    jitcache.configure(nvrtc=pinned_nvrtc("13.0"))
    with pytest.raises(jitcache.CompileError, match=r"pip install nvidia-cuda-runtime$"):
        jitcache.from_source(HALF).compile(80)


def test_headers_with_no_package_are_known_by_their_content(tmp_path, write):
    root = install(tmp_path / "root", "lib")
    code = """
        kernel = jitcache.from_source("#include <v.h>\\n__global__ void k(int* x) { *x = V; }")
        print(json.dumps(kernel.compile(80).origin))
    """
    origins = []
    for value in (1, 1, 2):
        write("root/include/v.h", f"#define V {value}")
        origins.append(python(code, JITCACHE_NVRTC=root))
    assert origins == ["compiled", "shared", "compiled"]


CCCL = "#include <cuda/std/limits>\n#include <mma.h>\n__global__ void k(int* x) { *x = cuda::std::numeric_limits<int>::max(); }"


@pytest.fixture
def like_torchs(tmp_path):
    """Compile a source where the only NVRTC on sys.path has, like torch's, neither CCCL nor crt beside it."""

    def origin(source, *more_packages, **variables):
        code = f"""
            from jitcache.compiler import discovery
            discovery.package_dirs = lambda: {[str(pinned_nvrtc("12.8")), *map(str, more_packages)]}
            try: print(json.dumps(jitcache.from_source({source!r}).compile(80).origin))
            except jitcache.CompileError as error: print(json.dumps(str(error)))
        """
        return python(code, **variables)

    return origin


def link_headers(wheel, into):
    into.mkdir(parents=True, exist_ok=True)
    for each in Path(sysconfig.get_path("purelib"), "nvidia", wheel, "include").iterdir():
        if not (into / each.name).exists():
            (into / each.name).symlink_to(each)


def test_header_wheels_are_found_elsewhere_on_the_path_and_void_nothing_that_was_built(like_torchs, tmp_path):
    assert like_torchs(HALF) == "compiled"
    assert "pip install nvidia-cuda-cccl-cu12" in like_torchs(CCCL)
    for wheel in ("cuda_cccl", "cuda_nvcc"):
        link_headers(wheel, tmp_path / "other/nvidia" / wheel / "include")
    assert [like_torchs(source, tmp_path / "other") for source in (HALF, CCCL, CCCL)] == [
        "shared",
        "compiled",
        "shared",
    ]


def test_a_full_toolkit_of_the_same_build_supplies_what_the_wheels_lack(like_torchs, tmp_path):
    toolkit = install(tmp_path / "toolkit", "lib64")
    for wheel in ("cuda_cccl", "cuda_nvcc"):
        link_headers(wheel, toolkit / "include")
    assert like_torchs(CCCL, CUDA_HOME=toolkit) == "compiled"
