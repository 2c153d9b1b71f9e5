// The grouped GEMM of an expert layer: for all the experts at once, their (token, choice) pairs times their weights.
//
// A block takes TilesM tiles of 16 pairs of one expert, and 64 rows of its weights, 16 to a warp. Both stream through a
// ring of Stages buffers, 128 bytes of K at a time. When Gated, half of each warp's rows are gates and the other
// half their partners, so that SiLU-and-multiply needs no exchange.
//
// /// kernel
// entry = "jitcache::grouped_gemm<T, Fp8, Native, Gated, TilesM, Stages, Vectorized>"
// [params]
// T = ["jitcache::f16", "jitcache::bf16"]
// Fp8 = [true, false]
// Native = [false, true]  # multiply FP8 as it is, instead of widening it
// Gated = [true, false]
// TilesM = 1
// Stages = 2
// Vectorized = [true, false]
// ///
#include "include/activation.cuh"
#include "include/warp_mma.cuh"

namespace jitcache {

constexpr int kGemmWarps = 4;
constexpr int kBlockN = kGemmWarps * kMmaM;
constexpr int kBlockKBytes = 128;  // with FP8, also the width of a block scale
constexpr int kRowBytes = kBlockKBytes + kVectorBytes;
constexpr int kRowChunks = kBlockKBytes / kVectorBytes;
constexpr int kRowsPerPass = kGemmWarps * kWarp / kRowChunks;

// Mirrored in src/jitcache/ops/experts.py.
struct GemmLayout {
  i64 input_stride, expert_stride, weight_stride;
  i64 scale_expert_stride, scale_row_stride;
  int experts, n, k;
  int pairs_per_input;   // top_k where the inputs are tokens, and 1 where they are pairs
  int gate_row, up_row;  // where each half of the weights starts
  int scale_row_shift;   // log2 of the weight rows that share a scale
  int is_blockwise;      // the scales change along K
};

struct RowTile {
  int expert, first, count;  // among the sorted pairs
};

// Row tiles are numbered through all the experts in turn. The grid has enough for any routing, so some get nothing.
__device__ inline RowTile find_row_tile(const int* starts, int experts, int tile, int tile_rows) {
  for (int expert = 0; expert < experts; ++expert) {
    const int count = starts[expert + 1] - starts[expert], tiles = (count + tile_rows - 1) / tile_rows;
    if (tile < tiles) return {expert, starts[expert] + tile * tile_rows, min(count - tile * tile_rows, tile_rows)};
    tile -= tiles;
  }
  return {};
}

// `out` is dense, with a row for each pair: of T when Gated, and otherwise of float, for the sum over top_k.
template <typename T, bool Fp8, bool Native, bool Gated, int TilesM, int Stages, bool Vectorized,
          typename E = typename Conditional<Fp8, e4m3, T>::type,
          typename Out = typename Conditional<Gated, T, float>::type>
__global__ void __launch_bounds__(kGemmWarps* kWarp, 1)
    grouped_gemm(Out* __restrict__ out, const E* __restrict__ input, const E* __restrict__ weights,
                 const float* __restrict__ input_scales, const float* __restrict__ weight_scales,
                 const int* __restrict__ groups, GemmLayout layout) {
  using Unit = typename Conditional<Fp8, e4m3x2<Native>, T>::type;
  constexpr int kBlockM = TilesM * kMmaM, kColumns = Gated ? kBlockN / 2 : kBlockN;
  constexpr int kBlockK = kBlockKBytes / sizeof(E), kStageBytes = (kBlockM + kBlockN) * kRowBytes;
  extern __shared__ uint4 shared[];
  const auto row_in = [&](int step, int row) {
    return reinterpret_cast<char*>(shared) + step % Stages * kStageBytes + row * kRowBytes;
  };

  const int column_tiles = (layout.n + kColumns - 1) / kColumns, first_column = blockIdx.x % column_tiles * kColumns;
  const RowTile row_tile = find_row_tile(groups, layout.experts, blockIdx.x / column_tiles, kBlockM);
  if (row_tile.count == 0) return;
  const int* pairs = groups + layout.experts + 1 + row_tile.first;
  const auto column_of = [&](int row) { return first_column + (Gated ? row / kMmaM * 8 + row % 8 : row); };
  const auto weight_row_of = [&](int row) { return column_of(row) + (row & 8 ? layout.up_row : layout.gate_row); };

  // What this thread copies at each step: one chunk of every kRowsPerPass-th row, inputs first. Null for padding.
  const E* sources[(kBlockM + kBlockN) / kRowsPerPass];
  const int own_row = threadIdx.x / kRowChunks, own_chunk = threadIdx.x % kRowChunks;
#pragma unroll
  for (int row = own_row, pass = 0; pass < (kBlockM + kBlockN) / kRowsPerPass; ++pass, row += kRowsPerPass) {
    if (pass < kBlockM / kRowsPerPass) {
      sources[pass] =
          row < row_tile.count ? input + pairs[row] / layout.pairs_per_input * layout.input_stride : nullptr;
    } else {
      const E* start =
          weights + row_tile.expert * layout.expert_stride + weight_row_of(row - kBlockM) * layout.weight_stride;
      sources[pass] = column_of(row - kBlockM) < layout.n ? start : nullptr;
    }
  }
  const int steps = (layout.k + kBlockK - 1) / kBlockK;
  const auto load_stage = [&](int step) {
    const int at = step * kBlockK + own_chunk * kPackSize<E, true>;
#pragma unroll
    for (int pass = 0; pass < (kBlockM + kBlockN) / kRowsPerPass; ++pass) {
      E* to = reinterpret_cast<E*>(row_in(step, own_row + pass * kRowsPerPass) + own_chunk * kVectorBytes);
      if (step < steps)
        cp_async_zfill<Vectorized>(to, sources[pass] ? sources[pass] + at : weights, sources[pass] ? layout.k - at : 0);
    }
    cp_async_commit();
  };

  const int warp_row = threadIdx.x / kWarp * kMmaM;
  Fragment accumulators[TilesM][2] = {}, totals[TilesM][2] = {};
  // Calls visit(tile, half, row) for each of this lane's rows that has a pair.
  const auto each_row = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < 2 * TilesM; ++i) {
      if (const int row = i / 2 * kMmaM + fragment_row(i % 2); row < row_tile.count) visit(i / 2, i % 2, row);
    }
  };
  const auto apply_scales = [&](int group, int groups_per_row) {
    float scales[4];
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const int row = warp_row + fragment_column(j / 2) + j % 2;
      const i64 at = row_tile.expert * layout.scale_expert_stride +
                     (weight_row_of(row) >> layout.scale_row_shift) * layout.scale_row_stride;
      scales[j] = column_of(row) < layout.n ? weight_scales[at + group] : 0;
    }
    each_row([&](int tile, int half, int row) {
      const float own = input_scales[i64{pairs[row] / layout.pairs_per_input} * groups_per_row + group];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        totals[tile][j / 2].at[half][j % 2] += accumulators[tile][j / 2].at[half][j % 2] * own * scales[j];
        accumulators[tile][j / 2].at[half][j % 2] = 0;
      }
    });
  };

