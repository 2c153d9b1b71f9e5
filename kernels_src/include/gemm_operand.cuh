// A GEMM's operands in global memory: rows that run along K, read in chunks of 16 bytes.
#pragma once

#include "fp8.cuh"
#include "int4.cuh"
#include "pack.cuh"

namespace jitcache {

// FP8's sums move to float32 totals after this much of K: it is a block scale's width, and Ada's FP8 `mma` keeps only 13
// bits of its accumulator.
constexpr int kPromotionK = 128;

template <typename G>
constexpr int kChunkSize = kSame<G, u4x8> ? 32 : kVectorBytes / sizeof(G);

template <typename G>
struct GemmRow {
  const G* values;
  const float* scales;  // one for each group of K, or null

  __device__ const G* at(u32 k) const { return values + (kSame<G, u4x8> ? k / 8 : k); }
};

// The part of K that a block sums over.
struct KRange {
  int first, end;
  u32 group_reciprocal;  // 2^32 over the size of a group, rounded up; 0 if all of K is one group

  // Clamped, so that a prefetch may run past the end.
  __device__ u32 group_of(int k) const { return __umulhi(min(k, end - 1) / 16u * 16, group_reciprocal); }
};

template <typename G>
struct Chunk {
  uint4 bits;

  // The first `count` elements, and zeros for the rest. If Vectorized, `from` is aligned, and it is all or none.
  template <bool Vectorized>
  __device__ static Chunk load(const G* from, int count) {
    if constexpr (Vectorized || kSame<G, u4x8>) {
      return {count > 0 ? __ldg(reinterpret_cast<const uint4*>(from)) : uint4{}};
    } else {
      G elements[kChunkSize<G>];
#pragma unroll
      for (int i = 0; i < kChunkSize<G>; ++i) elements[i] = i < count ? from[i] : G{};
      return {bit_cast<uint4>(elements)};
    }
  }

  __device__ u32 word(int i) const { return i == 0 ? bits.x : i == 1 ? bits.y : i == 2 ? bits.z : bits.w; }

  // Before any scale or zero.
  __device__ float element(int i, float biased_zero = 0) const {
    if constexpr (kSame<G, u4x8>) {
      return biased({word(i / 8)}, i % 8, biased_zero);
    } else if constexpr (kSame<G, e4m3> && kHasFastHalves) {
      return Pack<f16, 2>{widen<f16>(word(i / 4), i / 2 % 2)}[i % 2];
    } else if constexpr (kSame<G, e4m3>) {
      return Pack<bf16, 2>{spread<bf16>(word(i / 4), i / 2 % 2)}[i % 2] * 0x1p120f;
    } else {
      return Pack<G, kChunkSize<G>>{bits}[i];
    }
  }

  // The 32 bits at `index` of the chunk converted to E. 4-bit weights get their scale here; FP8's goes on the sums.
  template <typename E>
  __device__ u32 converted(int index, float scale_and_zero) const {
    if constexpr (kSame<G, E>) {
      return word(index);
    } else if constexpr (kSame<E, float> && kSame<G, u4x8>) {
      const float zero = biased_zero_of(scale_and_zero);
      return __float_as_uint((element(index, zero) - zero) * scale_of(scale_and_zero));
    } else if constexpr (kSame<E, float>) {
      return __float_as_uint(element(index));
    } else if constexpr (kSame<G, u4x8>) {
      return dequantize_pair<E>({word(index / 4)}, index % 4, scale_and_zero);
    } else {
      return widen<E>(word(index / 2), index % 2);
    }
  }
};

}  // namespace jitcache
