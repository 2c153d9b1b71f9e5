// The router of DeepSeek-V3 and GLM-4.5: each token's top_k experts among its best groups, and their sigmoid weights.
//
// /// kernel
// entry = "jitcache::topk_sigmoid<T, PerLane>"
// [params]
// T = ["jitcache::f16", "jitcache::bf16", "float"]
// PerLane = [4, 16]
// ///
#include "include/ranking.cuh"
#include "include/rows.cuh"

namespace jitcache {

// A warp takes a token, and each lane PerLane of its experts. The bias counts in the choice, but not in the weights.
template <typename T, int PerLane>
__global__ void topk_sigmoid(float* __restrict__ weights, int* __restrict__ ids, const T* __restrict__ logits,
                             Rows<1> tokens, int experts, int top_k, bool renormalize, const void* __restrict__ bias,
                             bool bias_is_f32, int groups, int top_groups, float scale) {
  constexpr float kLeastTotal = 1e-20f;  // every chosen sigmoid may have underflowed
  if (own_row() >= tokens.count) return;
  logits += tokens.locate(own_row()).of[0];
  weights += own_row() * top_k;
  ids += own_row() * top_k;
  const auto expert = [](int i) -> int { return i * kWarp + threadIdx.x; };
  const auto each = [](auto visit) {
#pragma unroll
    for (int i = 0; i < PerLane; ++i) visit(i);
  };

  const int group_size = experts / groups;
  float score[PerLane] = {}, biased[PerLane] = {};
  each([&](int i) {
    if (expert(i) >= experts) return;
    biased[i] = score[i] = 1 / (1 + expf(-to_float(logits[expert(i)])));
    if (!bias) return;
    biased[i] +=
        bias_is_f32 ? static_cast<const float*>(bias)[expert(i)] : to_float(static_cast<const T*>(bias)[expert(i)]);
  });

  // Rank the best `count` experts of the groups whose bits are set, and sum the values of those.
  int rank[PerLane];
  u32 group_bit[PerLane];
  each([&](int i) { group_bit[i] = expert(i) < experts ? 1u << expert(i) / group_size : 0; });
  const auto sum_of_best = [&](u32 allowed, int count, const float (&values)[PerLane]) {
    SortKey key[PerLane];
    each([&](int i) { key[i] = group_bit[i] & allowed ? sort_key(biased[i], expert(i)) : kNoExpert; });
    rank_greatest(key, count, rank);
    float sum = 0;
    each([&](int i) { sum += rank[i] < count ? values[i] : 0; });
    return warp_sum(sum);
  };

  u32 allowed = ~0u;
  if (top_groups < groups) {  // a lane holds each group's score, which is the sum of its best two
    SortKey key[] = {kNoExpert};
#pragma unroll 1
    for (int group = 0; group < groups; ++group) {
      const float sum = sum_of_best(1u << group, min(group_size, 2), biased);
      if (group == threadIdx.x) key[0] = sort_key(sum, group);
    }
    int group_rank[1];
    rank_greatest(key, top_groups, group_rank);
    allowed = __ballot_sync(kAllLanes, group_rank[0] < top_groups);
  }

  const float total = sum_of_best(allowed, top_k, score);
  if (renormalize) scale /= total + kLeastTotal;
  each([&](int i) {
    if (rank[i] < top_k) weights[rank[i]] = score[i] * scale, ids[rank[i]] = expert(i);
  });
}

}  // namespace jitcache
