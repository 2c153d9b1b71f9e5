// A mixture-of-experts router: each token's top_k experts, and their softmax weights.
//
// /// kernel
// entry = "jitcache::topk_softmax<T, PerLane>"
// [params]
// T = ["jitcache::f16", "jitcache::bf16", "float"]
// PerLane = [4, 16]
// ///
#include "include/ranking.cuh"
#include "include/rows.cuh"

namespace jitcache {

// A warp takes a token, and each lane PerLane of its experts. They are ranked by their logits, which still differ where
// their weights have underflowed.
template <typename T, int PerLane>
__global__ void topk_softmax(float* __restrict__ weights, int* __restrict__ ids, const T* __restrict__ logits,
                             Rows<1> tokens, int experts, int top_k, bool renormalize) {
  if (own_row() >= tokens.count) return;
  logits += tokens.locate(own_row()).of[0];
  weights += own_row() * top_k;
  ids += own_row() * top_k;
  const auto expert = [](int i) -> int { return i * kWarp + threadIdx.x; };

  float score[PerLane];
  SortKey key[PerLane];
  int rank[PerLane];
#pragma unroll
  for (int i = 0; i < PerLane; ++i) {
    score[i] = expert(i) < experts ? to_float(logits[expert(i)]) : -__int_as_float(0x7f800000);
    key[i] = expert(i) < experts ? sort_key(score[i], expert(i)) : kNoExpert;
  }
  rank_greatest(key, top_k, rank);

  const float row_max = warp_max(score);
  float total = 0;
#pragma unroll
  for (int i = 0; i < PerLane; ++i) {
    score[i] = expf(score[i] - row_max);
    if (rank[i] < top_k || !renormalize) total += score[i];
  }
  const float scale = 1 / warp_sum(total);
#pragma unroll
  for (int i = 0; i < PerLane; ++i) {
    if (rank[i] < top_k) weights[rank[i]] = score[i] * scale, ids[rank[i]] = expert(i);
  }
}

}  // namespace jitcache
