"""torch's device-side types, held to what torch's own headers give under nvcc."""

import itertools
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from support import foreign, pinned_nvrtc
from support.devices import emulate, on
from support.kernels import per_thread
from support.ptx import pinned_nvcc

import jitcache
from jitcache import CompileError
from jitcache.compiler import headers

TORCH_INCLUDE = Path(torch.__file__).with_name("include")
# torch.utils.cpp_extension always passes these.
NO_HALF = [f"-D__CUDA_NO_{each}__" for each in ("HALF_OPERATORS", "HALF_CONVERSIONS", "BFLOAT16_CONVERSIONS")]

PAIRS = [("a", "b"), *(pair for other in "fdil" for pair in (("a", other), (other, "a")))]
OPERATORS = ("+", "-", "*", "/", "==", "!=", "<", "<=", ">", ">=")
LIMITS = (
    "min() max() lowest() epsilon() round_error() infinity() quiet_NaN() signaling_NaN() denorm_min() digits digits10 "
    "max_digits10 min_exponent min_exponent10 max_exponent max_exponent10 radix is_signed is_integer is_exact is_iec559 "
    "is_bounded is_modulo is_specialized has_infinity has_quiet_NaN has_signaling_NaN"
)
EXPRESSIONS = [
    *(f"{left} {operator} {right}" for operator in OPERATORS for left, right in PAIRS),
    *(f"copy({left}) {operator}= {right}" for operator in "+-*/" for left, right in PAIRS if left in "afd"),
    *("-a", "+a", "!a", "a * short(i)", "true + a", "a > 0.0", "at::_isnan(f)", "__ldg(&operands[t].a)"),
    *(f"T({each})" for each in ("f", "d", "i", "l", "*(Native*)&a")),
    *(
        f"static_cast<{each}>(a)"
        for each in ("float", "double", "int", "int64_t", "bool", "c10::Half", "c10::BFloat16")
    ),
    *("a.operator Native()", "at::opmath_type<T>(f)", "(at::acc_type<T, true>)f", "(at::acc_type<T, false>)f"),
    *(f"std::{each}(a)" for each in ("abs", "floor", "sqrt")),
    *(f"(gpuAtomic{each}(&(scratch[t] = a), b), scratch[t])" for each in ("Add", "Mul", "Max", "Min")),
    *(
        f"+std::numeric_limits<T>::{each}" if each[-1] != ")" else f"std::numeric_limits<T>::{each}"
        for each in LIMITS.split()
    ),
]
COMPARED = """
#include <ATen/AccumulateType.h>
#include <ATen/OpMathType.h>
#include <ATen/cuda/Atomic.cuh>
#include <limits>

template <class T> struct Operands { T a, b; float f; double d; int64_t l; int i; };

// Stores a result's bits, and a number that tells its type.
template <class R> __device__ void put(uint64_t*& out, R result) {
  uint64_t bits = 0;
  memcpy(&bits, &result, sizeof result);
  *out++ = bits;
  *out++ = 8 * sizeof(R) + 4 * __is_class(R) + 2 * std::is_same_v<R, c10::Half> + std::is_floating_point_v<R>;
}
template <class R> __device__ R& copy(const R& value, R&& room = R()) { return room = value; }

template <class T, class Native> __device__ void compute(uint64_t* out, const Operands<T>* operands, T* scratch) {
  const int t = blockIdx.x * blockDim.x + threadIdx.x;
  auto [a, b, f, d, l, i] = operands[t];
  out += 2 * COUNT * t;
  BODY
}
#define KERNEL(T, Native) extern "C" __global__ void of_##T(uint64_t* out, const void* in, void* scratch) { \\
  compute<c10::T, Native>(out, (const Operands<c10::T>*)in, (c10::T*)scratch); }
KERNEL(Half, __half)
KERNEL(BFloat16, __nv_bfloat16)

// Every 16-bit pattern widens, and so does the float halfway to its neighbour, and those on either side of that.
extern "C" __global__ void conversions(uint32_t* out) {
  const unsigned t = blockIdx.x * blockDim.x + threadIdx.x;
  out += 20 * t;
  const float half = c10::Half(t, c10::Half::from_bits()), next = c10::Half(t + 1, c10::Half::from_bits());
  *out++ = __float_as_uint(half);
  *out++ = __float_as_uint(c10::BFloat16(t, c10::BFloat16::from_bits()));
  for (int step = -1; step <= 1; ++step) {
    *out++ = c10::Half(__uint_as_float(__float_as_uint((half + next) / 2) + step)).x;
    *out++ = c10::BFloat16(__uint_as_float((t << 16) + 0x8000 + step)).x;
    const float f = __uint_as_float((t << 16) + step);
    const c10::Float8_e4m3fn e4m3 = f;
    const c10::Float8_e5m2 e5m2 = f;
    *out++ = e4m3.isnan() ? 1 : e4m3.x;
    *out++ = e5m2.isnan() ? 1 : e5m2.x;
    *out++ = e4m3.isnan() ? 1 : __float_as_uint(e4m3);
    *out++ = e5m2.isnan() ? 1 : __float_as_uint(e5m2);
  }
}
""".replace("COUNT", str(len(EXPRESSIONS))).replace("BODY", "\n".join(f"put(out, {each});" for each in EXPRESSIONS))


