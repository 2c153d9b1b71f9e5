// A warp's rows of flash attention, from loading Q to the epilogue.
//
// `Mma` keeps Q and the output in registers, and multiplies: see attention_mma.cuh and attention_simt.cuh. A lane has
// scores of Mma::kRows rows, and scores[r][j] is that of Mma::row(r) and Mma::key(j). A row's scores are spread over
// Mma::kLanesPerRow lanes, whose numbers differ in the bits Mma::kRowLanes.
#pragma once

#include "attention_scheduler.cuh"
#include "attention_tiles.cuh"
#include "softmax.cuh"

namespace jitcache {

template <typename T, typename Mma, bool Vectorized>
class WarpAttention {
 public:
  Mma mma;

  // Mma's rows count from `first_row` of the block's. `row_lanes` is for a kernel that spreads a row's keys further.
  __device__ WarpAttention(const AttentionParams<T>& params, const WorkTile& work, int first_row,
                           int row_lanes = Mma::kRowLanes)
      : params_(params), layout_(params.layout), work_(work), first_row_(first_row), row_lanes_(row_lanes) {
    mma.load_q([&](int row) { return head_in(const_cast<T*>(params.q), layout_.q, locate(row)); });
#pragma unroll
    for (int r = 0; r < Mma::kRows; ++r) {
      const Query query = locate(Mma::row(r));
      centre_[r] = work.diagonal + query.position;
      slope_[r] = params.slopes ? kLog2E * params.slopes[work.sequence * layout_.slopes_stride + query.head] : 0;
    }
  }

  // Turn the scores of the keys from `first` on into weights. If a maximum moves, the output is rescaled.
  template <int N>
  __device__ void softmax(float (&scores)[Mma::kRows][N], int first) {
    scale_and_mask(scores, first);
    bool lags = false;
#pragma unroll
    for (int r = 0; r < Mma::kRows; ++r) lags |= softmax_[r].lags(max_of(scores[r]));
    if (__any_sync(kAllLanes, lags)) {
#pragma unroll
      for (int r = 0; r < Mma::kRows; ++r) mma.rescale(r, softmax_[r].raise_max(max_of(scores[r]), row_lanes_));
    }
#pragma unroll
    for (int r = 0; r < Mma::kRows; ++r) softmax_[r].exponentiate(scores[r]);
  }

  // Lanes that share a row store the same statistics.
  __device__ void epilogue() {
    first_row_ = opaque(first_row_);  // locate the rows afresh: kept since loading Q, they would spill
#pragma unroll
    for (int r = 0; r < Mma::kRows; ++r) {
      softmax_[r].finish(row_lanes_);
      mma.rescale(r, softmax_[r].normalizer());
      const Query query = locate(Mma::row(r));
      if (query.size && params_.partial_out) {
        reinterpret_cast<OnlineSoftmax*>(params_.partial_stats)[partial_row(query)] = softmax_[r];
      } else if (query.size && params_.lse) {
        params_.lse[query.head * layout_.tokens + token(query)] = softmax_[r].lse();
      }
    }
    if (params_.partial_out) {
      mma.store_output([&](int row) {
        const Query query = locate(row);
        return GlobalRow<float, true>{params_.partial_out + partial_row(query) * layout_.head_size, query.size};
      });
    } else {
      mma.store_output([&](int row) { return head_in(params_.out, layout_.out, locate(row)); });
    }
  }

 private:
  struct Query {
    int position, head;
    int size;  // 0 past the sequence's end
  };

  __device__ Query locate(int row) const {
    const u32 in_sequence = work_.first_row + first_row_ + row;
    const int position = in_sequence / layout_.group, in_group = in_sequence % layout_.group;
    return {position, work_.kv_head * layout_.group + in_group, first_row_ + row < work_.rows ? layout_.head_size : 0};
  }

  __device__ i64 token(const Query& query) const { return work_.first_token + query.position; }
  __device__ i64 partial_row(const Query& query) const {
    return layout_.partial_row(work_.split, token(query), query.head);
  }

  __device__ GlobalRow<T, Vectorized> head_in(T* array, const AttentionLayout::Strides& strides,
                                              const Query& query) const {
    return {array + token(query) * strides.token + query.head * strides.head, query.size};
  }

  // Scale, cap, bias and mask the scores, leaving them in base 2.
  template <int N>
  __device__ void scale_and_mask(float (&scores)[Mma::kRows][N], int first) const {
    const auto each_score = [&](auto change) {
#pragma unroll
      for (int i = 0; i < Mma::kRows * N; ++i) change(scores[i / N][i % N], i / N, first + Mma::key(i % N));
    };
    if (layout_.softcap > 0) {
      const float inward = 2 * kLog2E * layout_.scale / layout_.softcap, cap = kLog2E * layout_.softcap;
      each_score([&](float& score, int, int) {
        // cap * tanh(x / 2 * ln 2). Near 0 the closed form cancels, and a large cap would magnify that.
        const float x = score * inward, half = x * (kLn2 / 2);
        score =
            fabsf(x) < 0.1f ? cap * half * (1 - half * half * (1.0f / 3)) : cap - __fdividef(2 * cap, fast_exp2(x) + 1);
      });
    } else {
      // Fused with the subtraction of the maximum, a large score would leave its rounding error in the exponent.
      each_score([&](float& score, int, int) { score = __fmul_rn(score, kLog2E * layout_.scale); });
    }
    if (params_.slopes) each_score([&](float& score, int r, int key) { score -= slope_[r] * abs(centre_[r] - key); });

    const auto begin = [&](int r) { return centre_[r] - layout_.left; };
    const auto end = [&](int r) { return min(centre_[r] + layout_.right + 1, work_.end); };
    if (__any_sync(kAllLanes, first < begin(Mma::kRows - 1) || first + N * Mma::kLanesPerRow > end(0))) {
      each_score([&](float& score, int r, int key) {
        if (key < begin(r) || key >= end(r)) score = -infinity();
      });
    }
  }

  const AttentionParams<T>& params_;
  const AttentionLayout& layout_;
  const WorkTile& work_;
  int first_row_, row_lanes_;
  int centre_[Mma::kRows];   // the key that lines up with the row
  float slope_[Mma::kRows];  // of ALiBi, in base 2
  OnlineSoftmax softmax_[Mma::kRows];
};

}  // namespace jitcache
