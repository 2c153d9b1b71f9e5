#pragma once

// GCC's bit counts, which nvcc takes in constant expressions and NVRTC lacks.
namespace jc_builtin {

constexpr int ones(unsigned long long bits) {
  bits -= (bits >> 1) & 0x5555555555555555;
  bits = (bits & 0x3333333333333333) + ((bits >> 2) & 0x3333333333333333);
  return (((bits + (bits >> 4)) & 0x0f0f0f0f0f0f0f0f) * 0x0101010101010101) >> 56;
}

constexpr int trailing_zeros(unsigned long long bits) { return ones(~bits & (bits - 1)); }

constexpr int width(unsigned long long bits) {
  for (int shift = 1; shift < 64; shift *= 2) bits |= bits >> shift;
  return ones(bits);
}

constexpr int first_set(unsigned long long bits) { return bits ? trailing_zeros(bits) + 1 : 0; }

}  // namespace jc_builtin

#define __builtin_popcount(bits) jc_builtin::ones(static_cast<unsigned>(bits))
#define __builtin_popcountl(bits) jc_builtin::ones(bits)
#define __builtin_popcountll(bits) jc_builtin::ones(bits)
#define __builtin_ctz(bits) jc_builtin::trailing_zeros(static_cast<unsigned>(bits))
#define __builtin_ctzl(bits) jc_builtin::trailing_zeros(bits)
#define __builtin_ctzll(bits) jc_builtin::trailing_zeros(bits)
#define __builtin_clz(bits) (32 - jc_builtin::width(static_cast<unsigned>(bits)))
#define __builtin_clzl(bits) (64 - jc_builtin::width(bits))
#define __builtin_clzll(bits) (64 - jc_builtin::width(bits))
#define __builtin_ffs(bits) jc_builtin::first_set(static_cast<unsigned>(bits))
#define __builtin_ffsl(bits) jc_builtin::first_set(bits)
#define __builtin_ffsll(bits) jc_builtin::first_set(bits)
