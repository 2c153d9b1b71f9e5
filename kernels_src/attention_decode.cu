// Flash decoding on CUDA cores: a block is one warp, and keys and values go straight to its registers.
//
// A tensor core's 16 rows would be mostly padding here, and before sm_80 a tile reaches shared memory only through
// registers. The warp's four lane groups share out the rows, if there are enough, and else the keys. Groups with the
// same keys load the same addresses at once, so each byte is read once.
//
// /// kernel
// entry = "jitcache::attention_decode<T, D, WarpM>"
// [params]
// T = ["jitcache::f16", "jitcache::bf16"]
// D = [64, 128, 192, 256]  # the head size, rounded up
// WarpM = 16               # the most rows of a warp
// ///
#include "include/attention_loader.cuh"
#include "include/attention_simt.cuh"
#include "include/attention_warp.cuh"

namespace jitcache {

template <typename T, int D, int WarpM>
__global__ void __launch_bounds__(kWarp, 1)
    attention_decode(T* __restrict__ out, float* __restrict__ lse, float* __restrict__ partial_out,
                     float* __restrict__ partial_stats, const T* __restrict__ q, const T* __restrict__ k,
                     const T* __restrict__ v, const int* __restrict__ cu_seqlens_q,
                     const int* __restrict__ cu_seqlens_k, const int* __restrict__ seqused_k,
                     const int* __restrict__ block_table, const float* __restrict__ slopes, AttentionLayout layout) {
  constexpr int kGroupRows = WarpM / kLaneGroups;
  constexpr int kRun = D <= 128 ? 4 : 2;  // a group's keys in one step: as many as leave the registers enough
  const AttentionParams<T> params = {out,          lse,          partial_out, partial_stats, q,      k,     v,
                                     cu_seqlens_q, cu_seqlens_k, seqused_k,   block_table,   slopes, layout};
  const WorkTile work = find_work<WarpM, kPageUnit>(params);
  if (work.rows <= 0) return;

  // One, two or four lane groups hold the rows. Each such set is a key group, with a run of keys of its own.
  const int row_groups_log2 = (work.rows > kGroupRows) + (work.rows > 2 * kGroupRows);
  const int key_group = (threadIdx.x / kSpanLanes) >> row_groups_log2;
  const int own_keys = key_group * kRun, step = (kLaneGroups * kRun) >> row_groups_log2;
  const int row_lanes = kWarp - (kSpanLanes << row_groups_log2);  // the bits that choose the key group

  const KvSource<T, D, kRun, true> keys(k, layout.k, work, layout.head_size),
      values(v, layout.v, work, layout.head_size);
  RegisterTile<T, kRun, D> k_tile, v_tile;
  PageIterator pages(params, work, work.first_key() + own_keys, step);
  KvSlot slot = pages.next();
  keys.load(k_tile, slot);
  // SimtMma gives each lane group rows of its own. Here, each key group starts again from row 0.
  const int first_row = -key_group * (kGroupRows << row_groups_log2);
  WarpAttention<T, SimtMma<T, D, kGroupRows>, true> warp(params, work, first_row, row_lanes);

#pragma unroll 1
  for (int first = work.first_key(); first < work.end; first += step) {
    float scores[1][kRun];
    values.load(v_tile, slot);
    warp.mma.mma_qk(scores, k_tile);
    keys.load(k_tile, slot = pages.next());
    warp.softmax(scores, first + own_keys);
    warp.mma.mma_pv(scores, v_tile);
  }
  warp.mma.sum_output(row_lanes);
  warp.epilogue();
}

}  // namespace jitcache
