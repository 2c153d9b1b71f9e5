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

// Where every score so far is masked, subtracting the maximum would give NaN.
__device__ inline float finite_or_zero(float row_max) { return row_max == -infinity() ? 0 : row_max; }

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

// Of one row. Splits hand over both numbers: in a log-sum-exp, a large maximum would round the sum away.
struct alignas(8) OnlineSoftmax {
  float row_max = -infinity();
  float row_sum = 0;  // of this lane's keys only, until `finish`

  // Turn this lane's scores into weights, and return the factor that brings the output so far to their scale.
  // The row's other scores are in `lanes`.
  template <int N>
  __device__ float update(float (&scores)[N], int lanes) {
    float new_max = row_max;
#pragma unroll
    for (float score : scores) new_max = fmaxf(new_max, score);
    new_max = all_reduce(new_max, lanes, [](float a, float b) { return fmaxf(a, b); });
    const float offset = finite_or_zero(new_max), rescale = fast_exp2(row_max - offset);
    row_max = new_max;
    row_sum *= rescale;
#pragma unroll
    for (float& score : scores) row_sum += score = fast_exp2(score - offset);
    return rescale;
  }

  __device__ void finish(int lanes) { row_sum = all_reduce_sum(row_sum, lanes); }

  // By convention, a row with no keys gives zeros and +infinity.
  __device__ float normalizer() const { return row_sum == 0 ? 0 : 1 / row_sum; }
  __device__ float lse() const { return row_sum == 0 ? infinity() : (row_max + __log2f(row_sum)) * kLn2; }
};

}  // namespace jitcache
