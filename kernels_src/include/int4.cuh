// Integer weights, as `quantized_weight` repacks them: W = (q - zero) * scale, with a zero and a scale for each group of K.
#pragma once

#include "half2.cuh"
#include "pack.cuh"

namespace jitcache {

// An element of an array of weights whose groups are multiples of `Group`: one byte, or a word of eight nibbles.
template <int Bits, int Group>
struct Quantized {
  static constexpr int kBits = Bits, kGroup = Group;

  typename Conditional<Bits == 4, u32, unsigned char>::type bits;

  // Where a word holds each of its weights. Even nibbles are in the low half, so that one mask takes a pair of neighbours
  // for 16-bit arithmetic.
  __device__ static constexpr int shift_of(int element) {
    return Bits == 4 ? element / 2 * 4 + element % 2 * 16 : element * 8;
  }
};

using u4x8 = Quantized<4, 32>;

// A group's scale and zero travel as one float: the zero takes the place of the scale's last `Bits` bits.
template <int Bits = 4>
__device__ float with_zero(float scale, u32 zero) {
  return __uint_as_float((__float_as_uint(scale) & ~0u << Bits) | zero);
}
template <int Bits>
__device__ float scale_of(float both) {
  return with_zero<Bits>(both, 0);
}
template <int Bits>
__device__ u32 zero_of(float both) {
  return __float_as_uint(both) & ~(~0u << Bits);
}

// (bits & mask) | exponent. Left to itself, the compiler takes two instructions for the two constants.
__device__ inline u32 as_mantissa(u32 bits, u32 mask, u32 exponent) {
  u32 result;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(bits), "r"(mask), "r"(exponent));
  return result;
}

// The zero and q, plus 128 for nibbles or 2^23 for bytes. Under that exponent they read as they are, so no I2F is needed.
// The second borrows the exponent from the first, because PRMT has room for only one constant.
template <int Bits>
__device__ float biased_zero_of(float both) {
  return __uint_as_float(Bits == 4 ? 0x43000000 | zero_of<4>(both) << 16 : 0x4b000000 | zero_of<8>(both));
}

template <int Bits>
__device__ float biased(u32 word, int element, float biased_zero) {
  const int shift = Quantized<Bits, 32>::shift_of(element);
  const u32 bytes = Bits == 4 ? word >> shift % 8 & 0x0f0f0f0f : word;
  const u32 selector = Bits == 4 ? 0x7044 | shift / 8 << 8 : 0x7550 | shift / 8;
  return __uint_as_float(__byte_perm(bytes, __float_as_uint(biased_zero), selector));
}

// q - zero, exactly.
template <int Bits>
__device__ float centred(u32 word, int element, float scale_and_zero) {
  const float zero = biased_zero_of<Bits>(scale_and_zero);
  return biased<Bits>(word, element, zero) - zero;
}

// A word's nibbles as bytes, each plus `offset`: elements 0, 4, 1 and 5, and then 2, 6, 3 and 7.
__device__ inline uint2 offset_bytes(u32 word, u32 offset) {
  // With the mask hidden from the compiler, each half of the result takes one more instruction.
  const u32 upper = opaque(word & 0xf0f0f0f0), offsets = __byte_perm(offset, 0, 0);
  return {word - upper + offsets, (upper >> 4) + offsets};
}

// Bytes 2 * pair and the next, dequantised to T with one rounding.
template <typename T>
__device__ u32 dequantize_bytes(u32 word, int pair, float scale_and_zero) {
  const float scale = scale_of<8>(scale_and_zero);
  if constexpr (kSame<T, f16>) {
    // Under the exponent of 64 a byte counts sixteenths, which also keeps a small scale out of the subnormal range.
    constexpr u32 kExponent = 0x5400 * kBothHalves, kOne = 0x3c00 * kBothHalves;
    const u32 both = __byte_perm(word, kExponent, pair ? 0x5352 : 0x5150);
    const u32 difference = fma_x2<T>(both, kOne, kBothSigns + kExponent + zero_of<8>(scale_and_zero) * kBothHalves);
    return fma_x2<T>(difference, from_float<T>(16 * scale).bits * kBothHalves, kBothSigns);
  } else {  // bfloat16's mantissa has no room for a byte
    return Pack<T, 2>::of([&](int i) { return centred<8>(word, 2 * pair + i, scale_and_zero) * scale; }).bits;
  }
}

// The same for nibbles.
template <typename T>
__device__ u32 dequantize_nibbles(u32 word, int pair, float scale_and_zero) {
  constexpr u32 kOne = (kSame<T, f16> ? 0x3c00 : 0x3f80) * kBothHalves;
  // A nibble reads as it is under the exponent of 1024 in float16, or of 128 in bfloat16. float16 has room to leave
  // every other one four bits up, under the exponent of 64, which saves its shift.
  const int place = kSame<T, f16> ? pair % 2 * 4 : 0;
  const u32 exponent = (place ? 0x5400 : kSame<T, f16> ? 0x6400 : 0x4300) * kBothHalves;
  const u32 both = as_mantissa(word >> (4 * pair - place), 15 * kBothHalves << place, exponent);
  const u32 zero = exponent + zero_of<4>(scale_and_zero) * (kBothHalves << place);
  const u32 difference = fma_x2<T>(both, kOne, kBothSigns + zero);
  return fma_x2<T>(difference, from_float<T>(scale_of<4>(scale_and_zero)).bits * kBothHalves, kBothSigns);
}

}  // namespace jitcache
