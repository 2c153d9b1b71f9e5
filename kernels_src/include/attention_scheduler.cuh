// Which rows and keys each block of an attention kernel takes.
//
// A row is one token's query for one head. The heads that share a KV head are neighbouring rows, so each key that a
// block loads serves them all.
#pragma once

#include "attention_layout.cuh"

namespace jitcache {

constexpr int kPageUnit = 16;  // this many keys, from a multiple of it, lie in one page

struct WorkTile {
  int sequence, kv_head, split;
  int first_token;      // of the sequence, among the queries
  int first_row, rows;  // `rows` counts from first_row to the sequence's end, and is not positive in a spare block
  int diagonal;         // the key that lines up with the first query
  int key_origin;       // of the sequence, among packed keys
  int begin, end;       // the keys that this block reads

  __device__ int first_key() const { return begin / kPageUnit * kPageUnit; }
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

template <int BlockM, int BlockN, typename T>
__device__ WorkTile find_work(const AttentionParams<T>& params) {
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
  const int key_tiles = (max(high - start, 0) + BlockN - 1) / BlockN;
  const int keys_per_split = (key_tiles + layout.splits - 1) / layout.splits * BlockN;
  work.begin = max(low, start + work.split * keys_per_split);
  work.end = min(high, start + (work.split + 1) * keys_per_split);
  return work;
}

}  // namespace jitcache
