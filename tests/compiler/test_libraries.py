"""The C and C++ headers that jitcache supplies, the names that need no include, and CUTLASS."""

import hashlib
import sysconfig
from pathlib import Path

import pytest
from support import ROOT, pinned_nvrtc
from support.devices import on
from support.kernels import per_thread

import jitcache
from jitcache import CompileError
from jitcache.compiler import discovery, headers, implicit, libraries

SUPPLIED = ROOT / "kernels_src/supplied"
CUTLASS = Path(sysconfig.get_path("purelib"), "cutlass_library/source/include")
EMPTY = "\n__global__ void k() {}"


def including(*folders):
    files = [(folder, path) for folder in folders for path in sorted((SUPPLIED / folder).rglob("*")) if path.is_file()]
    names = [str(path.relative_to(SUPPLIED / folder)) for folder, path in files]
    return "".join(f"#include <{name}>\n" for name in names if not name.startswith("jitcache/"))


def test_what_is_known_to_keys_by_a_version_has_not_changed_under_it():
    """After an edit to supplied/, raise SUPPLIED_VERSION and keep the last one as a look-up. std/ never changes."""
    files = sorted(
        path for folder in (SUPPLIED, ROOT / "kernels_src/std") for path in folder.rglob("*") if path.is_file()
    )
    texts = [(str(path.relative_to(ROOT)), path.read_text()) for path in files]
    digest = hashlib.sha256(repr([texts, implicit.DECLARATIONS]).encode()).hexdigest()
    assert (headers.SUPPLIED_VERSION, digest[:16]) == (2, "3268183af861994f")


@pytest.mark.parametrize("release", ["12.8", "12.9", "13.0", "13.5"])
def test_all_the_headers_compile_together_under_each_nvrtc(release, caplog):
    jitcache.configure(nvrtc=discovery.discover().toolchains[0].library if release == "12.9" else pinned_nvrtc(release))
    text = """
        #include <cuda.h>
        #include <cuComplex.h>
        static_assert(std::is_trivially_copyable_v<CUtensorMap> && std::numeric_limits<uint8_t>::max() == 255);
        __global__ void k(const __grid_constant__ CUtensorMap map, uint* out) {
          cudaGridDependencySynchronize();
          __shared__ cub::BlockReduce<uint, 32>::TempStorage storage;
          *out = cub::BlockReduce<uint, 32>(storage).Sum(std::min(*out, 3u));
          cudaTriggerProgrammaticLaunchCompletion();
        }"""
    artifact = jitcache.from_source(including("c", "cxx") + text, entry="k").compile(90)
    assert str(artifact.signature) == "(struct[128 bytes] map, unsigned int* out)"
    assert artifact.ptx.index("griddepcontrol.wait") < artifact.ptx.index("griddepcontrol.launch_dependents")
    assert caplog.messages == []


@on(89)
def test_the_standard_library_runs_and_leaves_the_math_functions_unambiguous(device):
    names = ("algorithm", "array", "cmath", "cstring", "limits", "tuple", "utility", "cuda/std/cmath")
    body = """
        using namespace std;
        array<int, 3> values{t, 5, 2}, copied;
        memcpy(&copied, &values, sizeof values);
        auto [low, high] = make_tuple(*min_element(copied.begin(), copied.end()), std::max(t, 1));
        swap(low, high);
        out[t] = 100 * low + high + sqrt(t * t * 1.f) * min(t, 0) + numeric_limits<signed char>::max();
    """
    assert per_thread(device, body, "".join(f"#include <{name}>\n" for name in names), threads=4) == [
        227,
        228,
        329,
        429,
    ]


@on(89)
@pytest.mark.parametrize(
    ("body", "value"),
    [
        ("out[t] = uint(-1) + sizeof(ushort) + sizeof(ulong) + sizeof(ssize_t);", 2**32 + 17),
        ("struct S { uint8_t a; int_fast32_t b; }; out[t] = offsetof(S, b) + INT_MAX % 2 + (FLT_MAX > M_PI);", 6),
        ("out[t] = std::max(std::lround(2.5f), 1L) + std::is_same_v<int, std::int32_t>;", 4),
        ("__nv_bfloat16 b = 3.f; half h = 2.f; out[t] = float(b) * float(h);", 6),
        ("out[t] = __int128_t(t + 3) * (1ull << 63) >> 62;", 6),
        (
            "int a[__builtin_ctz(8)]; out[t] = sizeof a + 100 * __builtin_clz(t + 5) + __builtin_popcountll(~0ull - t);",
            2976,
        ),
        ('__asm__ __volatile__("mov.u64 %0, 7;" : "=l"(out[t]));', 7),
        ('asm __volatile__("mov.u64 %0, 8;" : "=l"(out[t]));', 8),
    ],
    ids=["sys/types.h", "C", "std", "16-bit floats", "int128", "bit counts", "__asm__", "__volatile__"],
)
def test_what_nvcc_declares_needs_no_include(device, body, value):
    assert per_thread(device, body, threads=1) == [value]


