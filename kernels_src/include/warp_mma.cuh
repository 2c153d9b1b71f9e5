// Warp-level GEMMs of 16 rows with a tile in shared memory: on tensor cores from sm_80, else on CUDA cores.
//
// Both keep results as `mma` does. In each 16 x 8 fragment, lane 4g + t holds rows g and g + 8 of two columns.
#pragma once

#include "mma.cuh"

namespace jitcache {

constexpr int kChunk = 8;  // the 16-bit elements in 16 bytes

// Shared rows are padded by a chunk, so that eight of them start in different banks.
template <int Width>
constexpr int kPitch = Width + kChunk;

__device__ inline int fragment_row(int half) { return lane() / 4 + 8 * half; }
__device__ inline int fragment_column(int fragment) { return 8 * fragment + 2 * (lane() % 4); }

#if __CUDA_ARCH__ >= 800

// c += a b', as in Q K': a is 16 x K, and b is 8 Fragments x K.
template <int K, int Fragments, typename T>
__device__ void mma_qk(Fragment (&c)[Fragments], const T* a, const T* b) {
  a += lane() % 16 * kPitch<K> + lane() / 16 * kChunk;
  b += (lane() % 8 + lane() / 16 * 8) * kPitch<K> + lane() / 8 % 2 * kChunk;
#pragma unroll
  for (int k = 0; k < K; k += 16) {
    const uint4 rows = ldmatrix_x4(a + k);
#pragma unroll
    for (int f = 0; f < Fragments; f += 2) {
      const uint4 columns = ldmatrix_x4(b + 8 * f * kPitch<K> + k);
      mma_sync(T{}, c[f], rows, columns.x, columns.y);
      mma_sync(T{}, c[f + 1], rows, columns.z, columns.w);
    }
  }
}

// The first of this lane's two columns in fragment `f` of a result of mma_pv.
__device__ inline int pv_column(int f) { return fragment_column(f); }

// c += weights b, as in P V: the weights came from mma_qk, and b is 8 Weights x 8 Fragments.
template <int Fragments, int Weights, typename T>
__device__ void mma_pv(Fragment (&c)[Fragments], const Fragment (&weights)[Weights], const T* b) {
  constexpr int pitch = kPitch<8 * Fragments>;
  const auto packed = [](const float (&pair)[2]) { return Pack<T, 2>::of([&](int i) { return pair[i]; }).bits; };
  b += lane() % 16 * pitch + lane() / 16 * kChunk;
#pragma unroll
  for (int w = 0; w < Weights; w += 2) {
    const uint4 rows = {packed(weights[w].at[0]), packed(weights[w].at[1]), packed(weights[w + 1].at[0]),
                        packed(weights[w + 1].at[1])};
#pragma unroll
    for (int f = 0; f < Fragments; f += 2) {
      const uint4 columns = ldmatrix_x4<true>(b + 8 * w * pitch + 8 * f);
      mma_sync(T{}, c[f], rows, columns.x, columns.y);
      mma_sync(T{}, c[f + 1], rows, columns.z, columns.w);
    }
  }
}

#else

template <typename T>
__device__ Pack<T, kChunk> load_chunk(const T* row, int index) {
  return Pack<T, kChunk>::load(row, index);
}

template <int K, int Fragments, typename T>
__device__ void mma_qk(Fragment (&c)[Fragments], const T* a, const T* b) {
  using P = decltype(load_chunk(a, 0));
#pragma unroll 1
  for (int k = 0; k < K / kChunk; ++k) {
    const P rows[2] = {load_chunk(a + fragment_row(0) * kPitch<K>, k), load_chunk(a + fragment_row(1) * kPitch<K>, k)};
#pragma unroll
    for (int j = 0; j < 2 * Fragments; ++j) {
      const P column = load_chunk(b + (fragment_column(j / 2) + j % 2) * kPitch<K>, k);
#pragma unroll
      for (int i = 0; i < 2 * P::kSize; ++i) c[j / 2].at[i % 2][j % 2] += rows[i % 2][i / 2] * column[i / 2];
    }
  }
}

// Here four fragments give a lane eight columns side by side, so that it reads b a chunk at a time.
__device__ inline int pv_column(int f) { return (f / 4 * 4 + lane() % 4) * kChunk + f % 4 * 2; }

template <int Fragments, int Weights, typename T>
__device__ void mma_pv(Fragment (&c)[Fragments], const Fragment (&weights)[Weights], const T* b) {
#pragma unroll 1
  for (int holder = 0; holder < 4; ++holder) {  // which of a row's four lanes has the weight
#pragma unroll
    for (int j = 0; j < 2 * Weights; ++j) {
      const float weight[2] = {__shfl_sync(kAllLanes, weights[j / 2].at[0][j % 2], holder, 4),
                               __shfl_sync(kAllLanes, weights[j / 2].at[1][j % 2], holder, 4)};
      const T* row = b + (j / 2 * 8 + 2 * holder + j % 2) * kPitch<8 * Fragments>;
#pragma unroll
      for (int f = 0; f < Fragments; f += 4) {
        const auto chunk = Pack<T, kChunk>::load(row + pv_column(f), 0);
#pragma unroll
        for (int i = 0; i < 2 * kChunk; ++i) c[f + i / 4].at[i % 2][i / 2 % 2] += weight[i % 2] * chunk[i / 2];
      }
    }
  }
}

#endif

}  // namespace jitcache
