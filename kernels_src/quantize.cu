// Quantise rows to e4m3, with one scale for each group of columns: `fixed` if given, or else from the group's largest.
//
// /// kernel
// entry = "jitcache::quantize<T, Vectorized>"
// [params]
// T = ["jitcache::f16", "jitcache::bf16"]
// Vectorized = [true, false]
// ///
#include "include/fp8.cuh"
#include "include/pack.cuh"
#include "include/reduce.cuh"
#include "include/rows.cuh"

namespace jitcache {

// A warp does one group. `out` and `scales` are dense.
template <typename T, bool Vectorized>
__global__ void quantize(e4m3* __restrict__ out, float* __restrict__ scales, const T* __restrict__ input,
                         const float* __restrict__ fixed, i64 rows, i64 stride, int width, int group_width) {
  constexpr int N = kPackSize<T, Vectorized>;
  constexpr float kLeastLargest = 1e-10f;  // so that a row of zeros has a scale to divide by
  const int groups = (width + group_width - 1) / group_width;
  const i64 row = own_row() / groups;
  if (row >= rows) return;
  const int start = own_row() % groups * group_width, packs = min(group_width, width - start) / N;
  input += row * stride + start;

  float largest = kLeastLargest;
  for (int index = threadIdx.x; !fixed && index < packs; index += kWarp) {
    const auto x = Pack<T, N>::load(input, index);
#pragma unroll
    for (int i = 0; i < N; ++i) largest = fmaxf(largest, fabsf(x[i]));
  }
#pragma unroll
  for (int distance = kWarp / 2; distance > 0; distance /= 2)
    largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, distance));
  const float scale = fixed ? *fixed : largest / kLargestE4m3;
  if (threadIdx.x == 0) scales[own_row()] = scale;
  for (int index = threadIdx.x; index < packs; index += kWarp) {
    const auto x = Pack<T, N>::load(input, index);
    Pack<e4m3, N>::of([&](int i) { return x[i] / scale; }).store(out + row * width + start, index);
  }
}

}  // namespace jitcache
