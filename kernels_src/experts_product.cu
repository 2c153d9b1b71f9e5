// One of an expert layer's two products, for all the experts at once.
//
// A block takes 16 Tiles of one expert's pairs, and 64 rows of its weights, 16 to a warp. Both stream through a
// ring of Stages buffers, 128 bytes of depth at a time. When Gated, half of each warp's rows are gates and the other
// half their partners, so that SiLU-and-multiply needs no exchange.
//
// /// kernel
// entry = "jitcache::experts_product<T, Fp8, Native, Gated, Tiles, Stages, Wide>"
// [params]
// T = ["jitcache::f16", "jitcache::bf16"]
// Fp8 = [true, false]
// Native = [false, true]  # multiply FP8 as it is, instead of widening it
// Gated = [true, false]
// Tiles = 1
// Stages = 2
// Wide = [true, false]
// ///
#include "include/activation.cuh"
#include "include/warp_product.cuh"

namespace jitcache {

constexpr int kProductWarps = 4;
constexpr int kWeightRows = kProductWarps * kWarpRows;
constexpr int kDepthBytes = 128;  // with FP8, also the width of a block scale
constexpr int kRowBytes = kDepthBytes + kVectorBytes;
constexpr int kRowChunks = kDepthBytes / kVectorBytes;
constexpr int kRowsPerPass = kProductWarps * kWarp / kRowChunks;

// src/jitcache/ops/experts.py fills it in.
struct ProductLayout {
  i64 input_stride, expert_stride, weight_stride;
  i64 scale_expert_stride, scale_row_stride;
  int experts, columns, depth;
  int pairs_per_input;   // top_k where the inputs are tokens, and 1 where they are pairs
  int gate_row, up_row;  // where each half of the weights starts
  int scale_row_shift;   // log2 of the weight rows that share a scale
  int is_blockwise;      // the scales change along the depth
};

template <bool Condition, typename Yes, typename No>
struct Choose {
  using type = Yes;
};
template <typename Yes, typename No>
struct Choose<false, Yes, No> {
  using type = No;
};

struct Share {
  int expert, first, count;  // among the sorted pairs
};

// Row tiles are numbered through all the experts in turn. The grid has enough for any routing, so some get nothing.
__device__ inline Share find_share(const int* starts, int experts, int tile, int tile_rows) {
  for (int expert = 0; expert < experts; ++expert) {
    const int count = starts[expert + 1] - starts[expert], tiles = (count + tile_rows - 1) / tile_rows;
    if (tile < tiles) return {expert, starts[expert] + tile * tile_rows, min(count - tile * tile_rows, tile_rows)};
    tile -= tiles;
  }
  return {};
}

// `out` is dense, with a row for each pair: of T when Gated, and otherwise of float, for the sum over top_k.
template <typename T, bool Fp8, bool Native, bool Gated, int Tiles, int Stages, bool Wide,
          typename E = typename Choose<Fp8, e4m3, T>::type, typename Out = typename Choose<Gated, T, float>::type>
__global__ void __launch_bounds__(kProductWarps* kWarp, 1)
    experts_product(Out* __restrict__ out, const E* __restrict__ input, const E* __restrict__ weights,
                    const float* __restrict__ input_scales, const float* __restrict__ weight_scales,
                    const int* __restrict__ groups, ProductLayout layout) {
  using Unit = typename Choose<Fp8, e4m3x2<Native>, T>::type;
  constexpr int kRows = Tiles * kWarpRows, kColumns = Gated ? kWeightRows / 2 : kWeightRows;
  constexpr int kDepth = kDepthBytes / sizeof(E), kStageBytes = (kRows + kWeightRows) * kRowBytes;
  extern __shared__ uint4 shared[];
  const auto row_in = [&](int step, int row) {
    return reinterpret_cast<char*>(shared) + step % Stages * kStageBytes + row * kRowBytes;
  };

  const int column_tiles = (layout.columns + kColumns - 1) / kColumns,
            first_column = blockIdx.x % column_tiles * kColumns;
  const Share share = find_share(groups, layout.experts, blockIdx.x / column_tiles, kRows);
  if (share.count == 0) return;
  const int* pairs = groups + layout.experts + 1 + share.first;
  const auto column_of = [&](int row) { return first_column + (Gated ? row / kWarpRows * 8 + row % 8 : row); };
  const auto weight_row_of = [&](int row) { return column_of(row) + (row & 8 ? layout.up_row : layout.gate_row); };

  // What this thread copies at each step: one chunk of every kRowsPerPass-th row, inputs first. Null for padding.
  const E* sources[(kRows + kWeightRows) / kRowsPerPass];
  const int own_row = threadIdx.x / kRowChunks, own_chunk = threadIdx.x % kRowChunks;
#pragma unroll
  for (int row = own_row, pass = 0; pass < (kRows + kWeightRows) / kRowsPerPass; ++pass, row += kRowsPerPass) {
    if (pass < kRows / kRowsPerPass) {
      sources[pass] = row < share.count ? input + pairs[row] / layout.pairs_per_input * layout.input_stride : nullptr;
    } else {
      const E* start =
          weights + share.expert * layout.expert_stride + weight_row_of(row - kRows) * layout.weight_stride;
      sources[pass] = column_of(row - kRows) < layout.columns ? start : nullptr;
    }
  }
  const int steps = (layout.depth + kDepth - 1) / kDepth;
  const auto start_loading = [&](int step) {
    const int at = step * kDepth + own_chunk * kPackSize<E, true>;
#pragma unroll
    for (int pass = 0; pass < (kRows + kWeightRows) / kRowsPerPass; ++pass) {
      E* to = reinterpret_cast<E*>(row_in(step, own_row + pass * kRowsPerPass) + own_chunk * kVectorBytes);
      if (step < steps)
        copy_or_zero<Wide>(to, sources[pass] ? sources[pass] + at : weights, sources[pass] ? layout.depth - at : 0);
    }
    commit_copies();
  };

  const int warp_row = threadIdx.x / kWarp * kWarpRows;
  Fragment products[Tiles][2] = {}, totals[Tiles][2] = {};
  // Calls visit(tile, half, row) for each of this lane's rows that has a pair.
  const auto each_row = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < 2 * Tiles; ++i) {
      if (const int row = i / 2 * kWarpRows + fragment_row(i % 2); row < share.count) visit(i / 2, i % 2, row);
    }
  };
  const auto apply_scales = [&](int group, int groups_per_row) {
    float scales[4];
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const int row = warp_row + fragment_column(j / 2) + j % 2;
      const i64 at = share.expert * layout.scale_expert_stride +
                     (weight_row_of(row) >> layout.scale_row_shift) * layout.scale_row_stride;
      scales[j] = column_of(row) < layout.columns ? weight_scales[at + group] : 0;
    }
    each_row([&](int tile, int half, int row) {
      const float own = input_scales[i64{pairs[row] / layout.pairs_per_input} * groups_per_row + group];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        totals[tile][j / 2].at[half][j % 2] += products[tile][j / 2].at[half][j % 2] * own * scales[j];
        products[tile][j / 2].at[half][j % 2] = 0;
      }
    });
  };

