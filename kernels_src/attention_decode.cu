// Flash decoding on CUDA cores, with keys and values loaded straight into registers.
//
// A tensor core's 16 rows would be mostly padding here, and before sm_80 a tile reaches shared memory only through
// registers. A group of lanes holds all of the block's rows, each lane one chunk of their columns, so an element is
// loaded and converted once for them all. The groups take runs of keys in turn, and add up their results at the end.
//
// The launch chooses the warps, a power of two, and gives each thread a float4 of shared memory for each row.
//
// /// kernel
// entry = "jitcache::attention_decode<T, Fp8Cache, D, BlockM>"
// [params]
// T = ["jitcache::f16", "jitcache::bf16"]
// Fp8Cache = false
// D = [64, 128, 192, 256, 384, 512]  # the head size, rounded up
// BlockM = 4                         # the rows of a block: 4 or 8
// ///
#include "include/attention_loader.cuh"
#include "include/attention_simt.cuh"
#include "include/attention_warp.cuh"

namespace jitcache {

constexpr int kMostWarps = 8;  // in a block, over all parts of the head
constexpr int kRunBytes = 64;  // that a lane loads of the keys in one turn, and again of the values

// Launch bounds for so many warps keep the registers few enough for an SM to hold them, in blocks of any size.
template <int BlockM>
constexpr int kResidentWarps = BlockM == 4 ? 12 : kMostWarps;

// The statistics of this lane's row over the whole block, from those of its own warp.
template <int BlockM>
__device__ OnlineSoftmax merge_statistics(const OnlineSoftmax& own, const WorkTile& work) {
  __shared__ float2 of_warps[kMostWarps][BlockM];
  const int row = threadIdx.x % BlockM, warps = blockDim.x / kWarp;
  if (threadIdx.x % kWarp < BlockM && !work.part) of_warps[threadIdx.x / kWarp][row] = bit_cast<float2>(own);
  __syncthreads();
  OnlineSoftmax each[kMostWarps], merged;
#pragma unroll
  for (int warp = 0; warp < kMostWarps; ++warp) {
    if (warp < warps) each[warp] = bit_cast<OnlineSoftmax>(of_warps[warp][row]);
    merged.row_max = fmaxf(merged.row_max, each[warp].row_max);
  }
#pragma unroll
  for (const OnlineSoftmax& one : each) merged.row_sum += one.row_sum * fast_exp2(one.row_max - merged.row_max);
  return merged;
}

// Add up the groups' outputs, half a chunk at a time. A thread sums, and stores to `result`, the row in its own slot 0.
template <int BlockM, int Lanes, typename Mma, typename Row>
__device__ void store_sums(const Mma& mma, float4* buffer, const Row& result) {
  constexpr int kHalf = kChunk / 2, kGroupItems = Lanes * BlockM;
#pragma unroll
  for (int first = 0; first < kChunk; first += kHalf) {
    if (first) __syncthreads();
#pragma unroll
    for (int slot = 0; slot < BlockM; ++slot) {
      const auto at = [&](int i) { return mma.output(slot, first + i); };
      buffer[threadIdx.x * BlockM + Mma::row(slot)] = {at(0), at(1), at(2), at(3)};
    }
    __syncthreads();
#pragma unroll 1
    for (u32 item = threadIdx.x; item < kGroupItems; item += blockDim.x) {
      float sums[kHalf] = {};
#pragma unroll 1
      for (u32 warp = 0; warp < blockDim.x / kWarp; ++warp) {
#pragma unroll
        for (int group = 0; group < kWarp / Lanes; ++group) {
          const float4 each = buffer[warp * kWarp * BlockM + group * kGroupItems + item];
          sums[0] += each.x, sums[1] += each.y, sums[2] += each.z, sums[3] += each.w;
        }
      }
      result.store(item / BlockM * kChunk + first, sums);
    }
  }
}

template <typename T, bool Fp8Cache, int D, int BlockM>
__global__ void __launch_bounds__(kResidentWarps<BlockM>* kWarp, 1)
    attention_decode(T* __restrict__ out, float* __restrict__ lse, float* __restrict__ partial_out,
                     float* __restrict__ partial_stats, const T* __restrict__ q,
                     const CacheElement<T, Fp8Cache>* __restrict__ k, const CacheElement<T, Fp8Cache>* __restrict__ v,
                     const int* __restrict__ cu_seqlens_q, const int* __restrict__ cu_seqlens_k,
                     const int* __restrict__ seqused_k, const int* __restrict__ block_table,
                     const float* __restrict__ slopes, const float* __restrict__ k_descale,
                     const float* __restrict__ v_descale, const void* __restrict__ sinks, AttentionLayout layout) {
  constexpr int kParts = kHeadParts<D>, kLanes = D > 128 ? kWarp : D / kChunk;
  using KV = CacheElement<T, Fp8Cache>;
  constexpr int kRun = kRunBytes / sizeof(Pack<KV, kChunk>);  // a group's keys in one turn
  using Mma = SimtMma<kLanes * kChunk, BlockM, kLanes, true>;
  extern __shared__ float4 shared[];

  const AttentionParams<T> params = {out,          lse,          partial_out, partial_stats, q,
                                     cu_seqlens_q, cu_seqlens_k, seqused_k,   block_table,   slopes,
                                     k_descale,    v_descale,    sinks,       layout};
  const int step = blockDim.x / kLanes * kRun, own_keys = threadIdx.x / kLanes * kRun;
  const WorkTile work = find_work<BlockM, kParts>(params, step);
  const BlockRows<T, true> rows(params, work);
  if (rows.template skip<BlockM>()) return;

  const KvSource<KV, 1, kRun, true, kLanes> keys(k, layout.k, work), values(v, layout.v, work);
  RegisterTile<KV, kRun, 1> k_tile = {}, v_tile = {};
  PageIterator pages(params, work, work.first_key() + own_keys, step);
  KvSlot slot = pages.next();
  keys.reload(k_tile, slot);
  WarpAttention<T, Fp8Cache, Mma, true> warp(params, work, 0, threadIdx.x < kWarp);
  const ScoreExchange exchange = {reinterpret_cast<float*>(shared), static_cast<int>(blockDim.x)};
  // A warp stops when its own keys end, unless the loop has barriers.
  const int end = kParts > 1 ? work.end : work.end - __shfl_sync(kAllLanes, own_keys, 0);

#pragma unroll 1
  for (int first = work.first_key(); first < end; first += step) {
    float scores[1][kRun];
    values.reload(v_tile, slot);
    warp.mma.mma_qk(scores, k_tile);
    keys.reload(k_tile, slot = pages.next());
    if constexpr (kParts > 1) {
      exchange.give(scores);
      __syncthreads();
      exchange.add_to(scores);
      __syncthreads();
    }
    warp.softmax(scores, first + own_keys);
    warp.mma.mma_pv(scores, v_tile);
  }

  const OnlineSoftmax own = warp.statistics(0), merged = merge_statistics<BlockM>(own, work);
  warp.normalize(0, fast_exp2(own.row_max - merged.row_max) * merged.normalizer());
  const auto query = rows.locate(opaque(Mma::row(0)));
  if (threadIdx.x < BlockM) rows.store_statistics(query, merged);
  float4* const buffer = shared + work.part * blockDim.x * BlockM;
  rows.store_results([&](auto result_of) { store_sums<BlockM, kLanes>(warp.mma, buffer, result_of(query)); });
}

}  // namespace jitcache
