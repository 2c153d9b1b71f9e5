// Merge the results of attention over split keys, weighting each split by its share of the softmax.
//
// /// kernel
// entry = "jitcache::attention_merge<T, Vectorized>"
// [params]
// T = ["jitcache::f16", "jitcache::bf16"]
// Vectorized = [true, false]
// ///
#include "include/attention_layout.cuh"
#include "include/pack.cuh"
#include "include/rows.cuh"
#include "include/softmax.cuh"

namespace jitcache {

constexpr int kMergeLanes = 8;  // neighbours that share a pack of the output, and take its splits in turn

// A row of the grid is one token's head. Its threads are whole warps.
template <typename T, bool Vectorized>
__global__ void attention_merge(T* __restrict__ out, float* __restrict__ lse, const float* __restrict__ partial_out,
                                const float* __restrict__ partial_stats, const int* __restrict__ cu_seqlens_q,
                                AttentionLayout layout) {
  constexpr int N = kPackSize<T, Vectorized>;
  const i64 token = own_row() / layout.heads();
  const int head = own_row() % layout.heads(), packs = layout.head_size / N;
  // A replayed graph may have fewer tokens than its arrays, and nothing has written the others' splits.
  if (token < cu_seqlens_q[0] || token >= cu_seqlens_q[layout.sequences]) return;

  const auto* stats = reinterpret_cast<const OnlineSoftmax*>(partial_stats);
  along_row((packs * kMergeLanes + kWarp - 1) / kWarp * kWarp, [&](int item) {
    const int index = item / kMergeLanes;
    OnlineSoftmax merged;
    float sums[N] = {};
#pragma unroll 4
    for (int split = item % kMergeLanes; split < layout.splits; split += kMergeLanes) {
      const i64 row = layout.partial_row(split, token, head);
      const OnlineSoftmax own = stats[row];
      const auto part = Pack<float, N>::load(partial_out + row * layout.head_size, min(index, packs - 1));
      const float rescale = merged.raise_max(own.row_max, 0);
      const float weight = own.row_sum * fast_exp2(own.row_max - merged.row_max);
      merged.row_sum += weight;
#pragma unroll
      for (int i = 0; i < N; ++i) sums[i] = sums[i] * rescale + weight * part[i];
    }
    const float rescale = merged.raise_max(merged.row_max, kMergeLanes - 1);
    merged.finish(kMergeLanes - 1);
    const float factor = rescale * merged.normalizer();
    const auto result = Pack<T, N>::of([&](int i) { return all_reduce_sum(sums[i] * factor, kMergeLanes - 1); });
    if (item % kMergeLanes || index >= packs) return;
    result.store(out + token * layout.out.token + head * layout.out.head, index);
    if (lse && index == 0) lse[head * layout.tokens + token] = merged.lse();
  });
}

}  // namespace jitcache
