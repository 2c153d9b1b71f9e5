// Arithmetic on two 16-bit floats in one register.
#pragma once

#include "numeric.cuh"

namespace jitcache {

constexpr bool kHasFastHalves = __CUDA_ARCH__ != 610;  // where they run at a 64th of float32's speed

constexpr u32 kBothHalves = 0x00010001;           // times 16 bits, gives a pair of them
constexpr u32 kBothSigns = 0x8000 * kBothHalves;  // also -0, which as an addend makes an FMA a product

template <typename A, typename B>
constexpr bool kSame = false;
template <typename A>
constexpr bool kSame<A, A> = true;

// a * b + c. bfloat16 needs sm_80.
template <typename T>
__device__ u32 fma_x2(u32 a, u32 b, u32 c) {
  u32 result;
  if constexpr (kSame<T, f16>) {
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  } else {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  }
  return result;
}

}  // namespace jitcache
