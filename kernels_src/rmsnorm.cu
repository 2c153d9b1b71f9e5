// out = input / sqrt(mean(input^2) + eps) * (shift + weight), along each row. `out` may be `input`.
//
// /// kernel
// entry = "jitcache::rmsnorm<T, Vectorized, Float32Weight>"
// [params]
// T = ["jitcache::f16", "jitcache::bf16", "float"]
// Vectorized = [true, false]
// Float32Weight = [false, true]
// ///
#include "include/norm.cuh"

namespace jitcache {

template <typename T, bool Vectorized, bool Float32Weight,
          typename W = typename Conditional<Float32Weight, float, T>::type>
__global__ void __launch_bounds__(kMaxThreads, kMinBlocks<Vectorized>)
    rmsnorm(T* out, const T* input, const W* __restrict__ weight, Rows<2> rows, int width, float eps, float shift) {
  constexpr int N = kPackSize<T, Vectorized>;
  using P = Pack<T, N>;
  const auto start = rows.locate(own_row());
  input += start.of[0];
  out += start.of[1];

  const auto row = hold<Vectorized>(own_row() < rows.count ? width / N : 0, [&](int i) { return P::load(input, i); });
  const float scale = inverse_rms<N>(row, width, eps);
  row.each([&](int index, const P& x) {
    const auto w = weight ? Pack<W, N>::load(weight, index) : Pack<W, N>{};
    P::of([&](int i) { return x[i] * scale * (shift + w[i]); }).store(out, index);
  });
}

}  // namespace jitcache
