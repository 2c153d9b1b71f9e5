// The shapes, strides and options of an attention call. Mirrored in src/jitcache/ops/attention.py.
#pragma once

#include "numeric.cuh"

namespace jitcache {

struct AttentionLayout {
  struct Strides {
    i64 page, token, head;
  } q, k, v, out;
  i64 table_stride, slopes_stride, tokens;
  int sequences, kv_heads, group, head_size, page_size;
  int row_blocks, splits;
  int left, right;  // the window, in keys to each side
  float scale, softcap;

  __device__ int heads() const { return kv_heads * group; }

  // A split's results are dense: (splits, tokens, heads), and for the outputs head_size more.
  __device__ i64 partial_row(int split, i64 token, int head) const { return (split * tokens + token) * heads() + head; }
};

}  // namespace jitcache
