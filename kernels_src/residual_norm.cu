// sum = input + residual, and out = its layer or RMS norm, with each row's statistics. Nothing changes in place.
// `residual` and `sum` may be null together, and so may `bias`. The outputs are dense.
//
// /// kernel
// entry = "jitcache::residual_norm<T, W, Vectorized>"
// [params]
// T = ["jitcache::f16", "jitcache::bf16", "float"]
// W = ["jitcache::f16", "jitcache::bf16", "float"]
// Vectorized = [true, false]
// ///
#include "include/norm.cuh"

namespace jitcache {

template <typename T, typename W, bool Vectorized>
__global__ void __launch_bounds__(kMaxThreads, 1)
    residual_norm(T* out, T* sum, const T* input, const T* residual, const W* weight, const W* bias, Rows<2> rows,
                  int width, float* means, float* scales, float eps, bool is_rms) {
  constexpr int N = kPackSize<T, Vectorized>;
  using P = Pack<T, N>;
  using Parameters = Pack<W, N>;
  const auto start = rows.locate(own_row());
  const bool inside = own_row() < rows.count;

  const auto row = hold<Vectorized>(inside ? width / N : 0, [&](int i) {
    return Sum<P>{P::load(input + start.of[0], i), residual ? P::load(residual + start.of[1], i) : P{}};
  });
  const float mean = row.template sum<N, 0>([](float x) { return x; }) / width, centre = is_rms ? 0 : mean;
  const float scale =
      rsqrtf(row.template sum<N, 1>([&](float x) { return (x - centre) * (x - centre); }) / width + eps);
  if (inside && threadIdx.x == 0) {
    means[own_row()] = mean;
    scales[own_row()] = scale;
  }
  row.each([&](int index, const Sum<P>& x) {
    const auto w = Parameters::load(weight, index), b = bias ? Parameters::load(bias, index) : Parameters{};
    if (sum) P::of([&](int i) { return x[i]; }).store(sum + own_row() * width, index);
    P::of([&](int i) { return (x[i] - centre) * scale * w[i] + b[i]; }).store(out + own_row() * width, index);
  });
}

}  // namespace jitcache
