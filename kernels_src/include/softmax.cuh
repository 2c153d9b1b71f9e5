// The online softmax, over scores in base 2.
#pragma once

#include "reduce.cuh"

namespace jitcache {

constexpr float kLog2E = 1.44269504f;
constexpr float kLn2 = 0.69314718f;

__device__ inline float infinity() { return __int_as_float(0x7f800000); }

__device__ inline float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Reduce over the lanes whose numbers differ only in the bits of `lanes`, and give each the result.
template <typename Operation>
__device__ float all_reduce(float value, int lanes, Operation operation) {
#pragma unroll
  for (int bit = 1; bit < kWarp; bit *= 2) {
    if (lanes & bit) value = operation(value, __shfl_xor_sync(kAllLanes, value, bit));
  }
  return value;
}

__device__ inline float all_reduce_sum(float value, int lanes) {
  return all_reduce(value, lanes, [](float a, float b) { return a + b; });
}

template <int N>
__device__ float max_of(const float (&values)[N]) {
  float result = values[0];
#pragma unroll
  for (int i = 1; i < N; ++i) result = fmaxf(result, values[i]);
  return result;
}

// Of one row, whose scores are spread over several lanes.
//
// As in FlashAttention-4, rescaling is conditional: `row_max` may lag behind the true maximum by kMaxLag, so after the
// first tiles it seldom moves. Splits hand over both numbers: in a log-sum-exp, a large maximum would round the sum away.
struct alignas(8) OnlineSoftmax {
  static constexpr float kMaxLag = 8;  // weights reach 256 at most, which float16 holds

  float row_max = -3.4028235e38f;  // finite, so that a masked score less it is not NaN
  float row_sum = 0;               // of this lane's keys only, until `finish`

  __device__ bool lags(float lane_max) const { return lane_max - row_max > kMaxLag; }

  // Returns the factor that brings the output so far to the new scale.
  __device__ float raise_max(float lane_max, int lanes) {
    const float new_max = all_reduce(fmaxf(row_max, lane_max), lanes, [](float a, float b) { return fmaxf(a, b); });
    const float rescale = fast_exp2(row_max - new_max);
    row_max = new_max;
    row_sum *= rescale;
    return rescale;
  }

  // Count one more score, which has no value. It must come before all others, and only one lane of a row may sum it.
  __device__ void start_with(float score, bool is_summed_here) {
    row_max = fmaxf(row_max, score);
    row_sum = is_summed_here ? fast_exp2(score - row_max) : 0;
  }

  // Turn this lane's scores into weights.
  template <int N>
  __device__ void exponentiate(float (&scores)[N]) {
#pragma unroll
    for (float& score : scores) row_sum += score = fast_exp2(score - row_max);
  }

  __device__ void finish(int lanes) { row_sum = all_reduce_sum(row_sum, lanes); }

  // By convention, a row with no keys gives zeros and +infinity.
  __device__ float normalizer() const { return row_sum == 0 ? 0 : 1 / row_sum; }
  __device__ float lse() const { return row_sum == 0 ? infinity() : (row_max + __log2f(row_sum)) * kLn2; }
};

}  // namespace jitcache