@on(89)
def test_a_source_may_declare_those_names_in_its_own_way(device):
    before = """
        #include <cuda_runtime.h>
        #include <type_traits>
        struct uint { int x; };
        typedef unsigned long long ulong;
        namespace std { template <class, class> struct is_same { static const int value = 7; }; }
        int cudaGridDependencySynchronize() { return 30; }
    """
    body = "out[t] = uint{100}.x + ushort(0) + std::is_same<int, int>::value + cudaGridDependencySynchronize();"
    assert per_thread(device, body, before, threads=1) == [137]


@on(89)
@pytest.mark.parametrize("before", ["", "#include <math.h>"])
def test_infinity_is_a_constant(device, before, caplog):
    assert per_thread(device, "constexpr float low = -INFINITY; out[t] = low < t - 3e38f;", before, threads=1) == [1]
    assert caplog.messages == []


def test_the_toolkit_sees_a_sources_own_stdint(write):
    own = "#pragma once\ntypedef unsigned uint32_t;\ntypedef unsigned long uint64_t;"
    folder = write("include/stdint.h", own).parent
    text = "#include <stdint.h>\n#include <cuda.h>\n__global__ void k(CUtensorMap* map, uint64_t n) {}"
    assert jitcache.from_source(text, include_dirs=[folder]).compile(90).cubin


def test_without_cccl_the_c_headers_work_and_the_cxx_ones_name_it(monkeypatch):
    monkeypatch.setattr(headers, "_other_installs", lambda toolchain: ())
    jitcache.configure(nvrtc=pinned_nvrtc("12.8"))
    optional = "#if __has_include(<type_traits>)\n#include <type_traits>\n#endif\n#include <cuda.h>"
    assert jitcache.from_source(including("c") + optional + EMPTY).compile(89).cubin
    for text in ("#include <type_traits>" + EMPTY, "__global__ void k(int* x) { *x = std::min(*x, 1); }"):
        with pytest.raises(CompileError, match="pip install nvidia-cuda-cccl-cu12"):
            jitcache.from_source(text).compile(89)


def test_the_wheels_cute_compiles_with_the_newest_cccl():
    jitcache.configure(nvrtc=pinned_nvrtc("13.5"))
    text = "#include <cute/layout.hpp>\nstatic_assert(cute::size(cute::complement(cute::Layout<cute::_4, cute::_2>{})) == 2);"
    assert jitcache.from_source(text + EMPTY).compile(80).cubin


@pytest.mark.parametrize("include_dirs", [[], [CUTLASS]], ids=["wheel", "checkout"])
@pytest.mark.parametrize("major", [0, -1], ids=["CUDA 12", "CUDA 13"])
def test_cute_and_cutlass_compile(include_dirs, major):
    jitcache.configure(nvrtc=discovery.discover().toolchains[major].library)
    text = """
        #include <cute/layout.hpp>
        #include <cutlass/arch/mma_sm80.h>  // its "mma.h" is its sibling, and not the toolkit's
        #include CUDA_STD_HEADER(cstdint)
        static_assert(cute::size(cute::Layout<cute::Shape<cute::_4, cute::_8>>{}) == 32);
    """
    assert jitcache.from_source(text + EMPTY, include_dirs=include_dirs).compile(80).cubin


@pytest.mark.parametrize(("header", "package"), [("cute/tensor.hpp", "cutlass"), ("curand_kernel.h", "curand")])
def test_a_missing_library_names_its_package(header, package, monkeypatch):
    monkeypatch.setattr(libraries, "_cutlass_in", lambda folders: None)
    with pytest.raises(CompileError, match=f"pip install nvidia-{package}"):
        jitcache.from_source(f"#include <{header}>" + EMPTY).compile(80)


def test_an_installed_curand_is_found_and_an_edit_of_it_is_a_miss(write, monkeypatch):
    header = write("site/nvidia/curand/include/curand_kernel.h", "#define DRAWN 111")
    folders = [*discovery.package_dirs(), str(header.parents[3])]
    monkeypatch.setattr(discovery, "package_dirs", lambda: folders)
    text = "#include <curand_kernel.h>\n__global__ void k(int* x) { *x = DRAWN; }"
    assert ", 111;" in jitcache.from_source(text).compile(89).ptx
    header.write_text("#define DRAWN 222")
    libraries.curand_digest.cache_clear()  # as in a new process
    assert ", 222;" in jitcache.from_source(text).compile(89).ptx
