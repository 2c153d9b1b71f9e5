// Each token's output: its experts' results, weighted by the router and summed in the order of its choices.
//
// /// kernel
// entry = "jitcache::experts_sum<T, Vectorized>"
// [params]
// T = ["jitcache::f16", "jitcache::bf16"]
// Vectorized = [true, false]
// ///
#include "include/pack.cuh"
#include "include/routing.cuh"
#include "include/rows.cuh"

namespace jitcache {

template <typename T, bool Vectorized>
__global__ void experts_sum(T* __restrict__ out, const float* __restrict__ results, const void* __restrict__ weights,
                            const int* __restrict__ ids, const int* __restrict__ map, Routing routing, i64 out_stride,
                            int width) {
  constexpr int N = kPackSize<T, Vectorized>;
  const i64 token = own_row();
  if (token >= routing.tokens) return;
  along_row(width / N, [&](int index) {
    float sums[N] = {};
    for (int choice = 0; choice < routing.top_k; ++choice) {
      const i64 pair = token * routing.top_k + choice, at = token * routing.weights_stride + choice;
      if (routing.expert_of(token, choice, ids, map) < 0) continue;
      const float weight = routing.weights_are_f32 ? static_cast<const float*>(weights)[at]
                                                   : to_float(static_cast<const T*>(weights)[at]);
      const auto result = Pack<float, N>::load(results + pair * width, index);
#pragma unroll
      for (int i = 0; i < N; ++i) sums[i] += weight * result[i];
    }
    Pack<T, N>::of([&](int i) { return sums[i]; }).store(out + token * out_stride, index);
  });
}

}  // namespace jitcache
