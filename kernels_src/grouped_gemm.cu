// The grouped GEMM of an expert layer: for all the experts at once, their (token, choice) pairs times their weights.
//
// A block takes BlockM pairs of one expert, and BlockN rows of its weights. When gated, those rows are gates and their
// partners in turn, so that SiLU-and-multiply needs no exchange.
//
// /// kernel
// entry = "jitcache::grouped_gemm<T, Fp8, Bits, Group, Native, jitcache::GemmConfig<BlockM, BlockN, Warps, Stages, TensorCores, Vectorized, Dp2a>>"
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
// Dp2a = [false, true]
// ///
#include "include/activation.cuh"
#include "include/gemm.cuh"
#include "include/routing.cuh"

namespace jitcache {

// Mirrored in src/jitcache/ops/experts.py.
struct GemmLayout {
  i64 input_stride, expert_stride, weight_stride;
  i64 scale_expert_stride, scale_row_stride;
  int n, k;
  int pairs_per_input;   // top_k where the inputs are tokens, and 1 where they are pairs
  int is_gated;          // and so the output is T; otherwise it is float, for the sum over top_k
  int gate_row, up_row;  // where each half of the weights starts
  int scale_row_shift;   // log2 of the weight rows that share a scale
  int group_reciprocal;  // as in KRange
  int band;              // as in TileIndex
};

// A block's part of the product, from the tiles of experts_group.cu.
template <int BlockM>
struct BlockRows {
  int expert, count, column_tile;
  const int* pairs;

  __device__ BlockRows(const RowTile* tiles, const int* sorted, const int*, const int*, Routing routing, int band) {
    const TileIndex own(band);
    const bool exists = own.row < first_tile(routing.experts, routing.pairs(), BlockM);
    const RowTile tile = exists ? tiles[own.row] : RowTile{};
    expert = tile.expert, count = tile.count, column_tile = own.column, pairs = sorted + tile.first;
  }

  __device__ u32 pair(int row) const { return pairs[min(row, count - 1)]; }
  __device__ u32 input(int row, u32 pairs_per_input) const { return pair(row) / pairs_per_input; }
};

// Tiles of one row need no sorting: the grid is (tokens, choices, column tiles). Pairs that share an expert run side by
// side, and so share its weights in L2.
template <>
struct BlockRows<1> {
  int expert, count, column_tile;
  u32 own_pair;

  __device__ BlockRows(const RowTile*, const int*, const int* ids, const int* map, Routing routing, int)
      : expert(routing.expert_of(blockIdx.x, blockIdx.y, ids, map)),
        count(expert >= 0),
        column_tile(blockIdx.z),
        own_pair(blockIdx.x * routing.top_k + blockIdx.y) {}

  __device__ u32 pair(int) const { return own_pair; }
  __device__ u32 input(int, u32 pairs_per_input) const { return pairs_per_input == 1 ? own_pair : blockIdx.x; }
};

// `out` is dense, with a row for each pair.
template <typename T, bool Fp8, int Bits, int Group, bool Native, typename Config,
          typename W = Weight<T, Fp8, Bits, Group>, typename In = typename Conditional<Native, e4m3, T>::type>
__global__ void __launch_bounds__(Config::kThreads, kMinBlocks<Config, Bits == 8 && (!Fp8 || __CUDA_ARCH__ == 800)>)
    grouped_gemm(void* __restrict__ out, const In* __restrict__ input, const W* __restrict__ weights,
                 const float* __restrict__ input_scales, const float* __restrict__ weight_scales,
                 const RowTile* __restrict__ tiles, const int* __restrict__ sorted, const int* __restrict__ ids,
                 const int* __restrict__ map, Routing routing, GemmLayout layout) {
  const BlockRows<Config::kBlockM> rows(tiles, sorted, ids, map, routing, layout.band);
  if (rows.count == 0) return;
  const int first_column = rows.column_tile * Config::kBlockN;
  const int scales_per_input = layout.group_reciprocal ? (layout.k + kPromotionK - 1) / kPromotionK : 1;
  const u32 expert = rows.expert;
  weights += expert * layout.expert_stride, weight_scales += expert * layout.scale_expert_stride;

  const auto input_row = [&](int row) {
    const i64 index = rows.input(row, layout.pairs_per_input);
    return GemmRow<In>{input + index * layout.input_stride, Native ? input_scales + index * scales_per_input : nullptr};
  };
  const auto weight_row = [&](int column) {
    const int half = column % 2 ? layout.up_row : layout.gate_row;
    const u32 row = min((first_column + column) >> layout.is_gated, layout.n - 1) + half;
    const float* scales = weight_scales + (Fp8 ? row >> layout.scale_row_shift : row) * layout.scale_row_stride;
    return GemmRow<W>{weights + row * layout.weight_stride, kSame<W, T> ? nullptr : scales};
  };
  const auto store = [&](int row, int column, float left, float right) {
    const int n = (first_column + column) >> layout.is_gated;
    if (row >= rows.count || n >= layout.n) return;
    const i64 at = i64{rows.pair(row)} * layout.n + n;
    if (layout.is_gated) {
      static_cast<T*>(out)[at] = from_float<T>(Silu::of(left) * right);
    } else {
      static_cast<float*>(out)[at] = left;
      if (n + 1 < layout.n) static_cast<float*>(out)[at + 1] = right;
    }
  };
  const KRange range = {0, layout.k, static_cast<u32>(layout.group_reciprocal)};
  block_product<In, W, Config>(range, rows.count, input_row, weight_row, store);
}

}  // namespace jitcache
