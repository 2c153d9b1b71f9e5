// The grouped GEMM of an expert layer: for all the experts at once, their (token, choice) pairs times their weights.
//
// A block takes BlockM pairs of one expert, and BlockN rows of its weights. When gated, those rows are gates and their
// partners in turn, so that SiLU-and-multiply needs no exchange.
//
// /// kernel
// entry = "jitcache::grouped_gemm<T, Fp8, Bits, Group, Native, jitcache::GemmConfig<BlockM, BlockN, Warps, Stages, TensorCores, Vectorized>>"
// [params]
// T = ["jitcache::f16", "jitcache::bf16"]
// Fp8 = [true, false]
// Bits = [16, 8, 4]
// Group = [32, 16, 64]
// Native = [false, true]  # the input is FP8 too, from quantize.cu
// BlockM = 64
// BlockN = 64
// Warps = 4
// Stages = 1
// TensorCores = [false, true]
// Vectorized = [true, false]
// ///
#include "include/activation.cuh"
#include "include/gemm.cuh"

namespace jitcache {

// Mirrored in src/jitcache/ops/experts.py.
struct GemmLayout {
  i64 input_stride, expert_stride, weight_stride;
  i64 scale_expert_stride, scale_row_stride;
  int experts, n, k;
  int pairs_per_input;   // top_k where the inputs are tokens, and 1 where they are pairs
  int is_gated;          // and so the output is T; otherwise it is float, for the sum over top_k
  int gate_row, up_row;  // where each half of the weights starts
  int scale_row_shift;   // log2 of the weight rows that share a scale
  int is_blockwise;      // the scales change along K
  int band;              // as in TileIndex
};

struct RowTile {
  int expert, first, count;  // among the sorted pairs
};

// Row tiles are numbered through all the experts in turn. The grid has enough for any routing, so some get nothing.
template <int BlockM>
__device__ RowTile find_row_tile(const int* starts, int experts, int tile) {
#pragma unroll 1
  for (int base = 0; base < experts; base += kWarp) {
    const int first = starts[min(base + lane(), experts)], end = starts[min(base + lane() + 1, experts)];
    const int own = (end - first + BlockM - 1) / BlockM;
    int through = own;  // a prefix sum over the lanes
#pragma unroll
    for (int distance = 1; distance < kWarp; distance *= 2) {
      const int before = __shfl_up_sync(kAllLanes, through, distance);
      if (lane() >= distance) through += before;
    }
    if (const int owner = __popc(__ballot_sync(kAllLanes, through <= tile)); owner < kWarp) {
      const int start = __shfl_sync(kAllLanes, first + (tile - through + own) * BlockM, owner);
      return {base + owner, start, min(__shfl_sync(kAllLanes, end, owner) - start, BlockM)};
    }
    tile -= __shfl_sync(kAllLanes, through, kWarp - 1);
  }
  return {};
}

// `out` is dense, with a row for each pair.
template <typename T, bool Fp8, int Bits, int Group, bool Native, typename Config,
          typename W = Weight<T, Fp8, Bits, Group>, typename In = typename Conditional<Native, e4m3, T>::type>
__global__ void __launch_bounds__(Config::kThreads, Config::kMinBlocks)
    grouped_gemm(void* __restrict__ out, const In* __restrict__ input, const W* __restrict__ weights,
                 const float* __restrict__ input_scales, const float* __restrict__ weight_scales,
                 const int* __restrict__ groups, GemmLayout layout) {
  const TileIndex own(layout.band);
  const RowTile tile = find_row_tile<Config::kBlockM>(groups, layout.experts, own.row);
  if (tile.count == 0) return;
  const int* pairs = groups + layout.experts + 1 + tile.first;
  const int first_column = own.column * Config::kBlockN;
  const int scales_per_input = layout.is_blockwise ? (layout.k + kPromotionK - 1) / kPromotionK : 1;

  const auto input_row = [&](int row) {
    const i64 index = static_cast<u32>(pairs[min(row, tile.count - 1)]) / layout.pairs_per_input;
    return GemmRow<In>{input + index * layout.input_stride, Native ? input_scales + index * scales_per_input : nullptr};
  };
  const auto weight_row = [&](int column) {
    const int half = column % 2 ? layout.up_row : layout.gate_row;
    const int row = min((first_column + column) >> layout.is_gated, layout.n - 1) + half;
    const float* scales = weight_scales + tile.expert * layout.scale_expert_stride;
    return GemmRow<W>{weights + tile.expert * layout.expert_stride + row * layout.weight_stride,
                      Fp8 ? scales + (row >> layout.scale_row_shift) * layout.scale_row_stride : nullptr};
  };
  const auto store = [&](int row, int column, float left, float right) {
    const int n = (first_column + column) >> layout.is_gated;
    if (row >= tile.count || n >= layout.n) return;
    const i64 at = i64{pairs[row]} * layout.n + n;
    if (layout.is_gated) {
      static_cast<T*>(out)[at] = from_float<T>(Silu::of(left) * right);
    } else {
      static_cast<float*>(out)[at] = left;
      if (n + 1 < layout.n) static_cast<float*>(out)[at + 1] = right;
    }
  };
  const KRange range = {0, layout.k, layout.is_blockwise ? u32{(1ull << 32) / kPromotionK} : 0};
  block_product<In, W, Config>(range, tile.count, input_row, weight_row, store);
}

}  // namespace jitcache
