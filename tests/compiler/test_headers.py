"""What users' kernels include, compiled and run."""

import pytest
from support import ROOT, pinned_nvrtc
from support.devices import Emulated, on
from support.kernels import per_thread

import jitcache
from jitcache.compiler import discovery, headers

STANDARD = sorted(path.name for path in (ROOT / "kernels_src/std").iterdir())
TOOLKIT = [
    "cuda_fp16.h",
    "cuda_bf16.h",
    "cuda_fp8.h",
    "cuda/std/cstdint",
    "cuda/std/limits",
    "cuda/std/cmath",
    "cooperative_groups.h",
    "mma.h",
]


def including(names):
    return "".join(f"#include <{name}>\n" for name in names)


@on(89)
@pytest.mark.parametrize("order", [(STANDARD, TOOLKIT), (TOOLKIT, STANDARD)], ids=["standard first", "toolkit first"])
def test_standard_and_toolkit_headers_mix_in_any_order(device, order):
    body = """
        static_assert(sizeof(std::uint16_t) == 2 && INT64_MIN < INT_MIN && UINT32_MAX + 1 == 0 && FLT_EPSILON == 0x1p-23f);
        static_assert(FLT_MAX == cuda::std::numeric_limits<float>::max() && DBL_MIN == 0x1p-1022);
        out[t] = std::floor(100 * M_PI) + std::isinf(-INFINITY * (t + 1)) + isnan(NAN) + cuda::std::abs(-t);
    """
    assert per_thread(device, body, including(order[0] + order[1]), threads=2) == [316, 317]


def test_the_standard_headers_need_no_toolkit_under_any_nvrtc():
    for nvrtc in (pinned_nvrtc("12.8"), pinned_nvrtc("13.0"), discovery.discover().toolchains[1].library):
        jitcache.configure(nvrtc=nvrtc)
        kernel = jitcache.from_source(
            including(STANDARD) + "__global__ void k(uint8_t* x, int64_t n) { *x = FLT_MAX; }"
        )
        assert str(kernel.compile(89).signature) == "(unsigned char* x, long long n)"


@pytest.mark.parametrize(
    ("header", "package"), [("cub/block/block_scan.cuh", "cccl"), ("cooperative_groups.h", "cccl"), ("mma.h", "nvcc")]
)
def test_a_missing_header_names_the_package_to_install(header, package, monkeypatch):
    monkeypatch.setattr(headers, "_other_installs", lambda toolchain: ())
    jitcache.configure(nvrtc=pinned_nvrtc("12.8"))
    with pytest.raises(jitcache.CompileError, match=f"pip install nvidia-cuda-{package}-cu12"):
        jitcache.from_source(including([header]) + "__global__ void k() {}").compile(89)


HALF = "#include <cuda_fp16.h>\n#include <cuda_bf16.h>"
GROUPS = "#include <cooperative_groups.h>\n#include <cooperative_groups/reduce.h>\nnamespace cg = cooperative_groups;"


each_library = pytest.mark.parametrize(
    ("before", "body", "reference"),
    [
        (
            HALF,
            "__half2 v = __floats2half2_rn(t, 2); v = __hmax2(__hfma2(v, v, v), -v); out[t] = float(v.x) + float(v.y) + __hbgt2(v, v);",
            lambda t: t * t + t + 6,
        ),
        (
            HALF,
            "__nv_bfloat162 v{float(t % 8), 3.f}; v = v * v - v; out[t] = float(v.x + v.y) + float(hsqrt(__nv_bfloat16(4.f)));",
            lambda t: t % 8 * (t % 8 - 1) + 8,
        ),
        (
            HALF,
            "__shared__ __half s[2]; s[0] = s[1] = 0; __syncthreads(); atomicAdd((__half2*)s, __half2(1, 2)); __syncthreads(); out[t] = float(s[1]) + float(hexp(__half(0)) / __half(0.5f));",
            lambda t: 66,
        ),
        (
            GROUPS,
            "auto tile = cg::tiled_partition<8>(cg::this_thread_block()); out[t] = cg::reduce(tile, t, cg::plus<int>());",
            lambda t: 64 * (t // 8) + 28,
        ),
        (GROUPS, "if (t % 2) out[t] = cg::coalesced_threads().thread_rank();", lambda t: t % 2 * (t // 2)),
        (
            "#include <cub/block/block_scan.cuh>",
            "using S = cub::BlockScan<int, 32>; __shared__ S::TempStorage s; int v; S(s).InclusiveSum(t, v); out[t] = v;",
            lambda t: t * (t + 1) // 2,
        ),
        (
            "#include <cub/block/block_radix_sort.cuh>",
            "using S = cub::BlockRadixSort<int, 32, 1>; __shared__ S::TempStorage s; int v[] = {t * 7 % 32 - 5}; S(s).Sort(v); out[t] = *v;",
            lambda t: t - 5,
        ),
        (
            "#include <cuda/std/complex>\n#include <cuda/std/array>",
            "cuda::std::array<cuda::std::complex<double>, 2> z{{{3.0 * t, 4.0 * t}, {0, 1}}}; out[t] = round(abs(z[0] * z[1]));",
            lambda t: 5 * t,
        ),
    ],
    ids=["half2", "bfloat162", "half atomics", "tiles", "coalesced", "cub scan", "cub sort", "cuda::std"],
)


@on(61, 120)
@each_library
def test_the_toolkits_libraries_run(device, before, body, reference):
    assert per_thread(device, body, before, threads=32) == [reference(t) for t in range(32)]


@on(90)
@each_library
def test_cuda_13s_libraries_run_too(device, before, body, reference):
    jitcache.configure(nvrtc=discovery.discover().toolchains[-1].library)
    assert per_thread(device, body, before, threads=32) == [reference(t) for t in range(32)]


@each_library
def test_the_newest_releases_libraries_run_too(lasting_cache, before, body, reference):
    jitcache.configure(nvrtc=pinned_nvrtc("13.5"))
    assert per_thread(Emulated(90), body, before, threads=32) == [reference(t) for t in range(32)]
