// Which local expert serves each (token, choice) pair. Mirrored in src/jitcache/ops/experts.py.
#pragma once

#include "numeric.cuh"

namespace jitcache {

struct Routing {
  i64 ids_stride, weights_stride;
  int tokens, top_k, experts, map_size;
  int id_words;         // 2 for 64-bit ids
  int weights_are_f32;  // or else they have the tokens' type

  __device__ int pairs() const { return tokens * top_k; }

  // -1 for an expert that is elsewhere, or that does not exist.
  __device__ int expert_of(u32 token, u32 choice, const int* ids, const int* map) const {
    const int* words = ids + (token * ids_stride + choice << id_words - 1);
    int id = id_words == 2 && words[1] ? -1 : words[0];
    if (map) id = 0 <= id && id < map_size ? map[id] : -1;
    return 0 <= id && id < experts ? id : -1;
  }

  __device__ int expert_of(u32 pair, const int* ids, const int* map) const {
    return expert_of(pair / top_k, pair % top_k, ids, map);
  }
};

// Some pairs of one expert, which a block of the grouped GEMM multiplies together.
struct alignas(16) RowTile {
  int expert, first, count;  // `first` is among the sorted pairs; a spare tile has a count of 0
};

// Where an expert's tiles begin, if `start` pairs come before its own. No earlier expert can need more room than this
// leaves, since each tile has a pair and each expert only one tile that is part full.
__device__ inline int first_tile(int expert, int start, int block_m) { return min(start, start / block_m + expert); }

}  // namespace jitcache
