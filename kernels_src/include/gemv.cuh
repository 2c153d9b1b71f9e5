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

// The floats by which a GEMV multiplies nibbles and inputs of T. The zero comes off once for a whole chunk, and so an outlier
// cancels against whatever bias the nibbles have. For float16 they have none: a nibble under a mask reads as a subnormal,
// and its input is scaled up to match. bfloat16 has no range to spare for that.
template <typename T>
struct NibbleFactors {
  static constexpr bool kSubnormal = kSame<T, f16>;
  static constexpr float kUnit = kSubnormal ? 0x1p49f : 1;  // of the products

  __device__ static float input(float value, int element = 0) {
    return kSubnormal ? value * (0x1p100f / (1 << place_of(element))) : value;
  }
  __device__ static float weight(u32 word, int element, float scale_and_zero) {
    if constexpr (!kSubnormal) return biased<4>(word, element, zero(scale_and_zero));
    return __uint_as_float(word >> (u4x8::shift_of(element) - place_of(element)) & 15 << place_of(element));
  }
  __device__ static float zero(float scale_and_zero) {
    return kSubnormal ? __uint_as_float(zero_of<4>(scale_and_zero)) : biased_zero_of<4>(scale_and_zero);
  }

 private:
  // A float grows in proportion to its lowest 24 bits, so only the top two nibbles have to move.
  __device__ static constexpr int place_of(int element) { return u4x8::shift_of(element) % 24; }
};

// The threads lie along K. Each reads a chunk of several weight rows, so that all those loads are in flight together.
// For short rows, a wider tile divides each warp into teams with columns of their own, so that no lane is idle.
// The block may have fewer threads than Config allows, in whole warps.
template <typename In, typename W, typename Config, typename InputRow, typename WeightRow, typename Store>
__device__ void block_gemv(KRange range, InputRow input_row, WeightRow weight_row, Store store) {
  constexpr int M = Config::kBlockM, kBlockN = Config::kBlockN, N = kBlockN < kGemvColumns ? kBlockN : kGemvColumns;
  constexpr int kTeams = kBlockN / N, kLanes = kWarp / kTeams;
  using Nibbles = NibbleFactors<In>;
  constexpr bool kScaled = !kSame<In, W>;
  constexpr float kUnit = kBits<W> == 4 ? Nibbles::kUnit : 1;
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
            if constexpr (kBits<W> == 4) {
              partial[m * N + n] +=
                  Nibbles::input(x.element(i), i) * Nibbles::weight(w[n].word(part / 8), i, scales[n]);
            } else {
              (kScaled ? partial : sums)[m * N + n] += x.element(i) * w[n].element(part + i, scales[n]);
            }
          }
        }
      }
    }
#pragma unroll
    for (int i = 0; kScaled && i < M * N; ++i) {
      const float both = scales[i % N];
      if constexpr (kBits<W> == 4) {
        sums[i] += (partial[i] - Nibbles::zero(both) * Nibbles::input(input_sums[i / N])) * scale_of<4>(both);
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
    store(i / kBlockN, i % kBlockN, left * kUnit, right * kUnit);
  }
}

}  // namespace jitcache