def by_nvcc(text, sm, folder):
    """The cubin and the PTX."""
    (source := folder / "theirs.cu").write_text(text)
    command = [pinned_nvcc(12), f"-I{TORCH_INCLUDE}", "-std=c++20", "--expt-relaxed-constexpr", "-w", *NO_HALF]
    subprocess.run([*command, f"-arch=sm_{sm}", "-cubin", "--keep", "-Xptxas=-O0", source], cwd=folder, check=True)
    return source.with_suffix(".cubin").read_bytes(), source.with_suffix(".ptx").read_text()


def operands(dtype):
    """Each pair of edge values, and then random ones."""
    limits, generator = torch.finfo(dtype), np.random.default_rng(0)
    edges = [0, 1, 3, limits.tiny, limits.tiny * limits.eps, limits.max, np.inf, np.nan]
    pairs = list(itertools.product([sign * each for each in edges for sign in (1.0, -1.0)], repeat=2))
    values = np.concatenate([pairs, generator.normal(size=(768, 2)) * 4.0 ** generator.integers(-6, 7, (768, 2))])
    narrow = torch.from_numpy(values).to(dtype).view(torch.uint16).numpy()
    rows = np.zeros(len(values), np.dtype("u2, u2, f4, f8, i8, i4", align=True))
    whole = generator.integers(-(2**62), 2**62, (2, len(values))) >> generator.integers(0, 63, (2, len(values)))
    for name, column in zip(rows.dtype.names, (*narrow.T, values[:, 1], values[:, 1], *whole), strict=True):
        rows[name] = column
    return torch.from_numpy(rows.view(np.uint8))


@pytest.mark.downloads
@pytest.mark.parametrize("sm", [61, 80])  # before and with instructions for bfloat16 and for 16-bit atomics
def test_half_and_bfloat16_give_torchs_bits(sm, tmp_path):
    theirs = by_nvcc(COMPARED, sm, tmp_path)
    emulate(sm)
    ours = jitcache.module(source=COMPARED, options=NO_HALF * (sm == 61))
    for name, dtype in (("of_Half", torch.float16), ("of_BFloat16", torch.bfloat16)):
        actual, expected = torch.zeros(2, 1024, len(EXPRESSIONS), 2, dtype=torch.uint64)
        others = operands(dtype), torch.zeros(1024, dtype=dtype)
        ours[name][8, 128](actual, *others)
        foreign.launch(sm, *theirs, name, (8, 128, 0), [expected, *others])
        differs = (actual.numpy() != expected.numpy()).any(axis=(0, 2))
        assert list(itertools.compress(EXPRESSIONS, differs)) == [], name
        assert actual.numpy()[:, :, 1].all()
    actual, expected = torch.zeros(2, 2**16, 20, dtype=torch.uint32)
    ours["conversions"][256, 256](actual)
    foreign.launch(sm, *theirs, "conversions", (256, 256, 0), [expected])
    np.testing.assert_array_equal(actual.numpy(), expected.numpy())


