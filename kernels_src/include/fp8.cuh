// The 8-bit float e4m3: by instruction from sm_89, and in software before it.
#pragma once

#include "half2.cuh"
#include "pack.cuh"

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
  constexpr u32 kTop = kBothSigns >> kShift,
                kUnit = 0x100 * kBothHalves >> kShift;  // above the magnitude; its last bit
  // Only NaN's code, all ones, carries into kTop when a unit is added. The carry fills the rest of the exponent.
  if constexpr (kSame<T, f16>) {
    u32 pair;  // adding kTop carries each sign one bit up. In C++ this would be merged with the next sum, at a cost
    asm("mad.lo.u32 %0, %1, 128, %2;" : "=r"(pair) : "r"(__byte_perm(word, 0, upper ? 0x4342 : 0x4140)), "n"(kTop));
    return pair ^ ((pair + kUnit) & kTop);
  } else {
    u32 extended;  // two bytes, each with its sign extended to 16 bits
    asm("prmt.b32 %0, %1, 0, %2;" : "=r"(extended) : "r"(word), "r"(upper ? 0xb3a2 : 0x9180));
    const u32 pair = extended << (8 - kShift) & (kBothSigns | (kTop - kUnit));
    return pair | ((pair + kUnit) & kTop) * ((1 << kShift) - 1);
  }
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

// A KV cache holds T, or else e4m3.
template <typename T, bool Fp8Cache>
using CacheElement = typename Conditional<Fp8Cache, e4m3, T>::type;

// The results of `widen_eight` are too small by this factor.
template <typename T>
constexpr float kWidenedUnit = kSame<T, f16> && __CUDA_ARCH__ < 890 ? 256 : 1;

// Convert with no rounding, and with no 16-bit arithmetic before sm_80.
template <typename T>
__device__ Pack<T, 8> widen_eight(Pack<e4m3, 8> chunk) {
  const auto pair = [](u32 word, bool upper) {
    return kWidenedUnit<T> == 1 ? widen<T>(word, upper) : spread<T>(word, upper);
  };
  return {{pair(chunk.bits.x, false), pair(chunk.bits.x, true), pair(chunk.bits.y, false), pair(chunk.bits.y, true)}};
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
