// One block's tile of C = A B^T, for the experts and for quantized_linear. Both operands run along K.
//
// A kernel says how many of the tile's input rows are real, where its rows are, and what becomes of the sums:
//   input_row(row) and weight_row(column) give a GemmRow, a readable one also for the tile's padding;
//   store(row, column, left, right) takes the sums of an even column and the next.
#pragma once

#include "gemm_dp2a.cuh"
#include "gemm_mixed.cuh"
#include "gemm_warp.cuh"
#include "gemv.cuh"

namespace jitcache {

// src/jitcache/ops/gemm.py chooses these.
template <int BlockM, int BlockN, int Warps, int Stages, bool TensorCores, bool Vectorized, bool Dp2a>
struct GemmConfig {
  static constexpr int kBlockM = BlockM, kBlockN = BlockN, kWarps = Warps, kThreads = Warps * kWarp, kStages = Stages;
  // With few tokens, only other warps hide the latency of the weights. Blackwell's GEMV would spill in a quarter of the registers.
  static constexpr int kGemvBlocks = __CUDA_ARCH__ >= 1000 ? 3 : 4;
  static constexpr int kMinBlocks = BlockM == 1 ? kGemvBlocks : Stages > 1 && BlockM <= kMmaM ? 20 / Warps : 1;
  static constexpr bool kTensorCores = TensorCores, kVectorized = Vectorized, kDp2a = Dp2a;
};

// The blocks that an SM must hold. On tensor cores, 8-bit weights can take more registers than five blocks would leave.
template <typename Config, bool Bytes>
constexpr int kMinBlocks = Bytes && Config::kMinBlocks > 4 ? 3 : Config::kMinBlocks;

// A block's place among the tiles. `band` row tiles run side by side, and so share their weights in L2.
struct TileIndex {
  u32 row, column;

  __device__ explicit TileIndex(u32 band) : row(blockIdx.z * band + blockIdx.x % band), column(blockIdx.x / band) {}
};

template <typename In, typename W, typename Config, typename InputRow, typename WeightRow, typename Store>
__device__ void block_gemm(KRange range, int count, InputRow input_row, WeightRow weight_row, Store store) {
  using E = typename Conditional<Config::kTensorCores, In, float>::type;
  constexpr int kBlockM = Config::kBlockM, kBlockN = Config::kBlockN, kBlockK = kBlockKBytes / sizeof(E);
  constexpr int kWarpsM = kBlockM >= 64 && kBlockN < Config::kThreads ? 2 : 1, kWarpsN = Config::kWarps / kWarpsM;
  constexpr int kAhead = Config::kStages > 1 ? Config::kStages - 1 : 1;
  constexpr bool kFp8 = kSame<W, e4m3>;
  using Warp = WarpGemm<E, kBlockM / kWarpsM, kBlockN / kWarpsN>;

  extern __shared__ uint4 shared[];
  TileLoader<In, E, kBlockM, Config> inputs(reinterpret_cast<char*>(shared), range, count, input_row);
  TileLoader<W, E, kBlockN, Config> weights(reinterpret_cast<char*>(shared) + inputs.kSharedBytes, range, kBlockN,
                                            weight_row);
  const int steps = (range.end - range.first + kBlockK - 1) / kBlockK;
  const auto start = [&](int step) {
    if (step < steps) inputs.start(step), weights.start(step);
    if (Config::kStages > 1) cp_async_commit();
  };
#pragma unroll 1
  for (int step = 0; step < kAhead; ++step) start(step);

  // With FP8, a thread passes on the scales of one input row or one weight row, a step ahead.
  constexpr int kScaledInputs = kSame<In, e4m3> ? kBlockM : 0;
  static_assert(kScaledInputs + kBlockN <= Config::kThreads);
  __shared__ float scales[2][kFp8 ? Config::kThreads : 1];
  const float* own_scales = int(threadIdx.x) < kScaledInputs
                                ? input_row(threadIdx.x).scales
                                : weight_row((threadIdx.x - kScaledInputs) % kBlockN).scales;
  const auto scale_at = [&](int step) {
    return kFp8 && own_scales ? __ldg(own_scales + range.group_of(range.first + step * kBlockK)) : 1;
  };
  float next_scale = scale_at(0);

  const int warp_row = threadIdx.x / kWarp / kWarpsN * (kBlockM / kWarpsM);
  const int warp_column = threadIdx.x / kWarp % kWarpsN * (kBlockN / kWarpsN);
  Warp warp, totals;
#pragma unroll 1
  for (u32 step = 0; step < steps; ++step) {
    if constexpr (Config::kStages > 1) {
      cp_async_wait_group<kAhead - 1>();
    } else {
      __syncthreads();  // the only tile is free
    }
    inputs.finish(step);
    weights.finish(step);
    if constexpr (kFp8) scales[step % 2][threadIdx.x] = next_scale;
    __syncthreads();
    start(step + kAhead);
    next_scale = scale_at(step + 1);
    warp.multiply(inputs.tile(step) + warp_row * kTilePitch, weights.tile(step) + warp_column * kTilePitch);

    const bool ends_group = (kSame<E, e4m3> || range.group_reciprocal) && (step + 1) % (kPromotionK / kBlockK) == 0;
    if (kFp8 && (ends_group || step + 1 == steps)) {
      const float *of_rows = scales[step % 2] + warp_row, *of_columns = scales[step % 2] + kScaledInputs + warp_column;
      Warp::each_pair([&](int row, int column, int m, int n, int half) {
#pragma unroll
        for (int j = 0; j < 2; ++j) {
          totals.sums[m][n].at[half][j] +=
              warp.sums[m][n].at[half][j] * (kSame<In, e4m3> ? of_rows[row] : 1) * of_columns[column + j];
          warp.sums[m][n].at[half][j] = 0;
        }
      });
    }
  }

  // The epilogue.
  Warp::each_pair([&](int row, int column, int m, int n, int half) {
    const float* pair = (kFp8 ? totals : warp).sums[m][n].at[half];
    store(warp_row + row, warp_column + column, pair[0], pair[1]);
  });
}

template <typename In, typename W, typename Config, typename... Arguments>
__device__ void block_product(KRange range, int count, Arguments... arguments) {
  if constexpr (Config::kDp2a) {
    block_dp2a_gemm<In, W, Config>(range, count, arguments...);
  } else if constexpr (Config::kStages > 1 && !kSame<In, W>) {
    block_mixed_gemm<In, W, Config>(range, count, arguments...);
  } else if constexpr (Config::kBlockM < kMmaM) {
    block_gemv<In, W, Config>(range, arguments...);
  } else {
    block_gemm<In, W, Config>(range, count, arguments...);
  }
}

}  // namespace jitcache
