// Scale a GEMM's inputs for `dp2a` once, where so many blocks read them that it would be slower for each to do so.
//
// /// kernel
// entry = "jitcache::scale_inputs<T, Bits>"
// [params]
// T = ["jitcache::f16", "jitcache::bf16"]
// Bits = [4, 8]  # of the weights
// ///
#include "include/gemm_scaling.cuh"
#include "include/rows.cuh"

namespace jitcache {

// A block is one warp wide. `out` is dense: two `ScaledStep` for each step of each row, of which the second has the first's
// remainders, and is written only if they are needed. Its rows are padded to what whole warps cover.
template <typename T, int Bits, typename W = Quantized<Bits, kPrescaledK>>
__global__ void scale_inputs(char* __restrict__ out, const T* __restrict__ input, Rows<1> rows, int width) {
  const i64 row = own_row();
  if (row >= rows.count) return;
  const int k = (blockIdx.y * kWarp + threadIdx.x) * kSlice, steps = gridDim.y * kWarp * kSlice / kPrescaledK;
  ScaledStep<W>* own = reinterpret_cast<ScaledStep<W>*>(out) + 2 * (row * steps + k / kPrescaledK);

  ScaledSlice<T, W> slice;
  slice.load(input + rows.locate(row).of[0] + k, width - k);
  bool has_remainders = slice.store(own[0]);
  if (__any_sync(kAllLanes, has_remainders)) {
    has_remainders = slice.keep_remainders(has_remainders);
    slice.store(own[1]);
    if (k % kPrescaledK == 0) own[1].has_remainders = false;
  }
  if (k % kPrescaledK == 0) own[0].has_remainders = has_remainders;
}

}  // namespace jitcache
