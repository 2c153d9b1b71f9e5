// The 8-bit float e4m3: by instruction from sm_89, and in software before it.
#pragma once

#include "numeric.cuh"

namespace jitcache {

constexpr float kLargestE4m3 = 448;

struct e4m3 {
  unsigned char bits;
};

// Two of them, in the low half of `pair`, as two halves.
__device__ inline u32 widen(u32 pair) {
  u32 halves;
#if __CUDA_ARCH__ >= 890
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(static_cast<u16>(pair)));
#else
  // In a half's place, the bits are right but for the exponent's bias, which a factor of 256 makes up.
  constexpr u32 kSigns = 0x80008000, kMagnitudes = 0x3f803f80, kTopExponents = 0x40004000, kTwice256 = 0x5c005c00;
  const u32 spread = __byte_perm(pair, 0, 0x1404), magnitudes = spread >> 1 & kMagnitudes;
  const u32 nans = (magnitudes + 0x00800080) & kTopExponents;  // only all ones carries
  asm("mul.f16x2 %0, %1, %2;" : "=r"(halves) : "r"((spread & kSigns) | magnitudes | nans), "r"(kTwice256));
#endif
  return halves;
}

// Not through `widen`: half arithmetic on sm_61 runs at a 64th of the speed.
__device__ inline float to_float(e4m3 value) {
  const u32 magnitude = value.bits & 0x7f;
  const float unsigned_value =
      magnitude == 0x7f ? __int_as_float(0x7fffffff) : __uint_as_float(magnitude << 20) * 0x1p120f;
  return value.bits & 0x80 ? -unsigned_value : unsigned_value;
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

// How a tile of them is named to mma_qk, which counts in 16-bit units.
template <bool Native>
struct e4m3x2 {
  u16 bits;
};

}  // namespace jitcache
