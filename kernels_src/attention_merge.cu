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
#include "include/softmax.cuh"

namespace jitcache {

// blockIdx.x is a token and blockIdx.y a head. threadIdx.x takes the splits in turn, and threadIdx.y the row's packs.
// The block is whole warps, and blockDim.x is a power of two up to a warp.
template <typename T, bool Vectorized>
__global__ void attention_merge(T* __restrict__ out, float* __restrict__ lse, const float* __restrict__ partial_out,
                                const float* __restrict__ partial_stats, const int* __restrict__ cu_seqlens_q,
                                AttentionLayout layout) {
  constexpr int N = kPackSize<T, Vectorized>;
  const int token = blockIdx.x, head = blockIdx.y, index = blockIdx.z * blockDim.y + threadIdx.y;
  const int lanes = blockDim.x - 1;
  // A replayed graph may have fewer tokens than its arrays, and nothing has written the others' splits. They do not
  // return early, which would make every block wait for this load before it starts the next.
  const bool is_wanted =
      (token >= cu_seqlens_q[0]) & (token < cu_seqlens_q[layout.sequences]) & (index * N < layout.head_size);

  const auto* stats = reinterpret_cast<const OnlineSoftmax*>(partial_stats);
  OnlineSoftmax merged;
  float sums[N] = {};
#pragma unroll 2
  for (int split = threadIdx.x; split < layout.splits; split += blockDim.x) {
    const i64 row = layout.partial_row(split, token, head);
    const OnlineSoftmax own = stats[row];
    Pack<float, N> part = {};  // an unused split has written none
    if (is_wanted && own.row_sum != 0) part = Pack<float, N>::load(partial_out + row * layout.head_size, index);
    const float rescale = merged.raise_max(own.row_max, 0);
    const float weight = own.row_sum * fast_exp2(own.row_max - merged.row_max);
    merged.row_sum += weight;
#pragma unroll
    for (int i = 0; i < N; ++i) sums[i] = sums[i] * rescale + weight * part[i];
  }
  const float rescale = merged.raise_max(merged.row_max, lanes);
  merged.finish(lanes);
  const float factor = rescale * merged.normalizer();
#pragma unroll
  for (float& sum : sums) sum *= factor;
#pragma unroll 1
  for (int bit = 1; bit <= lanes; bit *= 2) {
#pragma unroll
    for (float& sum : sums) sum += __shfl_xor_sync(kAllLanes, sum, bit);
  }
  if (threadIdx.x || !is_wanted) return;
  Pack<T, N>::of([&](int i) { return sums[i]; }).store(out + token * layout.out.token + head * layout.out.head, index);
  if (lse && index == 0) lse[head * layout.tokens + token] = merged.lse();
}

}  // namespace jitcache
