// Q K' and P V for a warp's 16 rows, on tensor cores from Turing on.
//
// Scores and output are m16n8 fragments, and two fragments of scores are just what `mma` takes as its left operand.
#pragma once

#include "attention_tiles.cuh"
#include "mma.cuh"

namespace jitcache {

template <typename T, int D>
class TensorCoreMma {
 public:
  static constexpr int kRows = 2, kLanesPerRow = 4, kRowLanes = 0b11;

  template <int BlockN>
  using Tile = PaddedTile<T, BlockN, D>;

  __device__ static int row(int r) { return lane() / 4 + 8 * r; }
  __device__ static int key(int j) { return column(j / 2) + j % 2; }

  template <typename Rows>
  __device__ void load_q(Rows rows) {
    const auto upper = rows(row(0)), lower = rows(row(1));
    const auto pair = [](const auto& from, int fragment) { return from.template load<2>(column(fragment)).bits; };
#pragma unroll
    for (int k = 0; k < D / 16; ++k) {
      q_[k] = {pair(upper, 2 * k), pair(lower, 2 * k), pair(upper, 2 * k + 1), pair(lower, 2 * k + 1)};
    }
  }

  template <int BlockN>
  __device__ void mma_qk(float (&scores)[kRows][BlockN / 4], const Tile<BlockN>& keys) const {
    const int own_key = lane() % 8 + lane() / 16 * 8, own_column = lane() / 8 % 2 * kChunk;
    Fragment s[BlockN / 8] = {};
#pragma unroll
    for (int k = 0; k < D / 16; ++k) {
#pragma unroll
      for (int f = 0; f < BlockN / 8; f += 2) {
        const uint4 b = ldmatrix_x4(&keys.at[own_key + 8 * f][own_column + 16 * k]);
        mma_sync(T{}, s[f], q_[k], b.x, b.y);
        mma_sync(T{}, s[f + 1], q_[k], b.z, b.w);
      }
    }
#pragma unroll
    for (int j = 0; j < BlockN / 4; ++j) scores[0][j] = s[j / 2].at[0][j % 2], scores[1][j] = s[j / 2].at[1][j % 2];
  }

  template <int BlockN>
  __device__ void mma_pv(const float (&p)[kRows][BlockN / 4], const Tile<BlockN>& values) {
    const int own_key = lane() % 16, own_column = lane() / 16 * kChunk;
    const auto pair = [&](int r, int j) { return Pack<T, 2>::of([&](int i) { return p[r][j + i]; }).bits; };
#pragma unroll
    for (int k = 0; k < BlockN / 16; ++k) {
      const uint4 a = {pair(0, 4 * k), pair(1, 4 * k), pair(0, 4 * k + 2), pair(1, 4 * k + 2)};
#pragma unroll
      for (int f = 0; f < D / 8; f += 2) {
        const uint4 b = ldmatrix_x4<true>(&values.at[own_key + 16 * k][own_column + 8 * f]);
        mma_sync(T{}, o_[f], a, b.x, b.y);
        mma_sync(T{}, o_[f + 1], a, b.z, b.w);
      }
    }
  }

  __device__ void rescale(int r, float factor) {
#pragma unroll
    for (Fragment& each : o_) each.at[r][0] *= factor, each.at[r][1] *= factor;
  }

  template <typename Rows>
  __device__ void store_output(Rows rows) const {
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const auto to = rows(row(r));
#pragma unroll
      for (int f = 0; f < D / 8; ++f) to.store(column(f), o_[f].at[r]);
    }
  }

 private:
  __device__ static int column(int fragment) { return 8 * fragment + 2 * (lane() % 4); }

  uint4 q_[D / 16];
  Fragment o_[D / 8] = {};
};

}  // namespace jitcache
