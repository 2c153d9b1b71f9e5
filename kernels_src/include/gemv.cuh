// A block's product for a few tokens, where the time goes on reading the weights: they pass through registers alone.
#pragma once

#include "gemm_operand.cuh"
#include "reduce.cuh"

namespace jitcache {

constexpr int kGemvColumns = 8;  // the most that one thread sums

// Sum each of Count values over Lanes neighbours, and call take(index, sum) in one of them. At each exchange a lane passes
// on half of its values, which takes far fewer shuffles than to sum every value in every lane.
template <int Lanes, int Count, typename Take>
__device__ void transposed_sum(const float (&values)[Count], Take take, u32 first = 0, bool takes = true) {
  const bool is_upper = threadIdx.x & Lanes / 2;
  if constexpr (Lanes == 1) {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      if (takes) take(first + i, values[i]);
    }
  } else if constexpr (Count == 1) {
    const float sum[] = {values[0] + __shfl_xor_sync(kAllLanes, values[0], Lanes / 2)};
    transposed_sum<Lanes / 2>(sum, take, first, takes && !is_upper);
  } else {
    float kept[Count / 2];
#pragma unroll
    for (int i = 0; i < Count / 2; ++i) {
      const float lower = values[i], upper = values[i + Count / 2];
      kept[i] = (is_upper ? upper : lower) + __shfl_xor_sync(kAllLanes, is_upper ? lower : upper, Lanes / 2);
    }
    transposed_sum<Lanes / 2>(kept, take, first + is_upper * (Count / 2));
  }
}

// The threads lie along K. Each reads a chunk of several weight rows, so that all those loads are in flight together.
// For short rows, a wider tile divides each warp into teams with columns of their own, so that no lane is idle.
// The block may have fewer threads than Config allows, in whole warps.
template <typename In, typename W, typename Config, typename InputRow, typename WeightRow, typename Store>
__device__ void block_gemv(KRange range, InputRow input_row, WeightRow weight_row, Store store) {
  constexpr int M = Config::kBlockM, kBlockN = Config::kBlockN, N = kBlockN < kGemvColumns ? kBlockN : kGemvColumns;
  constexpr int kTeams = kBlockN / N, kLanes = kWarp / kTeams;
  constexpr bool kScaled = !kSame<In, W>;
  const u32 warp = threadIdx.x / kWarp, warps = blockDim.x / kWarp;
  const u32 team = threadIdx.x % kWarp / kLanes, member = threadIdx.x % kLanes;

  // One lane finds each row. For every thread to find all of its own would take as long as a third of a turn.
  __shared__ __align__(kVectorBytes) GemmRow<W> rows[kBlockN];
  if (threadIdx.x < kBlockN) rows[threadIdx.x] = weight_row(threadIdx.x);
  GemmRow<In> inputs[M];
#pragma unroll
  for (int m = 0; m < M; ++m) inputs[m] = input_row(m);
  __syncthreads();

  float sums[M * N] = {};
#pragma unroll 1
  for (int k = range.first + (warp * kLanes + member) * kChunkSize<W>; k < range.end;
       k += warps * kLanes * kChunkSize<W>) {
    const u32 group = range.group_of(k);
    Chunk<W> w[N];
    float scales[N], partial[M * N] = {}, input_sums[M] = {};
#pragma unroll
    for (int n = 0; n < N; ++n) {
      const GemmRow<W> row = rows[team * N + n];
      w[n] = Chunk<W>::template load<true>(row.at(k), 1);
      scales[n] = kScaled ? __ldg(row.scales + group) : 1;
    }
#pragma unroll
    for (int part = 0; part < kChunkSize<W>; part += kChunkSize<In>) {
#pragma unroll
      for (int m = 0; m < M; ++m) {
        const auto x = Chunk<In>::template load<true>(inputs[m].at(k) + part, part ? range.end - k - part : 1);
#pragma unroll
        for (int i = 0; i < kChunkSize<In>; ++i) {
          input_sums[m] += x.element(i);
#pragma unroll
          for (int n = 0; n < N; ++n) {
            const float weight = kBits<W> == 4 ? biased<4>(w[n].word(part / 8), i, biased_zero_of<4>(scales[n]))
                                               : w[n].element(part + i, scales[n]);
            (kScaled ? partial : sums)[m * N + n] += x.element(i) * weight;
          }
        }
      }
    }
#pragma unroll
    for (int i = 0; kScaled && i < M * N; ++i) {
      const float both = scales[i % N];
      if constexpr (kBits<W> == 4) {  // the zero comes off once for the whole chunk
        sums[i] += (partial[i] - biased_zero_of<4>(both) * input_sums[i / N]) * scale_of<4>(both);
      } else {
        sums[i] += partial[i] * (kIsInteger<W> ? scale_of<8>(both) : both);
      }
    }
  }

  __shared__ __align__(8) float by_warp[Config::kWarps][M * kBlockN];
  transposed_sum<kLanes>(sums, [&](u32 i, float sum) { by_warp[warp][i / N * kBlockN + team * N + i % N] = sum; });
  __syncthreads();
#pragma unroll
  for (int pass = 0; pass < M * kBlockN; pass += 2 * kWarp) {
    const u32 i = pass + 2 * threadIdx.x;
    if (warp || i >= M * kBlockN) return;
    float left = 0, right = 0;
#pragma unroll
    for (int each = 0; each < Config::kWarps; ++each) {
      if (each < warps) left += by_warp[each][i], right += by_warp[each][i + 1];
    }
    store(i / kBlockN, i % kBlockN, left, right);
  }
}

}  // namespace jitcache
