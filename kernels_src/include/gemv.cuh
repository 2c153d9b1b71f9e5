// A block's product for a few tokens, where the time goes on reading the weights: they pass through registers alone.
#pragma once

#include "gemm_operand.cuh"
#include "reduce.cuh"

namespace jitcache {

// The threads lie along K. Each reads a chunk of every weight row, so that all those loads are in flight together.
// The block may have fewer threads than Config allows, in whole warps.
template <typename In, typename W, typename Config, typename InputRow, typename WeightRow, typename Store>
__device__ void block_gemv(KRange range, InputRow input_row, WeightRow weight_row, Store store) {
  constexpr int M = Config::kBlockM, N = Config::kBlockN;
  constexpr bool kScaled = !kSame<In, W>;
  GemmRow<In> inputs[M];
  GemmRow<W> weights[N];
#pragma unroll
  for (int m = 0; m < M; ++m) inputs[m] = input_row(m);
#pragma unroll
  for (int n = 0; n < N; ++n) weights[n] = weight_row(n);

  float sums[M][N] = {};
#pragma unroll 1
  for (int k = range.first + threadIdx.x * kChunkSize<W>; k < range.end; k += blockDim.x * kChunkSize<W>) {
    const u32 group = range.group_of(k);
    Chunk<W> w[N];
    float scales[N], partial[M][N] = {}, input_sums[M] = {};
#pragma unroll
    for (int n = 0; n < N; ++n) {
      w[n] = Chunk<W>::template load<true>(weights[n].at(k), 1);
      scales[n] = kScaled ? __ldg(weights[n].scales + group) : 1;
    }
#pragma unroll
    for (int part = 0; part < kChunkSize<W>; part += kChunkSize<In>) {
#pragma unroll
      for (int m = 0; m < M; ++m) {
        const auto x = Chunk<In>::template load<true>(inputs[m].at(k) + part, range.end - k - part);
#pragma unroll
        for (int i = 0; i < kChunkSize<In>; ++i) {
          input_sums[m] += x.element(i);
#pragma unroll
          for (int n = 0; n < N; ++n) {
            const float weight = kBits<W> == 4 ? biased<4>(w[n].word(part / 8), i, biased_zero_of<4>(scales[n]))
                                               : w[n].element(part + i, scales[n]);
            (kScaled ? partial : sums)[m][n] += x.element(i) * weight;
          }
        }
      }
    }
#pragma unroll
    for (int m = 0; kScaled && m < M; ++m) {
#pragma unroll
      for (int n = 0; n < N; ++n) {
        if constexpr (kBits<W> == 4) {  // the zero comes off once for the whole chunk
          sums[m][n] += (partial[m][n] - biased_zero_of<4>(scales[n]) * input_sums[m]) * scale_of<4>(scales[n]);
        } else {
          sums[m][n] += partial[m][n] * (kIsInteger<W> ? scale_of<8>(scales[n]) : scales[n]);
        }
      }
    }
  }

  __shared__ float by_warp[Config::kWarps][M * N];
#pragma unroll
  for (int i = 0; i < M * N; ++i) {
    const float sum = warp_sum(sums[i / N][i % N]);
    if (threadIdx.x % kWarp == 0) by_warp[threadIdx.x / kWarp][i] = sum;
  }
  __syncthreads();
  if (const int i = 2 * threadIdx.x; i < M * N) {
    float left = 0, right = 0;
#pragma unroll 1
    for (int warp = 0; warp < blockDim.x / kWarp; ++warp) left += by_warp[warp][i], right += by_warp[warp][i + 1];
    store(i / N, i % N, left, right);
  }
}

}  // namespace jitcache
