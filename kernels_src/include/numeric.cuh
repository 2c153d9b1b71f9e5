// The element types, and their conversions to and from float.
//
// Built-in kernels include no toolkit header: cuda_fp16.h and cuda_bf16.h would double the compile time.
#pragma once

namespace jitcache {

using i64 = long long;
using u32 = unsigned int;
using u16 = unsigned short;

struct f16 {
  u16 bits;
};

struct bf16 {
  u16 bits;
};

__device__ inline float to_float(float value) { return value; }

__device__ inline float to_float(f16 value) {
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(value.bits));
  return result;
}

__device__ inline float to_float(bf16 value) { return __uint_as_float(u32{value.bits} << 16); }

// Rounds to nearest, ties to even.
template <typename T>
__device__ T from_float(float value);

template <>
__device__ inline float from_float<float>(float value) {
  return value;
}

template <>
__device__ inline f16 from_float<f16>(float value) {
  f16 result;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result.bits) : "f"(value));
  return result;
}

template <>
__device__ inline bf16 from_float<bf16>(float value) {
  bf16 result;
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(result.bits) : "f"(value));
#else
  constexpr u16 kNaN = 0x7fff;  // also one less than half of what is rounded away
  const u32 bits = __float_as_uint(value);
  result.bits = value != value ? kNaN : (bits + kNaN + (bits >> 16 & 1)) >> 16;
#endif
  return result;
}

// Hides where an integer came from, so that the compiler neither rederives it nor keeps what it has derived from it.
template <typename Integer>
__device__ Integer opaque(Integer value) {
  if constexpr (sizeof(Integer) == 8) {
    asm volatile("" : "+l"(value));
  } else {
    asm volatile("" : "+r"(value));
  }
  return value;
}

template <typename T>
__device__ const T* opaque(const T* global) {
  return static_cast<const T*>(__cvta_global_to_generic(opaque(__cvta_generic_to_global(global))));
}

template <bool Condition, typename Yes, typename No>
struct Conditional {
  using type = Yes;
};
template <typename Yes, typename No>
struct Conditional<false, Yes, No> {
  using type = No;
};

}  // namespace jitcache