LAYOUTS = """
#include <ATen/AccumulateType.h>
#include <ATen/core/TensorAccessor.h>
#include <ATen/cuda/PhiloxCudaState.h>
#include <ATen/cuda/detail/TensorInfo.cuh>
#include <c10/util/complex.h>
using namespace at::cuda::detail;

// Each struct is laid over bytes that all differ, so what it reads shows where its fields are.
template <class S, class Read> __device__ void show(int64_t*& out, const void* bytes, Read read) {
  *out++ = sizeof(S) * 100 + alignof(S);
  read(*(const S*)bytes);
}
template <class S> __device__ void accessor(int64_t*& out, const void* bytes, int rank) {
  show<S>(out, bytes, [&](const S& s) {
    *out++ = (int64_t)s.data();
    for (int dim = 0; dim < rank; ++dim) *out++ = s.size(dim), *out++ = s.stride(dim);
  });
}
template <class Index> __device__ void info(int64_t*& out, const void* bytes) {
  show<TensorInfo<float, Index>>(out, bytes, [&](const auto& s) {
    *out++ = (int64_t)s.data, *out++ = s.sizes[24], *out++ = s.strides[1], *out++ = s.dims;
    *out++ = IndexToOffset<float, Index, 3>::get(Index(-3) / 2, s);
  });
}
extern "C" __global__ void k(int64_t* out, const void* bytes) {
  accessor<at::PackedTensorAccessor32<c10::Half, 1>>(out, bytes, 1);
  accessor<at::PackedTensorAccessor32<float, 3, at::RestrictPtrTraits>>(out, bytes, 3);
  accessor<at::PackedTensorAccessor64<double, 2>>(out, bytes, 2);
  accessor<at::GenericPackedTensorAccessor<char, 5, at::DefaultPtrTraits, short>>(out, bytes, 5);
  accessor<at::PackedTensorAccessor<const float, 4, at::RestrictPtrTraits, size_t>>(out, bytes, 4);
  info<unsigned>(out, bytes), info<uint64_t>(out, bytes);
  *out++ = (int64_t)&((const at::PackedTensorAccessor64<float, 3>*)bytes)[0][1][2][3];
  show<at::PhiloxCudaState>(out, bytes, [&](auto& s) { *out++ = s.offset_.val, *out++ = s.offset_intragraph_; });
  show<c10::complex<double>>(out, bytes, [&](auto& s) { *out++ = __double_as_longlong(s.imag()); });
  show<c10::complex<c10::Half>>(out, bytes, [&](auto& s) { *out++ = s.imag().x; });
  show<c10::BFloat16>(out, bytes, [&](auto& s) { *out++ = s.x; });
  *out++ = sizeof(at::acc_type<char, true>) * 100 + sizeof(at::acc_type<bool, true>);
  *out++ = sizeof(at::acc_type<float, false>) * 100 + sizeof(at::acc_type<c10::complex<c10::Half>, true>);
}
"""


@pytest.mark.downloads
def test_the_structs_have_torchs_layout(tmp_path):
    actual, expected = torch.zeros(2, 80, dtype=torch.int64)
    data = torch.from_numpy(np.random.default_rng(0).integers(1, 128, 512, np.uint8))
    foreign.launch(89, *by_nvcc(LAYOUTS, 89, tmp_path), "k", (1, 1, 0), [expected, data])
    jitcache.from_source(LAYOUTS)[1, 1](actual, data)
    assert actual.tolist() == expected.tolist()
    assert actual.count_nonzero() == 64


