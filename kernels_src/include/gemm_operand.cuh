// A GEMM's operands in global memory: rows that run along K, read in chunks of up to 16 bytes.
#pragma once

#include "fp8.cuh"
#include "int4.cuh"
#include "pack.cuh"

namespace jitcache {

// FP8's sums move to float32 totals after this much of K: it is a block scale's width, and Ada's FP8 `mma` keeps only 13
// bits of its accumulator.
constexpr int kPromotionK = 128;

// The type of the weights that go with inputs of T. `Weights` in src/jitcache/ops/gemm.py has the other parameters.
template <typename T, bool Fp8, int Bits, int Group>
using Weight = typename Conditional<Fp8, e4m3, typename Conditional<Bits == 16, T, Quantized<Bits, Group>>::type>::type;

template <typename G>
constexpr bool kIsInteger = false;
template <int Bits, int Group>
constexpr bool kIsInteger<Quantized<Bits, Group>> = true;

template <typename G>
constexpr int kBits = 8 * sizeof(G);
template <int Bits, int Group>
constexpr int kBits<Quantized<Bits, Group>> = Bits;

// The weights of a chunk share a scale, so a chunk of the smallest groups of nibbles is only half a vector.
template <typename G>
constexpr int kChunkSize = kSame<G, Quantized<4, 16>> ? 16 : 8 * kVectorBytes / kBits<G>;

template <typename G>
struct GemmRow {
  const G* values;
  const float* scales;  // one for each group of K, or null

  __device__ const G* at(u32 k) const { return values + (kBits<G> == 4 ? k / 8 : k); }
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
    if constexpr (kChunkSize<G> * kBits<G> < 8 * kVectorBytes) {
      const uint2 half = count > 0 ? __ldg(reinterpret_cast<const uint2*>(from)) : uint2{};
      return {{half.x, half.y}};
    } else if constexpr (Vectorized || kIsInteger<G>) {  // the rows of integers are padded to whole vectors
      return {count > 0 ? __ldg(reinterpret_cast<const uint4*>(from)) : uint4{}};
    } else {
      G elements[kChunkSize<G>];
#pragma unroll
      for (int i = 0; i < kChunkSize<G>; ++i) elements[i] = i < count ? from[i] : G{};
      return {bit_cast<uint4>(elements)};
    }
  }

  __device__ u32 word(int i) const { return i == 0 ? bits.x : i == 1 ? bits.y : i == 2 ? bits.z : bits.w; }

  // Before any scale.
  __device__ float element(int i, float scale_and_zero = 0) const {
    if constexpr (kIsInteger<G>) {
      return centred<kBits<G>>(word(i * kBits<G> / 32), i % (32 / kBits<G>), scale_and_zero);
    } else if constexpr (kSame<G, e4m3> && kHasFastHalves) {
      return Pack<f16, 2>{widen<f16>(word(i / 4), i / 2 % 2)}[i % 2];
    } else if constexpr (kSame<G, e4m3>) {
      return Pack<bf16, 2>{spread<bf16>(word(i / 4), i / 2 % 2)}[i % 2] * 0x1p120f;
    } else {
      return Pack<G, kChunkSize<G>>{bits}[i];
    }
  }

  // The 32 bits at `index` of the chunk converted to E. Integers get their scale here; FP8's goes on the sums.
  template <typename E>
  __device__ u32 converted(int index, float scale_and_zero) const {
    if constexpr (kSame<G, E>) {
      return word(index);
    } else if constexpr (kSame<E, float> && kIsInteger<G>) {
      return __float_as_uint(element(index, scale_and_zero) * scale_of<kBits<G>>(scale_and_zero));
    } else if constexpr (kSame<E, float>) {
      return __float_as_uint(element(index));
    } else if constexpr (kBits<G> == 4) {
      return dequantize_nibbles<E>(word(index / 4), index % 4, scale_and_zero);
    } else if constexpr (kIsInteger<G>) {
      return dequantize_bytes<E>(word(index / 2), index % 2, scale_and_zero);
    } else {
      return widen<E>(word(index / 2), index % 2);
    }
  }
};

}  // namespace jitcache