#pragma unroll 1
  for (int step = 1 - Stages; step < steps; ++step) {
    if (step >= 0) finish_copies_but<Stages - 2>();
    start_loading(step + Stages - 1);  // into the buffer that the last step used
    if (step < 0) continue;
#pragma unroll
    for (int tile = 0; tile < Tiles; ++tile) {
      if (tile * kWarpRows >= share.count) break;
      add_dot_products<kDepthBytes / 2>(products[tile], reinterpret_cast<const Unit*>(row_in(step, tile * kWarpRows)),
                                        reinterpret_cast<const Unit*>(row_in(step, kRows + warp_row)));
    }
    if (Fp8 && (layout.is_blockwise || step == steps - 1))
      layout.is_blockwise ? apply_scales(step, steps) : apply_scales(0, 1);
  }

  each_row([&](int tile, int half, int row) {
    const auto& results = Fp8 ? totals[tile] : products[tile];
#pragma unroll
    for (int j = 0; j < (Gated ? 2 : 4); ++j) {
      const int column = column_of(warp_row + fragment_column(j / 2) + j % 2);
      const float value = results[j / 2].at[half][j % 2];
      if (column >= layout.columns) continue;
      out[i64{pairs[row]} * layout.columns + column] =
          from_float<Out>(Gated ? Silu::of(value) * results[1].at[half][j % 2] : value);
    }
  });
}

}  // namespace jitcache
