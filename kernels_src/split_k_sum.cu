// Add up a split-K GEMM's partial sums, in a fixed order, and the bias.
//
// /// kernel
// entry = "jitcache::split_k_sum<T>"
// [params]
// T = ["jitcache::f16", "jitcache::bf16"]
// ///
#include "include/rows.cuh"

namespace jitcache {

// `partials` is a dense (splits, rows, width rounded up to even).
template <typename T>
__global__ void split_k_sum(T* __restrict__ out, const float* __restrict__ partials, const T* __restrict__ bias,
                            Rows<1> rows, int width, int splits) {
  const i64 row = own_row();
  if (row >= rows.count) return;
  out += rows.locate(row).of[0];
  const int pitch = width + width % 2;
  along_row(width, [&](int column) {
    float sum = bias ? to_float(bias[column]) : 0;
    for (int split = 0; split < splits; ++split) sum += partials[(split * rows.count + row) * pitch + column];
    out[column] = from_float<T>(sum);
  });
}

}  // namespace jitcache