COMPLEX = {
    "c10": ("c10/util/complex.h", "std"),
    "std": ("complex", "std"),
    "thrust": ("thrust/complex.h", "thrust"),
}


@on(89)
@pytest.mark.parametrize("library", COMPLEX)
def test_complex_numbers_agree_with_numpy(device, library):
    formulas = ["a + b", "2.f - a", "a * b", "a / b", "3.f / a", "F.conj(a) * F.abs(b)", "F.exp(a)", "F.log(a)"]
    formulas += ["F.sqrt(a)", "F.sin(a) - F.cos(b)", "F.pow(a, b)", "F.pow(a, 3.f)"]
    header, namespace = COMPLEX[library]
    body = "".join(f"*out++ = {each.replace('F.', namespace + '::')};" for each in formulas)
    kernel = jitcache.from_source(f"""
        #include <{header}>
        using namespace std;
        using Z = {library}::complex<float>;
        __global__ void k(Z* out, const Z* in) {{
          const Z a = in[2 * threadIdx.x], b = in[2 * threadIdx.x + 1];
          out += {len(formulas) + 1} * threadIdx.x;
          {body}
          *out = exp(a) * sqrt(4.f);
        }}""")
    inputs = torch.randn(32, 2, dtype=torch.complex64, generator=torch.Generator().manual_seed(0))
    out = device.put(torch.zeros(32, len(formulas) + 1, dtype=torch.complex64))
    kernel[1, 32](out, device.put(inputs))
    names = {"F": torch, "a": inputs[:, 0], "b": inputs[:, 1]}
    expected = [eval(each.replace(".f", "."), names) for each in (*formulas, "2 * F.exp(a)")]
    torch.testing.assert_close(out.cpu(), torch.stack(expected, 1), rtol=2e-5, atol=1e-6)


@on(61, 89)
def test_atomics_of_small_types_leave_their_neighbours_alone(device):
    kernel = jitcache.from_source("""
        #include <THC/THCAtomics.cuh>
        __global__ void k(int8_t* bytes, at::Half* halves, int64_t* wide) {
          const int t = threadIdx.x;
          atomicAdd(bytes + t % 3, -1);
          atomicAdd(halves + t % 3, 0.5);
          gpuAtomicMin(wide, 5 - t), atomicAdd(wide + 1, 1ll << 33);
        }""")
    tensors = [device.put(torch.ones(4, dtype=each)) for each in (torch.int8, torch.float16, torch.int64)]
    kernel[1, 64](*tensors)
    assert [each.tolist() for each in tensors] == [[-21, -20, -20, 1], [12, 11.5, 11.5, 1], [-58, 2**39 + 1, 1, 1]]


WIDE_SUM = """
// /// kernel
// entry = "total<T>"
// [params]
// T = ["float", "at::Half", "c10::BFloat16"]
// ///
template <class T> struct Wide { using type = T; };
template <> struct Wide<c10::Half> { using type = float; };
template <class T> __global__ void total(float* out, const T* x, int n) {
  typename Wide<T>::type sum = 0;
  for (int i = 0; i < n; ++i) sum += x[i];
  gpuAtomicAdd(out, sum);
}"""


@on(89)
@pytest.mark.parametrize("start", ["{}", "#ifndef __CUDACC_RTC__\n{}\n#endif"], ids=["included", "guarded"])
def test_a_dtype_selects_torchs_type_and_its_specialisations(device, start):
    kernel = jitcache.from_source(start.format("#include <ATen/cuda/Atomic.cuh>") + WIDE_SUM, T=torch.float16)
    out = device.put(torch.zeros(1))
    kernel[1, 1](out, device.put(torch.full((9,), 511, dtype=torch.float16)), 9)
    assert out.item() == 9 * 511  # float16 cannot hold it


