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
  __device__ int expert_of(int pair, const int* ids, const int* map) const {
    const int* words = ids + (pair / top_k * ids_stride + pair % top_k) * id_words;
    int id = id_words == 2 && words[1] ? -1 : words[0];
    if (map) id = 0 <= id && id < map_size ? map[id] : -1;
    return 0 <= id && id < experts ? id : -1;
  }
};

}  // namespace jitcache
