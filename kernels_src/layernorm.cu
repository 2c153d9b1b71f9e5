// out = (input - mean) / sqrt(variance + eps) * weight + bias, along each row. `bias` may be null.
//
// /// kernel
// entry = "jitcache::layernorm<T, W, Vectorized>"
// [params]
// T = ["jitcache::f16", "jitcache::bf16", "float"]
// W = ["jitcache::f16", "jitcache::bf16", "float"]
// Vectorized = [true, false]
// ///
#include "include/norm.cuh"

namespace jitcache {

template <typename T, typename W, bool Vectorized>
__global__ void __launch_bounds__(kMaxThreads, 1)
    layernorm(T* out, const T* input, const W* __restrict__ weight, const W* __restrict__ bias, Rows<2> rows, int width,
              float eps) {
  constexpr int N = kPackSize<T, Vectorized>;
  using P = Pack<T, N>;
  using Parameters = Pack<W, N>;
  const auto start = rows.locate(own_row());
  input += start.of[0];
  out += start.of[1];

  // Two passes over registers: the mean of squares less the squared mean would cancel badly.
  const auto row = hold<Vectorized>(own_row() < rows.count ? width / N : 0, [&](int i) { return P::load(input, i); });
  const float mean = row.template sum<N, 0>([](float x) { return x; }) / width;
  const float scale = rsqrtf(row.template sum<N, 1>([&](float x) { return (x - mean) * (x - mean); }) / width + eps);
  row.each([&](int index, const P& x) {
    const auto w = Parameters::load(weight, index), b = bias ? Parameters::load(bias, index) : Parameters{};
    P::of([&](int i) { return (x[i] - mean) * scale * w[i] + b[i]; }).store(out, index);
  });
}

}  // namespace jitcache
