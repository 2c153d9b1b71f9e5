// The RMS norms for 16-bit activations with a float32 weight. `Fused` does what fused_add_rmsnorm.cu does, with
// (input, residual) as the two arrays; otherwise they are the (out, input) of rmsnorm.cu.
//
// /// kernel
// entry = "jitcache::mixed_rmsnorm<T, Fused, Wide>"
// [params]
// T = ["jitcache::f16", "jitcache::bf16"]
// Fused = [false, true]
// Wide = [true, false]
// ///
#include "include/norm.cuh"

namespace jitcache {

template <typename T, bool Fused, bool Wide>
__global__ void __launch_bounds__(kMaxThreads, 1)
    mixed_rmsnorm(T* out, T* other, const float* __restrict__ weight, Rows<2> rows, int width, float eps, float shift) {
  constexpr int N = kPackSize<T, Wide>;
  using P = Pack<T, N>;
  const auto start = rows.locate(own_row());
  out += start.of[Fused ? 0 : 1];
  other += start.of[Fused ? 1 : 0];

  const auto row = hold<Wide>(own_row() < rows.count ? width / N : 0, [&](int i) {
    if constexpr (Fused) {
      return Sum<P>{P::load(out, i), P::load(other, i)};
    } else {
      return P::load(other, i);
    }
  });
  const float scale = inverse_rms<N>(row, width, eps);
  row.each([&](int index, const auto& x) {
    const auto w = Pack<float, N>::load(weight, index);
    if constexpr (Fused) P::of([&](int i) { return x[i]; }).store(other, index);
    P::of([&](int i) { return x[i] * scale * (shift + w[i]); }).store(out, index);
  });
}

}  // namespace jitcache
