// Merge the results of attention over split keys, weighting each split by its share of the softmax.
//
// /// kernel
// entry = "jitcache::attention_merge<T, Vectorized>"
// [params]
// T = ["jitcache::f16", "jitcache::bf16"]
// Vectorized = [true, false]
// ///
#include "include/attention_layout.cuh"
#include "include/rows.cuh"
#include "include/softmax.cuh"

namespace jitcache {

template <typename T, bool Vectorized>
__global__ void attention_merge(T* __restrict__ out, float* __restrict__ lse, const float* __restrict__ partial_out,
                                const float* __restrict__ partial_lse, const int* __restrict__ cu_seqlens_q,
                                AttentionLayout layout) {
  constexpr int N = kPackSize<T, Vectorized>;
  const i64 token = own_row() / layout.heads();
  const int head = own_row() % layout.heads();
  // A replayed graph may have fewer tokens than its arrays, and nothing has written the others' splits.
  if (token < cu_seqlens_q[0] || token >= cu_seqlens_q[layout.sequences]) return;

  float row_max = -infinity();
  for (int split = 0; split < layout.splits; ++split) {
    row_max = fmaxf(row_max, partial_lse[layout.partial_row(split, token, head)]);
  }
  along_row(layout.head_size / N, [&](int index) {
    float total = 0, sums[N] = {};
    for (int split = 0; split < layout.splits; ++split) {
      const i64 row = layout.partial_row(split, token, head);
      const float weight = fast_exp2((partial_lse[row] - finite_or_zero(row_max)) * kLog2E);
      const auto part = Pack<float, N>::load(partial_out + row * layout.head_size, index);
      total += weight;
#pragma unroll
      for (int i = 0; i < N; ++i) sums[i] += weight * part[i];
    }
    const float inverse = total == 0 ? 0 : 1 / total;
    Pack<T, N>::of([&](int i) {
      return sums[i] * inverse;
    }).store(out + token * layout.out.token + head * layout.out.head, index);
    if (lse && index == 0) lse[head * layout.tokens + token] = reported(row_max + __logf(total));
  });
}

}  // namespace jitcache
