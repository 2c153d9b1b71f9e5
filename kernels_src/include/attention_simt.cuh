// Q K' and P V on CUDA cores, in float32.
//
// Each group of `Lanes` lanes holds a few rows of Q and of the output, a lane having its chunk of each span. So an element
// of K or V is loaded once for all those rows. Lane i keeps row r in slot r ^ i. Then lanes sum their partial scores
// with no selects, and each ends up with the scores of one row, the one in its slot 0.
//
// In prefill each group has rows of its own. With `SameRows`, as in decode, all have the same rows, and different keys.
#pragma once

#include "attention_tiles.cuh"
#include "softmax.cuh"

namespace jitcache {

constexpr int kLaneGroups = kWarp / kSpanLanes;

template <int D, int Slots, int Lanes = kSpanLanes, bool SameRows = false>
class SimtMma {
 public:
  static constexpr int kRows = 1, kLanesPerRow = 1, kRowLanes = SameRows ? kWarp - Lanes : 0;

  template <int BlockN>
  using Tile = FloatTile<BlockN, D>;

  __device__ static int row(int slot) {
    return (SameRows ? 0 : threadIdx.x % kWarp / Lanes * Slots) + (slot ^ threadIdx.x % Slots);
  }
  __device__ static int key(int j) { return j; }

  template <typename Rows>
  __device__ void load_q(Rows rows) {
    const auto own = rows(row(0));  // the neighbours locate the others
#pragma unroll
    for (int slot = 0; slot < Slots; ++slot) {
      auto from = own;
      if (slot) {
        from.data = bit_cast<decltype(own.data)>(__shfl_xor_sync(kAllLanes, bit_cast<i64>(own.data), slot));
        from.size = __shfl_xor_sync(kAllLanes, own.size, slot);
      }
#pragma unroll
      for (int span = 0; span < kSpans; ++span) {
        const auto chunk = from.template load<kChunk>(chunk_column<Lanes>(span));
#pragma unroll
        for (int i = 0; i < kChunk; ++i) q_[slot][span][i] = widen(chunk, i);
      }
    }
  }

  template <int N, typename Keys>
  __device__ void mma_qk(float (&scores)[kRows][N], const Keys& keys) const {
#pragma unroll
    for (int j = 0; j < N; ++j) {
      float sums[Slots] = {};
      for_each_product(keys, j, [&](int slot, int span, int i, float k) { sums[slot] += q_[slot][span][i] * k; });
#pragma unroll
      for (int distance = Slots / 2; distance > 0; distance /= 2) {
#pragma unroll
        for (int slot = 0; slot < distance; ++slot) {
          sums[slot] += __shfl_xor_sync(kAllLanes, sums[slot + distance], distance);
        }
      }
      scores[0][j] = all_reduce_sum(sums[0], Lanes - Slots);
    }
  }

  template <int N, typename Values>
  __device__ void mma_pv(const float (&p)[kRows][N], const Values& values) {
#pragma unroll
    for (int j = 0; j < N; ++j) {
      const auto weights = of_each_slot(p[0][j]);
      for_each_product(values, j,
                       [&](int slot, int span, int i, float v) { o_[slot][span][i] += weights.at[slot] * v; });
    }
  }

  __device__ void rescale(int, float factor) {
    const auto factors = of_each_slot(factor);
    for_each_output([&](int slot, float& value) { value *= factors.at[slot]; });
  }

  // Element i of this lane's first chunk of the output.
  __device__ float output(int slot, int i) const { return o_[slot][0][i]; }

  template <typename Rows>
  __device__ void store_output(Rows rows) const {
#pragma unroll
    for (int slot = 0; slot < Slots; ++slot) {
      const auto to = rows(row(slot));
#pragma unroll
      for (int span = 0; span < kSpans; ++span) to.store(chunk_column<Lanes>(span), o_[slot][span]);
    }
  }

 private:
  static constexpr int kSpans = D / (Lanes * kChunk);

  struct PerSlot {
    float at[Slots];
  };

  // From a value of each lane's own row.
  __device__ static PerSlot of_each_slot(float own) {
    PerSlot values = {own};
#pragma unroll
    for (int slot = 1; slot < Slots; ++slot) values.at[slot] = __shfl_xor_sync(kAllLanes, own, slot);
    return values;
  }

  template <typename Source, typename Visit>
  __device__ static void for_each_product(const Source& tile, int key, Visit visit) {
#pragma unroll
    for (int span = 0; span < kSpans; ++span) {
      const auto chunk = tile.load(key, span);
#pragma unroll
      for (int i = 0; i < kChunk; ++i) {
        const float element = widen(chunk, i);
#pragma unroll
        for (int slot = 0; slot < Slots; ++slot) visit(slot, span, i, element);
      }
    }
  }

  template <typename Visit>
  __device__ void for_each_output(Visit visit) {
#pragma unroll
    for (int slot = 0; slot < Slots; ++slot) {
#pragma unroll
      for (int i = 0; i < kSpans * kChunk; ++i) visit(slot, o_[slot][i / kChunk][i % kChunk]);
    }
  }

  float q_[Slots][kSpans][kChunk];
  float o_[Slots][kSpans][kChunk] = {};
};

}  // namespace jitcache
