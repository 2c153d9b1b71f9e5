// The arguments of an attention call. AttentionLayout is mirrored in src/jitcache/ops/attention.py.
#pragma once

#include "numeric.cuh"

namespace jitcache {

struct AttentionLayout {
  struct Strides {
    i64 page, token, head;
  } q, k, v, out;
  struct ScaleStrides {
    i64 sequence, head;
  } k_descale, v_descale;
  i64 table_stride, slopes_stride, tokens;
  int sequences, kv_heads, group, head_size;
  int page_size;             // packed keys are one endless page
  int tiles, longest_tiles;  // of rows: in the grid, and in the longest sequence
  int splits, least_turns;   // a sequence too short to give each split so many turns uses fewer splits
  int left, right;           // the window, in keys to each side
  int float_sinks;           // whether they are float32, and not the queries' type
  float scale, softcap;

  __device__ int heads() const { return kv_heads * group; }

  // A split's results are dense: (splits, tokens, heads), and for the outputs head_size more.
  __device__ i64 partial_row(int split, i64 token, int head) const { return (split * tokens + token) * heads() + head; }
};

template <typename T>
struct AttentionParams {
  T* out;
  float* lse;
  float *partial_out, *partial_stats;  // if the keys are split between blocks; attention_merge.cu then finishes
  const T* q;
  const int *cu_seqlens_q, *cu_seqlens_k, *seqused_k, *block_table;
  const float *slopes, *k_descale, *v_descale;
  const void* sinks;
  AttentionLayout layout;
};

}  // namespace jitcache
