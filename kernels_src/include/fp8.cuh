// The 8-bit float e4m3: by instruction from sm_89, and in software before it.
#pragma once

#include "half2.cuh"

namespace jitcache {

constexpr float kLargestE4m3 = 448;

struct e4m3 {
  unsigned char bits;
};

// Two of the four in `word`, the upper or the lower, laid out as a pair of T. The exponent keeps its bias, so they are
// too small by 2^8 in float16, and by 2^120 in bfloat16.
template <typename T>
__device__ u32 spread(u32 word, bool upper) {
  constexpr u32 kShift = kSame<T, f16> ? 1 : 4;
  const u32 pair = __byte_perm(word, 0, upper ? 0x3424 : 0x1404), magnitudes = (pair & ~kBothSigns) >> kShift;
  // Only NaN's code, all ones, carries. The carry fills the rest of the exponent.
  const u32 carries = (magnitudes + (0x100 * kBothHalves >> kShift)) & (kBothSigns >> kShift);
  return (pair & kBothSigns) | magnitudes | carries * ((1 << kShift) - 1);
}

// The same two, converted exactly.
template <typename T>
__device__ u32 widen(u32 word, bool upper) {
#if __CUDA_ARCH__ >= 890
  if constexpr (kSame<T, f16>) {
    u32 halves;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(static_cast<u16>(upper ? word >> 16 : word)));
    return halves;
  }
#endif
  return fma_x2<T>(spread<T>(word, upper), (kSame<T, f16> ? 0x5c00 : 0x7b80) * kBothHalves, kBothSigns);
}

__device__ inline float to_float(e4m3 value) {
  return __uint_as_float(spread<bf16>(value.bits, false) << 16) * 0x1p120f;
}

// Saturates at 448.
template <>
__device__ inline e4m3 from_float<e4m3>(float value) {
#if __CUDA_ARCH__ >= 890
  u16 pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %1;" : "=h"(pair) : "f"(value));
  return {static_cast<unsigned char>(pair)};
#else
  constexpr float kSmallestNormal = 0x1p-6f, kSubnormalsPerUnit = 512;
  constexpr u32 kDropped = 20, kBiasDifference = 120 << 3;
  if (value != value) return {0x7f};
  const float magnitude = fminf(fabsf(value), kLargestE4m3);
  const u32 bits = __float_as_uint(magnitude), to_even = (1 << (kDropped - 1)) - 1 + (bits >> kDropped & 1);
  const u32 code = magnitude < kSmallestNormal ? __float2uint_rn(magnitude * kSubnormalsPerUnit)
                                               : ((bits + to_even) >> kDropped) - kBiasDifference;
  return {static_cast<unsigned char>(code | (__float_as_uint(value) >> 24 & 0x80))};
#endif
}

}  // namespace jitcache
