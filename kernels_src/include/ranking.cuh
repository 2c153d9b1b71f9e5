// Finds the greatest few of the values that a warp holds in its registers, for the routers.
#pragma once

#include "reduce.cuh"

namespace jitcache {

using SortKey = unsigned long long;
constexpr SortKey kNoExpert = 0;

// A greater logit gives a greater key, and so does a lower id among equal logits. NaN is the greatest, as in torch.
__device__ inline SortKey sort_key(float logit, u32 expert) {
  constexpr u32 kSign = 1u << 31;
  const u32 magnitude = __float_as_uint(logit) & ~kSign;
  const u32 ordered = logit != logit ? ~0u : logit < 0 ? kSign - magnitude : kSign + magnitude;
  return SortKey{ordered} << 32 | ~expert;
}

// The greatest of all the values that a warp holds, in each lane.
template <typename Value, int N>
__device__ Value warp_max(const Value (&held)[N]) {
  Value best = held[0];
#pragma unroll
  for (int i = 1; i < N; ++i) best = max(best, held[i]);
#pragma unroll
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    best = max(best, __shfl_xor_sync(kAllLanes, best, distance));
  }
  return best;
}

// Give the `count` greatest keys their ranks from 0, and the others `count`. So many must differ from kNoExpert.
template <int N>
__device__ void rank_greatest(SortKey (&key)[N], int count, int (&rank)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) rank[i] = count;
#pragma unroll 1
  for (int k = 0; k < count; ++k) {
    const SortKey best = warp_max(key);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (key[i] == best) rank[i] = k, key[i] = kNoExpert;
    }
  }
}

}  // namespace jitcache
