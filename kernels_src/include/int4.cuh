// 4-bit weights, as `quantized_weight` repacks them: W = (q - zero) * scale, with a zero and a scale for each group of K.
#pragma once

#include "half2.cuh"

namespace jitcache {

// Eight neighbours along K. The even ones are in the low half, so that one mask takes a pair for 16-bit arithmetic.
struct u4x8 {
  u32 bits;

  __device__ static constexpr int shift_of(int element) { return element / 2 * 4 + element % 2 * 16; }
};

// A group's scale and zero travel as one float: the zero, from 0 to 15, takes the place of the scale's last bits.
constexpr u32 kZeroBits = 15;

__device__ inline float with_zero(float scale, u32 zero) {
  return __uint_as_float((__float_as_uint(scale) & ~kZeroBits) | zero);
}
__device__ inline float scale_of(float both) { return with_zero(both, 0); }
__device__ inline u32 zero_of(float both) { return __float_as_uint(both) & kZeroBits; }

// (bits & mask) | exponent. Left to itself, the compiler takes two instructions for the two constants.
__device__ inline u32 as_mantissa(u32 bits, u32 mask, u32 exponent) {
  u32 result;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(bits), "r"(mask), "r"(exponent));
  return result;
}

// 128 + zero, and 128 + q. Under that exponent a nibble reads as it is, so no I2F is needed. The second borrows the
// exponent from the first, because PRMT has room for only one constant.
__device__ inline float biased_zero_of(float both) { return __uint_as_float(0x43000000 | zero_of(both) << 16); }

__device__ inline float biased(u4x8 word, int element, float biased_zero) {
  const int shift = u4x8::shift_of(element);
  const u32 bytes = word.bits >> shift % 8 & 0x0f0f0f0f;
  return __uint_as_float(__byte_perm(bytes, __float_as_uint(biased_zero), 0x7044 | shift / 8 << 8));
}

// Elements 2 * pair and the next, dequantised to T with one rounding.
template <typename T>
__device__ u32 dequantize_pair(u4x8 word, int pair, float scale_and_zero) {
  constexpr u32 kOne = (kSame<T, f16> ? 0x3c00 : 0x3f80) * kBothHalves;
  // A nibble reads as it is under the exponent of 1024 in float16, or of 128 in bfloat16. float16 has room to leave
  // every other one four bits up, under the exponent of 64, which saves its shift.
  const int place = kSame<T, f16> ? pair % 2 * 4 : 0;
  const u32 exponent = (place ? 0x5400 : kSame<T, f16> ? 0x6400 : 0x4300) * kBothHalves;
  const u32 both = as_mantissa(word.bits >> (4 * pair - place), 15 * kBothHalves << place, exponent);
  const u32 zero = exponent + zero_of(scale_and_zero) * (kBothHalves << place);
  const u32 difference = fma_x2<T>(both, kOne, kBothSigns + zero);
  return fma_x2<T>(difference, from_float<T>(scale_of(scale_and_zero)).bits * kBothHalves, kBothSigns);
}

}  // namespace jitcache
