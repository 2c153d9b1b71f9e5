// Which rows and keys each block of an attention kernel takes.
//
// A row is one token's query for one head. The heads that share a KV head are neighbouring rows, so each key that a
// block loads serves them all.
//
// A warp's registers hold at most kWidestPart columns of its rows. A wider head is cut into two parts, which threadIdx.y
// tells apart. Each part attends as if it were a head of its own, except that the two add up their scores.
#pragma once

#include "attention_layout.cuh"
#include "attention_tiles.cuh"

namespace jitcache {

constexpr int kPageUnit = 16;  // this many keys, from a multiple of it, lie in one page
constexpr int kWidestPart = 256;

template <int D>
constexpr int kHeadParts = D > kWidestPart ? 2 : 1;

struct WorkTile {
  int sequence, kv_head, split;
  int first_token;      // of the sequence, among the queries
  int first_row, rows;  // `rows` counts from first_row to the sequence's end, and is not positive in a spare block
  int diagonal;         // the key that lines up with the first query
  int key_origin;       // of the sequence, among packed keys
  int begin, end;       // the keys that this block reads
  int part, first_column, columns;  // of the head, for this thread

  __device__ int first_key() const { return begin / kPageUnit * kPageUnit; }
  __device__ bool is_unused_split() const { return split > 0 && begin >= end; }
};

// Where a sequence's tiles start in the grid. Either bound leaves room for all earlier sequences, and neither needs a
// prefix sum. The first is exact for equal lengths; the second wastes at most one tile for each sequence.
template <int BlockM>
__device__ int first_tile(int sequence, const int* cu_seqlens_q, const AttentionLayout& layout) {
  const i64 rows_before = i64{cu_seqlens_q[sequence]} * layout.group;
  return min(i64{sequence} * layout.longest_tiles, rows_before / BlockM + sequence);
}

template <int BlockM>
__device__ int sequence_of(int tile, const int* cu_seqlens_q, const AttentionLayout& layout) {
  if (layout.longest_tiles == 1) return tile;  // decode does not wait for a search
  int low = 0, high = layout.sequences;
  while (high - low > 1) {
    const int middle = (low + high) / 2;
    (first_tile<BlockM>(middle, cu_seqlens_q, layout) <= tile ? low : high) = middle;
  }
  return low;
}

// `step`, a power of two, is the keys that the block takes in one turn of its loop.
template <int BlockM, int Parts, typename T>
__device__ WorkTile find_work(const AttentionParams<T>& params, int step) {
  const AttentionLayout& layout = params.layout;
  WorkTile work;
  work.kv_head = blockIdx.x % layout.kv_heads;
  work.split = blockIdx.y;
  const int tile = layout.tiles - 1 - blockIdx.x / layout.kv_heads;  // causal rows with the most keys start first
  const int sequence = work.sequence = sequence_of<BlockM>(tile, params.cu_seqlens_q, layout);
  work.first_row = (tile - first_tile<BlockM>(sequence, params.cu_seqlens_q, layout)) * BlockM;

  work.first_token = params.cu_seqlens_q[sequence];
  work.key_origin = params.cu_seqlens_k ? params.cu_seqlens_k[sequence] : 0;
  const int queries = params.cu_seqlens_q[sequence + 1] - work.first_token;
  const int keys = params.seqused_k ? params.seqused_k[sequence] : params.cu_seqlens_k[sequence + 1] - work.key_origin;
  work.rows = queries * layout.group - work.first_row;
  work.diagonal = keys - queries;

  const int last_row = work.first_row + min(work.rows, BlockM) - 1;
  const int low = max(work.diagonal + work.first_row / layout.group - layout.left, 0);
  const int high = min(work.diagonal + last_row / layout.group + layout.right + 1, keys);
  const int start = low / kPageUnit * kPageUnit;
  const int share = (max(high - start, 0) + layout.splits - 1u) / layout.splits, unit = max(step, kPageUnit);
  const int keys_per_split = (max(share, layout.least_turns * step) + unit - 1) & -unit;
  work.begin = max(low, start + work.split * keys_per_split);
  work.end = min(high, start + (work.split + 1) * keys_per_split);

  const int first_part = Parts == 1 ? layout.head_size : (layout.head_size / kChunk + 1) / 2 * kChunk;
  work.part = Parts == 1 ? 0 : threadIdx.y;
  work.first_column = work.part * first_part;
  work.columns = work.part ? layout.head_size - first_part : first_part;
  return work;
}

}  // namespace jitcache
