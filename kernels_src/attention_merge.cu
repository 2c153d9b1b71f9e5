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

template <typename T, bool Vectorized>
__global__ void attention_merge(T* __restrict__ out, float* __restrict__ lse, const float* __restrict__ partial_out,
                                const float* __restrict__ partial_stats, const int* __restrict__ cu_seqlens_q,
                                AttentionLayout layout) {
  constexpr int N = kPackSize<T, Vectorized>;
  const i64 token = own_row() / layout.heads();
  const int head = own_row() % layout.heads();
  // A replayed graph may have fewer tokens than its arrays, and nothing has written the others' splits.
  if (token < cu_seqlens_q[0] || token >= cu_seqlens_q[layout.sequences]) return;

  const auto* stats = reinterpret_cast<const OnlineSoftmax*>(partial_stats);
  float row_max = -infinity();
#pragma unroll 8
  for (int split = 0; split < layout.splits; ++split) {
    row_max = fmaxf(row_max, stats[layout.partial_row(split, token, head)].row_max);
  }
  along_row(layout.head_size / N, [&](int index) {
    OnlineSoftmax merged = {row_max};
    float sums[N] = {};
#pragma unroll 8
    for (int split = 0; split < layout.splits; ++split) {
      const i64 row = layout.partial_row(split, token, head);
      const float weight = stats[row].row_sum * fast_exp2(stats[row].row_max - row_max);
      const auto part = Pack<float, N>::load(partial_out + row * layout.head_size, index);
      merged.row_sum += weight;
#pragma unroll
      for (int i = 0; i < N; ++i) sums[i] += weight * part[i];
    }
    const float normalizer = merged.normalizer();
    const auto result = Pack<T, N>::of([&](int i) { return sums[i] * normalizer; });
    result.store(out + token * layout.out.token + head * layout.out.head, index);
    if (lse && index == 0) lse[head * layout.tokens + token] = merged.lse();
  });
}

}  // namespace jitcache
