// Flash attention over sequences of any lengths, with packed or paged keys and values.
//
// A block takes 16 rows for each warp, a row being one token's query for one head. The heads that keys_per_split a KV
// head are neighbouring rows, so each key that a block loads serves them all. The block walks its keys a tile
// at a time: values load while the scores are computed, and the next keys while the values are summed.
//
// /// kernel
// entry = "jitcache::attention<T, D, Warps, BlockN, Vectorized>"
// [params]
// T = ["jitcache::f16", "jitcache::bf16"]
// D = [64, 128, 192, 256]  # the head size, rounded up
// Warps = 4
// BlockN = 32              # the keys in a tile
// Vectorized = [true, false]
// ///
#include "include/attention_layout.cuh"
#include "include/softmax.cuh"

namespace jitcache {

constexpr int kPageUnit = 16;  // this many keys, from a multiple of it, lie in one page

// Calls visit(row, column) for this thread's chunks of a Rows x D tile.
template <int Rows, int D, int Warps, bool Unrolled, typename Visit>
__device__ void for_each_chunk(Visit visit) {
  constexpr int kThreads = Warps * kWarp, kChunks = D / kChunk;
  static_assert(Rows * kChunks % kThreads == 0);
#pragma unroll(Unrolled ? Rows * kChunks / kThreads : 1)
  for (int i = 0; i < Rows * kChunks; i += kThreads) {
    if constexpr (kThreads % kChunks == 0) {  // a thread keeps its column, which spares it arithmetic
      visit(i / kChunks + threadIdx.x / kChunks, threadIdx.x % kChunks * kChunk);
    } else {
      visit((i + threadIdx.x) / kChunks, (i + threadIdx.x) % kChunks * kChunk);
    }
  }
}

// A block's part of the work.
struct WorkTile {
  int sequence, kv_head, split;
  int first_token, first_row, rows;  // `rows` counts from first_row to the sequence's end
  int diagonal;                      // the key that lines up with the first query
  int key_origin;                    // of the sequence, among packed keys
  int begin, end;                    // the keys that this block reads
};

template <int BlockM, int BlockN>
__device__ WorkTile find_work(const AttentionLayout& layout, const int* cu_seqlens_q, const int* cu_seqlens_k,
                              const int* seqused_k) {
  WorkTile work;
  u32 block = blockIdx.x;
  const auto next_digit = [&](u32 base) {
    const int digit = block % base;
    block /= base;
    return digit;
  };
  work.first_row = (layout.row_blocks - 1 - next_digit(layout.row_blocks)) * BlockM;  // the longest first
  work.kv_head = next_digit(layout.kv_heads);
  work.split = next_digit(layout.splits);
  work.sequence = block;

  work.first_token = cu_seqlens_q[block];
  work.key_origin = cu_seqlens_k ? cu_seqlens_k[block] : 0;
  const int queries = cu_seqlens_q[block + 1] - work.first_token;
  const int keys = seqused_k ? seqused_k[block] : cu_seqlens_k[block + 1] - work.key_origin;
  work.rows = queries * layout.group - work.first_row;
  work.diagonal = keys - queries;

  const int last_row = work.first_row + min(work.rows, BlockM) - 1;
  const int low = max(work.diagonal + work.first_row / layout.group - layout.left, 0);
  const int high = min(work.diagonal + last_row / layout.group + layout.right + 1, keys);
  const int start = low / kPageUnit * kPageUnit;
  const int keys_per_split =
      ((max(high - start, 0) + BlockN - 1) / BlockN + layout.splits - 1) / layout.splits * BlockN;
  work.begin = max(low, start + work.split * keys_per_split);
  work.end = min(high, start + (work.split + 1) * keys_per_split);
  return work;
}

// BlockN outside the work are not read but zeroed: an unused slot may hold NaN, and 0 * NaN is not 0.
template <int D, int Warps, int BlockN, bool Vectorized, typename T>
__device__ void load_kv_tile(T* tile, const T* source, const AttentionLayout::Strides& strides, const int* pages,
                             int first, const WorkTile& work, const AttentionLayout& layout) {
#pragma unroll 1
  for (int unit = first; unit < first + BlockN; unit += kPageUnit, tile += kPageUnit * kPitch<D>) {
    i64 offset = (work.key_origin + unit) * strides.token;
    if (pages && unit < work.end) {
      const u32 page = static_cast<u32>(unit) / layout.page_size;
      offset = pages[page] * strides.page + (unit - page * layout.page_size) * strides.token;
    }
    for_each_chunk<kPageUnit, D, Warps, Vectorized>([&](int row, int column) {
      const bool wanted = work.begin <= unit + row && unit + row < work.end && column < layout.head_size;
      cp_async_zfill<Vectorized>(tile + row * kPitch<D> + column, source + offset + row * strides.token + column,
                                 wanted * kChunk);
    });
  }
}

// What the scores of one of a lane's two rows depend on.
struct Row {
  int centre;   // the key that lines up with it
  float slope;  // of ALiBi, in base 2
};

// Scale, cap, bias and mask a tile of scores, leaving them in base 2.
template <int Scores>
__device__ void scale_and_mask(Fragment (&scores)[Scores], const Row (&rows)[2], int first, bool has_slopes,
                               const WorkTile& work, const AttentionLayout& layout) {
  const auto each_score = [&](auto change) {
#pragma unroll
    for (int i = 0; i < 4 * Scores; ++i) {
      change(scores[i / 4].at[i / 2 % 2][i % 2], rows[i / 2 % 2], first + fragment_column(i / 4) + i % 2);
    }
  };
  if (layout.softcap > 0) {
    const float inward = 2 * kLog2E * layout.scale / layout.softcap, cap = kLog2E * layout.softcap;
    each_score(
        [&](float& score, const Row&, int) { score = cap - __fdividef(2 * cap, fast_exp2(score * inward) + 1); });
  } else {
    each_score([&](float& score, const Row&, int) { score *= kLog2E * layout.scale; });
  }
  if (has_slopes) each_score([](float& score, const Row& row, int key) { score -= row.slope * abs(row.centre - key); });
  if (first < rows[1].centre - layout.left || first + 8 * Scores > min(rows[0].centre + layout.right + 1, work.end)) {
    each_score([&](float& score, const Row& row, int key) {
      if (key < row.centre - layout.left || key > row.centre + layout.right || key >= work.end) score = -infinity();
    });
  }
}

// With `partial_out`, the keys are split between blocks, and attention_merge.cu finishes the work.
template <typename T, int D, int Warps, int BlockN, bool Vectorized>
__global__ void __launch_bounds__(Warps* kWarp, 1)
    attention(T* __restrict__ out, float* __restrict__ lse, float* __restrict__ partial_out,
              float* __restrict__ partial_lse, const T* __restrict__ q, const T* __restrict__ k,
              const T* __restrict__ v, const int* __restrict__ cu_seqlens_q, const int* __restrict__ cu_seqlens_k,
              const int* __restrict__ seqused_k, const int* __restrict__ block_table, const float* __restrict__ slopes,
              AttentionLayout layout) {
  constexpr int kBlockM = Warps * kMmaM;
  extern __shared__ uint4 shared[];
  T* const q_tile = reinterpret_cast<T*>(shared);
  T* const k_tile = q_tile + kBlockM * kPitch<D>;
  T* const v_tile = k_tile + BlockN * kPitch<D>;

  const WorkTile work = find_work<kBlockM, BlockN>(layout, cu_seqlens_q, cu_seqlens_k, seqused_k);
  if (work.rows <= 0) return;
  const auto query_of = [&](int row) -> int { return static_cast<u32>(work.first_row + row) / layout.group; };
  const auto head_of = [&](int row) { return (work.kv_head - query_of(row)) * layout.group + work.first_row + row; };
  const auto offset_of = [&](int row, const AttentionLayout::Strides& strides) {
    return (work.first_token + query_of(row)) * strides.token + head_of(row) * strides.head;
  };
  const int* pages = block_table ? block_table + work.sequence * layout.table_stride : nullptr;
  const auto load = [&](T* tile, const T* source, const AttentionLayout::Strides& strides, int first) {
    load_kv_tile<D, Warps, BlockN, Vectorized>(tile, source + work.kv_head * strides.head, strides, pages, first, work,
                                               layout);
  };

  const int warp_row = threadIdx.x / kWarp * kMmaM;
  const bool busy = warp_row < work.rows;  // in a mixed batch, a decode's other warps only load
  Row rows[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = warp_row + fragment_row(half);
    rows[half] = {work.diagonal + query_of(row),
                  slopes ? kLog2E * slopes[work.sequence * layout.slopes_stride + head_of(row)] : 0};
  }

  const int start = work.begin / kPageUnit * kPageUnit;
  for_each_chunk<kBlockM, D, Warps, false>([&](int row, int column) {
    const bool wanted = row < work.rows && column < layout.head_size;
    cp_async_zfill<Vectorized>(q_tile + row * kPitch<D> + column, q + offset_of(row, layout.q) + column,
                               wanted * kChunk);
  });
  load(k_tile, k, layout.k, start);

  Fragment output[D / 8] = {};
  OnlineSoftmax softmax;
  for (int first = start; first < work.end; first += BlockN) {
    cp_async_wait_all();
    load(v_tile, v, layout.v, first);
    Fragment scores[BlockN / 8] = {};
    if (busy) mma_qk<D>(scores, q_tile + warp_row * kPitch<D>, k_tile);
    cp_async_wait_all();
    if (first + BlockN < work.end) load(k_tile, k, layout.k, first + BlockN);
    if (busy) {
      scale_and_mask(scores, rows, first, slopes != nullptr, work, layout);
      softmax.update(scores, output);
      mma_pv(output, scores, v_tile);
    }
  }
  cp_async_wait_all();

  // The epilogue. The output goes through the queries' tile, so that it leaves in whole chunks.
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float log_sum = softmax.finish(half, output);
    const int row = warp_row + fragment_row(half);
    if (row >= work.rows) continue;
    const i64 token = work.first_token + query_of(row), partial = layout.partial_row(work.split, token, head_of(row));
    if (lane() % 4 == 0 && partial_out) partial_lse[partial] = log_sum;
    if (lane() % 4 == 0 && !partial_out && lse) lse[head_of(row) * layout.tokens + token] = reported(log_sum);
#pragma unroll
    for (int f = 0; f < D / 8; ++f) {
      const auto value = [&](int i) { return output[f].at[half][i]; };
      if (!partial_out) {
        Pack<T, 2>::of(value).store(q_tile + row * kPitch<D> + pv_column(f), 0);
      } else if (pv_column(f) < layout.head_size) {
        Pack<float, 2>::of(value).store(partial_out + partial * layout.head_size + pv_column(f), 0);
      }
    }
  }
  if (partial_out) return;
  __syncthreads();
  for_each_chunk<kBlockM, D, Warps, false>([&](int row, int column) {
    if (row >= work.rows || column >= layout.head_size) return;
    using P = Pack<T, kPackSize<T, Vectorized>>;
    for (int i = 0; i < kChunk / kPackSize<T, Vectorized>; ++i) {
      P::load(q_tile + row * kPitch<D> + column, i).store(out + offset_of(row, layout.out) + column, i);
    }
  });
}

}  // namespace jitcache
