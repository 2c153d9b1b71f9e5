// out = input W + bias, for integer, FP8 or 16-bit weights.
//
// With `partials`, K is split over blockIdx.y, each block leaves its sums there, and split_k_sum.cu finishes.
//
// /// kernel
// entry = "jitcache::quantized_linear<T, Fp8, Bits, Group, jitcache::GemmConfig<BlockM, BlockN, Warps, Stages, TensorCores, Vectorized, Dp2a>>"
// [params]
// T = ["jitcache::f16", "jitcache::bf16"]
// Fp8 = [false, true]
// Bits = [4, 8, 16]
// Group = [32, 16, 64, 128]  # with 128, the input comes from scale_inputs.cu
// BlockM = 64
// BlockN = 64
// Warps = 4
// Stages = 1
// TensorCores = [false, true]
// Vectorized = [true, false]
// Dp2a = [false, true]
// ///
#include "include/gemm.cuh"
#include "include/rows.cuh"

namespace jitcache {

// Mirrored in src/jitcache/ops/linear_layers.py.
struct LinearLayout {
  i64 weight_stride;
  int n, k, k_per_split;
  int groups;
  int group_reciprocal;  // as in KRange
  int band;              // as in TileIndex
};

// `rows` locates the input and `out`. `scales` is (n, groups), and `partials` (splits, rows, n rounded up to even).
template <typename T, bool Fp8, int Bits, int Group, typename Config, typename W = Weight<T, Fp8, Bits, Group>,
          typename In = typename Conditional<Group == kPrescaledK, char, T>::type>
__global__ void __launch_bounds__(Config::kThreads, kMinBlocks<Config, Bits == 8 && !Fp8>)
    quantized_linear(T* __restrict__ out, float* __restrict__ partials, const In* __restrict__ input,
                     const W* __restrict__ weights, const float* __restrict__ scales, const T* __restrict__ bias,
                     Rows<2> rows, LinearLayout layout) {
  const TileIndex tile(layout.band);
  const int split = blockIdx.y, first_column = tile.column * Config::kBlockN;
  const i64 first_row = i64{tile.row} * Config::kBlockM;
  if (first_row >= rows.count) return;
  const int count = min(rows.count - first_row, i64{Config::kBlockM});

  __shared__ Rows<2>::Offsets offsets[Config::kBlockM];
  if (threadIdx.x < count) offsets[threadIdx.x] = rows.locate(first_row + threadIdx.x);
  __syncthreads();

  const auto input_row = [&](int row) { return GemmRow<In>{input + offsets[min(row, count - 1)].of[0]}; };
  const auto weight_row = [&](int column) {
    const i64 n = min(first_column + column, layout.n - 1);
    return GemmRow<W>{weights + n * layout.weight_stride, scales + n * layout.groups};
  };
  const auto store = [&](int row, int column, float left, float right) {
    const int n = first_column + column;
    if (row >= count || n >= layout.n) return;
    if (partials) {
      const int width = Bits == 16 ? layout.n + layout.n % 2 : layout.n;
      *reinterpret_cast<float2*>(partials + (split * rows.count + first_row + row) * width + n) = {left, right};
    } else {
      T* to = out + offsets[row].of[1] + n;
      to[0] = from_float<T>(bias ? left + to_float(bias[n]) : left);
      if (Bits < 16 || n + 1 < layout.n) to[1] = from_float<T>(bias ? right + to_float(bias[n + 1]) : right);
    }
  };
  const int first = split * layout.k_per_split;
  const KRange range = {first, min(first + layout.k_per_split, layout.k), static_cast<u32>(layout.group_reciprocal)};
  block_product<In, W, Config>(range, count, input_row, weight_row, store);
}

}  // namespace jitcache
