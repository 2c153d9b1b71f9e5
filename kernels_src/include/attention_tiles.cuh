// How attention holds rows of a head: in global memory, and as tiles of keys or values.
//
// Neighbouring lanes move a row, a span at a time, each taking one chunk of it. They are eight, except in decode.
#pragma once

#include "fp8.cuh"

namespace jitcache {

constexpr int kChunk = 8;  // the 16-bit elements in 16 bytes
constexpr int kSpanLanes = 8;
constexpr int kSpan = kSpanLanes * kChunk;

// The first column of this lane's chunk.
template <int Lanes = kSpanLanes>
__device__ int chunk_column(int span) {
  return span * Lanes * kChunk + threadIdx.x % Lanes * kChunk;
}

template <int N, bool Vectorized, typename T>
__device__ Pack<T, N> load_pack(const T* from) {
  if constexpr (Vectorized) {
    return Pack<T, N>::load(from, 0);
  } else {
    typename Pack<T, N>::Elements elements;
#pragma unroll
    for (int i = 0; i < N; ++i) elements.at[i] = from[i];
    return bit_cast<Pack<T, N>>(elements);
  }
}

// A chunk of a cache in 16 bits: as it is, or widened from FP8 to Widened.
template <typename Widened, typename KV>
__device__ auto in_16_bits(Pack<KV, kChunk> chunk) {
  if constexpr (kSame<KV, e4m3>) {
    return widen_eight<Widened>(chunk);
  } else {
    return chunk;
  }
}

// Element i of a chunk, as a float.
template <typename T>
__device__ float widen(const Pack<T, kChunk>& chunk, int i) {
  return chunk[i];
}

// Taken out as 16 bits, it would cost two instructions.
__device__ inline float widen(const Pack<bf16, kChunk>& chunk, int i) {
  const u32 pair = bit_cast<Pack<u32, kChunk / 2>::Elements>(chunk).at[i / 2];
  return __uint_as_float(i % 2 ? pair & 0xffff0000 : pair << 16);
}

// One head of one token. From `size` on, which is 0 for a row that is not there, loads give zeros and stores are dropped.
template <typename T, bool Vectorized>
struct GlobalRow {
  T* data;
  int size;

  template <int N>
  __device__ Pack<T, N> load(int column) const {
    return column < size ? load_pack<N, Vectorized>(data + column) : Pack<T, N>{};
  }

  template <int N>
  __device__ void store(int column, const float (&values)[N]) const {
    if (column >= size) return;
    if constexpr (Vectorized) {
      Pack<T, N>::of([&](int i) { return values[i]; }).store(data + column, 0);
    } else {
#pragma unroll
      for (int i = 0; i < N; ++i) data[column + i] = from_float<T>(values[i]);
    }
  }
};

// This lane's chunks of a few rows.
template <typename KV, int Rows, int Spans>
struct RegisterTile {
  Pack<KV, kChunk> at[Rows][Spans];

  template <typename Widened = f16>
  __device__ auto load(int row, int span) const {
    return in_16_bits<Widened>(at[row][span]);
  }
};

// In shared memory, for tensor cores. Rows are padded by a chunk, so that eight of them start in different banks.
template <typename T, int Rows, int D>
struct alignas(kVectorBytes) PaddedTile {
  using Widened = T;  // what FP8 becomes on its way here
  static constexpr bool kConverts = false;
  static constexpr int kPitch = D + kChunk;
  T at[Rows][kPitch];

  __device__ void store(int row, int span, Pack<T, kChunk> chunk) { chunk.store(&at[row][chunk_column(span)], 0); }
};

// In shared memory, for CUDA cores: each element is converted once for the whole block.
template <int Rows, int D>
struct FloatTile {
  using Widened = f16;
  static constexpr bool kConverts = true;
  uint4 at[Rows][D / kSpan][2][kSpanLanes];  // a chunk's halves lie apart, so that eight lanes cover the banks once

  template <typename T>
  __device__ void store(int row, int span, Pack<T, kChunk> chunk) {
    const auto floats = Pack<float, kChunk>::of([&](int i) { return widen(chunk, i); });
    at[row][span][0][threadIdx.x % kSpanLanes] = floats.bits.low;
    at[row][span][1][threadIdx.x % kSpanLanes] = floats.bits.high;
  }

  __device__ Pack<float, kChunk> load(int row, int span) const {
    return {{at[row][span][0][threadIdx.x % kSpanLanes], at[row][span][1][threadIdx.x % kSpanLanes]}};
  }
};

}  // namespace jitcache