#pragma unroll 1
  for (int step = 1 - Stages; step < steps; ++step) {
    if (step >= 0) cp_async_wait<Stages - 2>();
    load_stage(step + Stages - 1);  // into the buffer that the last step used
    if (step < 0) continue;
#pragma unroll
    for (int tile = 0; tile < TilesM; ++tile) {
      if (tile * kMmaM >= row_tile.count) break;
      mma_qk<kBlockKBytes / 2>(accumulators[tile], reinterpret_cast<const Unit*>(row_in(step, tile * kMmaM)),
                               reinterpret_cast<const Unit*>(row_in(step, kBlockM + warp_row)));
    }
    if (Fp8 && (layout.is_blockwise || step == steps - 1))
      layout.is_blockwise ? apply_scales(step, steps) : apply_scales(0, 1);
  }

  // The epilogue.
  each_row([&](int tile, int half, int row) {
    const auto& results = Fp8 ? totals[tile] : accumulators[tile];
#pragma unroll
    for (int j = 0; j < (Gated ? 2 : 4); ++j) {
      const int column = column_of(warp_row + fragment_column(j / 2) + j % 2);
      const float value = results[j / 2].at[half][j % 2];
      if (column >= layout.n) continue;
      out[i64{pairs[row]} * layout.n + column] =
          from_float<Out>(Gated ? Silu::of(value) * results[1].at[half][j % 2] : value);
    }
  });
}

}  // namespace jitcache
