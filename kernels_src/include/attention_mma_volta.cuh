// Q K' and P V for a warp's 16 rows, on Volta's tensor cores.
//
// The four quad pairs of m8n8k4 are two groups of 8 rows, by two sides. A side holds half of each span of columns, of
// both Q and the output, so Q takes no more registers than on later GPUs. Of every 16 keys, a side sums the two halves
// of the scores for 8, which are its own, and makes their weights.
#pragma once

#include "attention_tiles.cuh"
#include "mma.cuh"

namespace jitcache {

template <typename T, int D>
class TensorCoreMma {
 public:
  static constexpr int kRows = 2, kLanesPerRow = 4, kRowLanes = 0b1010;

  template <int BlockN>
  using Tile = PaddedTile<T, BlockN, D>;

  __device__ static int row(int r) { return first_row() + (operand_row() & 5) + 2 * r; }
  __device__ static int key(int j) { return j / 4 * 16 + own_keys() + j / 2 % 2 * 4 + (lane() & 2) + j % 2; }

  template <typename Rows>
  __device__ void load_q(Rows rows) {
    const auto from = rows(first_row() + operand_row());
#pragma unroll
    for (int c = 0; c < kChunks; ++c) q_[c] = from.template load<kChunk>(column(c)).bits;
  }

  template <int BlockN>
  __device__ void mma_qk(float (&scores)[kRows][BlockN / 4], const Tile<BlockN>& keys) const {
#pragma unroll
    for (int n = 0; n < BlockN / 16; ++n) {
      Fragment own[2] = {}, other[2] = {};
      const auto multiply = [&](Fragment(&s)[2], int first_key, int c) {
        const uint4 b = Pack<T, kChunk>::load(&keys.at[16 * n + first_key + operand_row()][column(c)], 0).bits;
        mma_m8n8k4(s[0], s[1], {q_[c].x, q_[c].y}, {b.x, b.y});
        mma_m8n8k4(s[0], s[1], {q_[c].z, q_[c].w}, {b.z, b.w});
      };
#pragma unroll
      for (int c = 0; c < kChunks; ++c) multiply(own, own_keys(), c), multiply(other, other_keys(), c);
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          scores[r][4 * n + j] = own[j / 2].at[r][j % 2] + from_other_side(other[j / 2].at[r][j % 2]);
        }
      }
    }
  }

  template <int BlockN>
  __device__ void mma_pv(const float (&p)[kRows][BlockN / 4], const Tile<BlockN>& values) {
    const auto multiply = [&](uint2 a, int first_key) {
#pragma unroll
      for (int c = 0; c < kChunks; c += 2) {
        const T* chunk = &values.at[first_key + lane() % 4][column(c) + lane() / 16 * kChunk];
        const uint4 b = Pack<T, kChunk>::load(chunk, 0).bits;
        mma_m8n8k4<true>(o_[c][0], o_[c + 1][0], a, {b.x, b.y});
        mma_m8n8k4<true>(o_[c][1], o_[c + 1][1], a, {b.z, b.w});
      }
    };
#pragma unroll
    for (int j = 0; j < BlockN / 4; j += 2) {
      const int first_key = j / 4 * 16 + j / 2 % 2 * 4;
      const uint2 a = left_operand(&p[0][j], &p[1][j]);
      multiply(a, first_key + own_keys());
      multiply({from_other_side(a.x), from_other_side(a.y)}, first_key + other_keys());
    }
  }

  __device__ void rescale(int r, float factor) {
#pragma unroll
    for (auto& chunk : o_) {
#pragma unroll
      for (Fragment& each : chunk) each.at[r][0] *= factor, each.at[r][1] *= factor;
    }
  }

  template <typename Rows>
  __device__ void store_output(Rows rows) const {
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const auto to = rows(row(r));
#pragma unroll
      for (int i = 0; i < 2 * kChunks; ++i) to.store(column(i / 2) + i % 2 * 4 + (lane() & 2), o_[i / 2][i % 2].at[r]);
    }
  }

 private:
  static constexpr int kChunks = D / kChunk / 2;  // of a side
  static constexpr int kSideBit = 8;

  __device__ static int first_row() { return lane() / 4 % 2 * 8; }
  __device__ static int operand_row() { return lane() % 4 + lane() / 16 * 4; }
  __device__ static int side() { return lane() / kSideBit % 2; }
  __device__ static int own_keys() { return 8 * side(); }
  __device__ static int other_keys() { return 8 - own_keys(); }
  __device__ static int column(int c) { return c / 4 * kSpan + side() * (kSpan / 2) + c % 4 * kChunk; }

  template <typename Value>
  __device__ static Value from_other_side(Value value) {
    return __shfl_xor_sync(kAllLanes, value, kSideBit);
  }

  // A lane has two weights of each of two rows, and must give four of one. It trades with the lane that has the rest.
  __device__ static uint2 left_operand(const float* upper_weights, const float* lower_weights) {
    const u32 upper = Pack<T, 2>::of([&](int i) { return upper_weights[i]; }).bits;
    const u32 lower = Pack<T, 2>::of([&](int i) { return lower_weights[i]; }).bits;
    const bool gives_lower = lane() & 2;
    const u32 traded = __shfl_xor_sync(kAllLanes, gives_lower ? upper : lower, 2);
    return {gives_lower ? traded : upper, gives_lower ? lower : traded};
  }

  uint4 q_[kChunks];
  Fragment o_[kChunks][2] = {};
};

}  // namespace jitcache
