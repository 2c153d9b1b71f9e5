// Where each row of some strided arrays starts. src/jitcache/ops/framework/rows.py fills it in.
#pragma once

#include "numeric.cuh"

namespace jitcache {

// threadIdx.x and blockIdx.y run along a row; threadIdx.y and blockIdx.x run over the rows.
__device__ inline i64 own_row() { return i64{blockIdx.x} * blockDim.y + threadIdx.y; }

template <typename Visit>
__device__ void along_row(int items, Visit visit) {
#pragma unroll 1
  for (u32 item = blockIdx.y * blockDim.x + threadIdx.x; item < items; item += gridDim.y * blockDim.x) visit(item);
}

constexpr int kMaxRank = 4;

template <int Arrays>
struct Rows {
  struct Level {
    i64 size;
    i64 stride[Arrays];
  };
  struct Offsets {
    i64 of[Arrays];
  };

  i64 count;
  i64 rank;
  Level levels[kMaxRank];  // innermost first

  // The usual case has rank 1, and costs no division.
  __device__ Offsets locate(i64 row) const {
    Offsets offsets = {};
#pragma unroll
    for (int level = 0; level < kMaxRank; ++level) {
      const bool last = level + 1 == kMaxRank || level + 1 == rank;
      const i64 outer = last ? 0 : static_cast<unsigned long long>(row) / levels[level].size;
      const i64 index = row - outer * levels[level].size;
#pragma unroll
      for (int array = 0; array < Arrays; ++array) offsets.of[array] += index * levels[level].stride[array];
      if (last) break;
      row = outer;
    }
    return offsets;
  }
};

}  // namespace jitcache
