// Flash attention over sequences of any lengths, with packed or paged keys and values.
//
// Each warp keeps its rows of Q in registers. The block walks its keys a tile at a time: values load while the scores
// are computed, and the next keys while the values are summed.
//
// /// kernel
// entry = "jitcache::attention<T, Fp8Cache, D, TensorCores, Warps, WarpM, BlockN, Vectorized>"
// [params]
// T = ["jitcache::f16", "jitcache::bf16"]
// Fp8Cache = false
// D = [64, 128, 192, 256, 384, 512]  # the head size, rounded up
// TensorCores = false      # float16 from sm_70, and bfloat16 from sm_80
// Warps = 4                # for each part of the head
// WarpM = 16               # the rows of a warp
// BlockN = 16              # the keys in a tile
// Vectorized = [true, false]
// ///
#include "include/attention_loader.cuh"
#include "include/attention_simt.cuh"
#include "include/attention_warp.cuh"
#if __CUDA_ARCH__ >= 750
#include "include/attention_mma.cuh"
#elif __CUDA_ARCH__ >= 700
#include "include/attention_mma_volta.cuh"
#endif

namespace jitcache {

// Only declared on a GPU that has none.
template <typename T, int D>
class TensorCoreMma;

template <typename T, bool Fp8Cache, int D, bool TensorCores, int Warps, int WarpM, int BlockN, bool Vectorized>
__global__ void __launch_bounds__(kHeadParts<D> * Warps * kWarp, 1)
    attention(T* __restrict__ out, float* __restrict__ lse, float* __restrict__ partial_out,
              float* __restrict__ partial_stats, const T* __restrict__ q,
              const CacheElement<T, Fp8Cache>* __restrict__ k, const CacheElement<T, Fp8Cache>* __restrict__ v,
              const int* __restrict__ cu_seqlens_q, const int* __restrict__ cu_seqlens_k,
              const int* __restrict__ seqused_k, const int* __restrict__ block_table, const float* __restrict__ slopes,
              const float* __restrict__ k_descale, const float* __restrict__ v_descale, const void* __restrict__ sinks,
              AttentionLayout layout) {
  static_assert(!TensorCores || WarpM == 16);
  constexpr int kParts = kHeadParts<D>, kPartD = D / kParts;
  using Mma = typename Conditional<TensorCores, TensorCoreMma<T, kPartD>, SimtMma<kPartD, WarpM / kLaneGroups>>::type;
  using Tile = typename Mma::template Tile<BlockN>;
  using Loader = TileLoader<CacheElement<T, Fp8Cache>, kPartD, BlockN / (Warps * kLaneGroups), Vectorized, Tile>;
  __shared__ Tile k_tiles[kParts], v_tiles[kParts];
  ScoreExchange exchange = {nullptr, Warps * kWarp};
  if constexpr (kParts > 1) {
    __shared__ float buffer[kParts * Warps * kWarp * Mma::kRows * BlockN / Mma::kLanesPerRow];
    exchange.buffer = buffer;
  }

  const AttentionParams<T> params = {out,          lse,          partial_out, partial_stats, q,
                                     cu_seqlens_q, cu_seqlens_k, seqused_k,   block_table,   slopes,
                                     k_descale,    v_descale,    sinks,       layout};
  const WorkTile work = find_work<Warps * WarpM, kParts>(params, BlockN);
  if (BlockRows<T, Vectorized>(params, work).template skip<Warps * WarpM>()) return;

  Tile &k_tile = k_tiles[work.part], &v_tile = v_tiles[work.part];
  Loader k_loader(k_tile, {k, layout.k, work}), v_loader(v_tile, {v, layout.v, work});
  PageIterator pages(params, work, work.first_key() + Loader::first_row(), BlockN);
  KvSlot slot = pages.next();
  k_loader.start(slot);
  const int warp_row = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0) * WarpM;  // now provably warp-uniform
  const bool busy = Warps == 1 || warp_row < work.rows;  // in a mixed batch, a decode's other warps only load
  WarpAttention<T, Fp8Cache, Mma, Vectorized> warp(params, work, warp_row);
  k_loader.finish();

#pragma unroll 1
  for (int first = work.first_key(); first < work.end; first += BlockN) {
    float scores[Mma::kRows][BlockN / Mma::kLanesPerRow] = {};
    v_loader.start(slot);
    if (TensorCores || busy) warp.mma.mma_qk(scores, k_tile);  // tensor cores lose more by a branch than it saves
    if constexpr (kParts > 1) exchange.give(scores);
    v_loader.finish();
    if constexpr (kParts > 1) exchange.add_to(scores);
    k_loader.start(slot = pages.next());
    if (busy) {
      warp.softmax(scores, first);
      warp.mma.mma_pv(scores, v_tile);
    }
    k_loader.finish();
  }
  if (busy) warp.epilogue();
}

}  // namespace jitcache
