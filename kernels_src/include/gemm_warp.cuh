// One warp's part of a GEMM's tile: M x N sums, and one step along K from shared memory.
#pragma once

#include "gemm_loader.cuh"
#include "mma.cuh"

namespace jitcache {

// Both operands are rows of E, kTilePitch apart. Floats go to the CUDA cores, and the rest to the tensor cores.
template <typename E, int M, int N>
struct WarpGemm {
  static constexpr int kTilesM = (M + 8) / kMmaM, kTilesN = N / 8;
  static_assert(M % (kSame<E, float> ? 8 : kMmaM) == 0);
  static constexpr bool kQuadPairs = !kSame<E, float> && __CUDA_ARCH__ < 750;  // Volta's layout

  Fragment sums[kTilesM][kTilesN] = {};

  // Calls visit(row, column, m, n, half) for each pair sums[m][n].at[half], whose columns are neighbours.
  template <typename Visit>
  __device__ static void each_pair(Visit visit) {
    const int row = kQuadPairs ? (lane() & 5) + lane() / 16 * 8 : lane() / 4;
    const int column = kQuadPairs ? (lane() & 2) + (lane() & 8) / 2 : lane() % 4 * 2;
#pragma unroll
    for (int i = 0; i < M / 8; ++i) {
#pragma unroll
      for (int n = 0; n < kTilesN; ++n)
        visit(row + i / 2 * kMmaM + i % 2 * (kQuadPairs ? 2 : 8), column + 8 * n, i / 2, n, i % 2);
    }
  }

  __device__ void multiply(const char* a, const char* b) {
    if constexpr (kSame<E, float>) {
      on_cuda_cores(a, b);
    } else {
      on_tensor_cores(a, b);
    }
  }

 private:
  template <typename Vector>
  __device__ static Vector read(const char* tile, int row, int byte) {
    return *reinterpret_cast<const Vector*>(tile + row * kTilePitch + byte);
  }

  __device__ void on_cuda_cores(const char* a, const char* b) {
#pragma unroll 2  // all of it would overflow Pascal's instruction cache
    for (int byte = 0; byte < kBlockKBytes; byte += kVectorBytes) {
      each_pair([&](int row, int column, int m, int n, int half) {
        const float4 x = read<float4>(a, row, byte);
#pragma unroll
        for (int j = 0; j < 2; ++j) {
          const float4 w = read<float4>(b, column + j, byte);
          float& sum = sums[m][n].at[half][j];
          sum = fmaf(x.w, w.w, fmaf(x.z, w.z, fmaf(x.y, w.y, fmaf(x.x, w.x, sum))));
        }
      });
    }
  }

#if __CUDA_ARCH__ >= 750
  __device__ void on_tensor_cores(const char* a, const char* b) {
    a += lane() % 16 * kTilePitch + lane() / 16 * kVectorBytes;
    b += (lane() % 8 + lane() / 16 * 8) * kTilePitch + lane() / 8 % 2 * kVectorBytes;
#pragma unroll
    for (int byte = 0; byte < kBlockKBytes; byte += 2 * kVectorBytes) {
      uint4 x[kTilesM];
#pragma unroll
      for (int m = 0; m < kTilesM; ++m) x[m] = ldmatrix_x4(a + m * kMmaM * kTilePitch + byte);
#pragma unroll
      for (int n = 0; n < kTilesN; n += 2) {
        const uint4 w = ldmatrix_x4(b + n * 8 * kTilePitch + byte);
#pragma unroll
        for (int m = 0; m < kTilesM; ++m) {
          mma_sync(E{}, sums[m][n], x[m], w.x, w.y);
          mma_sync(E{}, sums[m][n + 1], x[m], w.z, w.w);
        }
      }
    }
  }
#elif __CUDA_ARCH__ >= 700
  // The four quad pairs share a 16 x 16 product. Their rows interleave in fours, which avoids bank conflicts.
  __device__ void on_tensor_cores(const char* a, const char* b) {
    const int row = lane() % 8 + lane() / 16 * 8, column = lane() % 4 + lane() / 8 * 4;
#pragma unroll
    for (int byte = 0; byte < kBlockKBytes; byte += kVectorBytes) {
#pragma unroll
      for (int i = 0; i < kTilesM * kTilesN; i += 2) {
        const int m = i / kTilesN, n = i % kTilesN;
        const uint4 x = read<uint4>(a, m * kMmaM + row, byte), w = read<uint4>(b, n * 8 + column, byte);
        mma_m8n8k4(sums[m][n], sums[m][n + 1], {x.x, x.y}, {w.x, w.y});
        mma_m8n8k4(sums[m][n], sums[m][n + 1], {x.z, x.w}, {w.z, w.w});
      }
    }
  }
#else
  __device__ void on_tensor_cores(const char*, const char*);  // Pascal has none
#endif
};

}  // namespace jitcache
