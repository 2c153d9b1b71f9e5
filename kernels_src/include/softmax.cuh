// The online softmax of a warp's 16 rows, over scores in base 2.
#pragma once

#include "warp_mma.cuh"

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

struct OnlineSoftmax {
  float row_max[2] = {-infinity(), -infinity()};
  float row_sum[2] = {};  // of this lane's columns only, until `finish`

  // Turn a tile's scores into weights, and bring the output so far to their scale.
  template <int Scores, int Outputs>
  __device__ void update(Fragment (&scores)[Scores], Fragment (&output)[Outputs]) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float new_max = row_max[half];
#pragma unroll
      for (auto& each : scores) new_max = fmaxf(new_max, fmaxf(each.at[half][0], each.at[half][1]));
      new_max = fmaxf(new_max, __shfl_xor_sync(kAllLanes, new_max, 1));
      new_max = fmaxf(new_max, __shfl_xor_sync(kAllLanes, new_max, 2));
      const float offset = finite_or_zero(new_max), rescale = fast_exp2(row_max[half] - offset);
      row_max[half] = new_max;
      row_sum[half] *= rescale;
#pragma unroll
      for (auto& each : scores) {
        for (float& score : each.at[half]) row_sum[half] += score = fast_exp2(score - offset);
      }
#pragma unroll
      for (auto& each : output) {
        for (float& value : each.at[half]) value *= rescale;
      }
    }
  }

  // Normalise one of this lane's two rows, and return its log-sum-exp: -infinity if it saw no key.
  template <int Outputs>
  __device__ float finish(int half, Fragment (&output)[Outputs]) const {
    const float total = warp_sum(row_sum[half], 4), inverse = total == 0 ? 0 : 1 / total;
#pragma unroll
    for (auto& each : output) {
      for (float& value : each.at[half]) value *= inverse;
    }
    return (row_max[half] + __log2f(total)) * kLn2;
  }
};

// By convention, a row with no keys reports +infinity.
__device__ inline float reported(float log_sum) { return log_sum == -infinity() ? infinity() : log_sum; }

}  // namespace jitcache
