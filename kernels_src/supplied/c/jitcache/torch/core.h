// The parts of torch that device code uses, with torch's names, layouts and results. Each of torch's headers leads
// here. A name outside torch's namespaces, which a source may have declared itself, has a header of its own.
#pragma once

#include <cuda.h>  // torch's headers include it, and sources test CUDA_VERSION
#include <jitcache/torch/accessors.h>
#include <jitcache/torch/complex.h>
#include <jitcache/torch/floats.h>

#include <climits>
#include <cmath>

#ifndef TORCH_VERSION_MAJOR  // the release that the tests compare with
#define TORCH_VERSION_MAJOR 2
#define TORCH_VERSION_MINOR 13
#define TORCH_VERSION_PATCH 0
#endif

#define C10_HOST __host__
#define C10_DEVICE __device__
#define C10_HOST_DEVICE __host__ __device__
#define C10_ALWAYS_INLINE __forceinline__
#define C10_NOINLINE __noinline__
#define C10_RESTRICT __restrict__
#define C10_UNUSED [[maybe_unused]]
#define C10_LIKELY(condition) (static_cast<bool>(condition))
#define C10_UNLIKELY(condition) (static_cast<bool>(condition))
#define C10_WARP_SIZE 32
#define CUDA_KERNEL_ASSERT(condition) ((condition) ? void() : __trap())
#define CUDA_KERNEL_ASSERT_MSG(condition, message) CUDA_KERNEL_ASSERT(condition)

#define C10_MAX_THREADS_PER_BLOCK(threads) ((threads) > 1024 ? 256 : (threads))
#define C10_MIN_BLOCKS_PER_SM(threads, blocks) jc_torch::blocks_that_fit(threads, blocks)
#define C10_LAUNCH_BOUNDS_0 __launch_bounds__(256, 4)
#define C10_LAUNCH_BOUNDS_1(threads) __launch_bounds__(C10_MAX_THREADS_PER_BLOCK(threads))
#define C10_LAUNCH_BOUNDS_2(threads, blocks) \
  __launch_bounds__(C10_MAX_THREADS_PER_BLOCK(threads), C10_MIN_BLOCKS_PER_SM(threads, blocks))

namespace jc_torch {

constexpr int blocks_that_fit(int threads, int wanted) {
  constexpr int sm = __CUDA_ARCH__ / 10;
  constexpr int resident = sm == 75 ? 1024 : (sm > 80 && sm < 90) || sm >= 110 ? 1536 : 2048;
  return threads * wanted > resident ? (resident + threads - 1) / threads : wanted;
}

}  // namespace jc_torch

namespace at {

using namespace c10;

// The type in which an operator computes.
template <class Scalar>
struct OpMathType {
  using type = jc_torch::Select<jc_torch::kIsNarrow<Scalar>, float, Scalar>;
};

template <>
struct OpMathType<complex<Half>> {
  using type = complex<float>;
};

template <class Scalar>
using opmath_type = typename OpMathType<Scalar>::type;

// The type in which a reduction sums.
template <class Scalar, bool OnGpu>
struct AccumulateType {
  using type = jc_torch::Select<jc_torch::kIsInteger<Scalar>, int64_t, opmath_type<Scalar>>;
};

template <bool OnGpu>
struct AccumulateType<bool, OnGpu> {
  using type = bool;
};

template <>
struct AccumulateType<__half, true> {
  using type = float;
};

template <>
struct AccumulateType<float, false> {
  using type = double;
};

template <>
struct AccumulateType<complex<float>, false> {
  using type = complex<double>;
};

template <class Scalar, bool OnGpu>
using acc_type = typename AccumulateType<Scalar, OnGpu>::type;

template <class Scalar>
__device__ bool _isnan(Scalar value) {
  return value != value;
}

template <class Scalar>
__device__ bool _isinf(Scalar value) {
  return ::isinf(static_cast<double>(value));
}

template <class Integer>
constexpr Integer ceil_div(Integer count, Integer size) {
  return (count + size - 1) / size;
}

template <class Integer>
constexpr Integer round_up(Integer count, Integer size) {
  return at::ceil_div(count, size) * size;
}

// A generator's seed and offset. In a captured graph they are read from device memory.
struct PhiloxCudaState {
  union Payload {
    uint64_t val;
    int64_t* ptr;
  };

  Payload seed_{};
  Payload offset_{};
  uint64_t offset_intragraph_ = 0;
  bool captured_ = false;
};

namespace native {}

}  // namespace at

namespace c10::cuda::compat {

using ::abs, ::ceil, ::copysign, ::exp, ::floor, ::log, ::log1p, ::max, ::min, ::normcdf, ::pow, ::rsqrt, ::sincos,
    ::sqrt, ::tan, ::tanh;

}  // namespace c10::cuda::compat

namespace at::cuda {
using namespace c10::cuda;
}

namespace torch {

using namespace at;

namespace headeronly {
using namespace c10;
}

}  // namespace torch