@on(89)
def test_the_helpers_of_torchs_other_headers(device):
    names = ("cuda/detail/KernelUtils.h", "cuda/DeviceUtils.cuh", "cuda/CUDAGraphsUtils.cuh", "ceil_div.h")
    body = """
        at::PhiloxCudaState state;
        state.offset_.val = 1000;
        const at::Half other = WARP_SHFL_XOR(at::Half(t), 1);
        CUDA_KERNEL_LOOP(i, 3) out[i] = other + std::get<1>(at::cuda::philox::unpack(state)) + at::ceil_div(21, 2) * 10;
    """
    assert per_thread(device, body, "".join(f"#include <ATen/{name}>\n" for name in names), 32)[:4] == [
        1111,
        1110,
        1113,
        0,
    ]


@on(89)
def test_a_source_keeps_its_own_stand_ins(device):
    """Before these types were supplied, sources declared their own, or asked whether torch's headers were there."""
    before = """
        #include <cuda_fp16.h>
        #if __has_include(<torch/extension.h>)
        #include <torch/extension.h>
        void host(torch::Tensor);
        #else
        namespace c10 { using Half = __half; }
        #endif
    """
    assert per_thread(device, "out[t] = float(c10::Half(3.f));", before, threads=1) == [3]


@on(89)
@pytest.mark.parametrize(
    ("before", "value"),
    [
        ("__device__ __half operator+(const __half& a, const __half& b) { return __hadd(a, b); }", "at::Half(h + h)"),
        ("", "(h = at::Half(6), __half2float(h))"),
        ("", "float(h + h)"),
    ],
    ids=["its own operators", "no conversions", "CUDA's operators"],
)
def test_a_source_may_rely_on_torchs_flags_for_half_or_on_their_absence(device, before, value):
    body = f"__half h = __float2half(3); out[t] = {value};"
    assert per_thread(device, body, f"#include <torch/extension.h>\n{before}", threads=1) == [6]


def test_a_sources_own_overloads_are_preferred():
    text = """
        #include <torch/extension.h>
        #include <ATen/cuda/Atomic.cuh>
        __device__ void atomicAdd(at::Half*, at::Half) { asm("pmevent 1;"); }
        __device__ bool operator<(at::Half, at::Half) { asm("pmevent 2;"); return true; }
        __global__ void k(at::Half* x) { if (x[0] < x[1]) atomicAdd(x, x[1]); }"""
    assert jitcache.from_source(text).compile(89).ptx.count("pmevent") == 2


@pytest.mark.parametrize("release", ["12.1", "13.5"])
def test_every_part_compiles_under_the_oldest_and_the_newest_nvrtc(release, monkeypatch, caplog):
    """torch's own wheels bring no libcu++, so only what is named in std needs it."""
    monkeypatch.setattr(headers, "_other_installs", lambda toolchain: ())
    jitcache.configure(nvrtc=pinned_nvrtc(release))
    names = ("ATen/cuda/Atomic.cuh", "THC/THCDeviceUtils.cuh", "torch/extension.h")
    kernel = """
        C10_LAUNCH_BOUNDS_2(512, 4) __global__ void k(torch::PackedTensorAccessor32<torch::Half, 2> x, at::BFloat16* y) {
          CUDA_KERNEL_ASSERT(x[0][0] > 0.0 && CUDA_VERSION > 12000);
          gpuAtomicAdd(y, std::exp(c10::complex<float>(WARP_SHFL_DOWN(x[1][2], 1) * 2)).real());
        }"""
    assert jitcache.from_source("".join(f"#include <{name}>\n" for name in names) + kernel, entry="k").compile(75).cubin
    assert caplog.messages == []


def test_a_part_of_torch_that_is_not_supplied_is_named_as_that():
    text = (
        "#include <ATen/native/cuda/MemoryAccess.cuh>\n__global__ void k() { at::native::memory::policies::unroll u; }"
    )
    with pytest.raises(CompileError, match="jitcache supplies only some of torch's device code"):
        jitcache.from_source(text).compile(89)
