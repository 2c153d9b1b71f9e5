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

// Where a block's rows are, in the queries and in the results.
template <typename T, bool Vectorized>
class BlockRows {
 public:
  struct Query {
    int position, head;
    int size;  // this thread's part of the head, and 0 past the sequence's end
  };

  __device__ BlockRows(const AttentionParams<T>& params, const WorkTile& work)
      : params_(params), layout_(params.layout), work_(work) {}

  __device__ Query locate(int row) const {
    const u32 in_sequence = work_.first_row + row;
    const int position = in_sequence / layout_.group, in_group = in_sequence % layout_.group;
    return {position, work_.kv_head * layout_.group + in_group, row < work_.rows ? work_.columns : 0};
  }

  __device__ GlobalRow<T, Vectorized> q(const Query& query) const {
    return head_in(const_cast<T*>(params_.q), layout_.q, query);
  }

  __device__ void store_statistics(const Query& query, const OnlineSoftmax& softmax) const {
    if (!query.size || work_.part) return;
    if (params_.partial_out) {
      reinterpret_cast<OnlineSoftmax*>(params_.partial_stats)[partial_row(query)] = softmax;
    } else if (params_.lse) {
      params_.lse[query.head * layout_.tokens + token(query)] = softmax.lse();
    }
  }

  // Call `store` with a function from a Query to the GlobalRow for its result, be that final or a split's.
  template <typename Store>
  __device__ void store_results(Store store) const {
    if (params_.partial_out) {
      float* const part = params_.partial_out + work_.first_column;
      store([&](const Query& query) {
        return GlobalRow<float, true>{part + partial_row(query) * layout_.head_size, query.size};
      });
    } else {
      store([&](const Query& query) { return head_in(params_.out, layout_.out, query); });
    }
  }

  // Whether the block has nothing to do. An unused split tells the merge so, by statistics with no weight.
  template <int BlockM>
  __device__ bool skip() const {
    if (work_.is_unused_split() && threadIdx.x < BlockM) store_statistics(locate(threadIdx.x), {});
    return work_.rows <= 0 || work_.is_unused_split();
  }

 private:
  __device__ i64 token(const Query& query) const { return work_.first_token + query.position; }
  __device__ i64 partial_row(const Query& query) const {
    return layout_.partial_row(work_.split, token(query), query.head);
  }

  __device__ GlobalRow<T, Vectorized> head_in(T* array, const AttentionLayout::Strides& strides,
                                              const Query& query) const {
    return {array + token(query) * strides.token + query.head * strides.head + work_.first_column, query.size};
  }

  const AttentionParams<T>& params_;
  const AttentionLayout& layout_;
  const WorkTile& work_;
};

// The two parts of a wide head add up their scores through shared memory. A barrier must follow each of the two steps.
struct ScoreExchange {
  float* buffer;  // with room for the scores of all the block's threads
  int threads;    // of one part

  template <int Rows, int N>
  __device__ void give(const float (&scores)[Rows][N]) const {
#pragma unroll
    for (int i = 0; i < Rows * N; ++i) at(i, threadIdx.y) = scores[i / N][i % N];
  }

  template <int Rows, int N>
  __device__ void add_to(float (&scores)[Rows][N]) const {
#pragma unroll
    for (int i = 0; i < Rows * N; ++i) scores[i / N][i % N] += at(i, threadIdx.y ^ 1);
  }

  __device__ float& at(int i, int part) const { return buffer[(2 * i + part) * threads + threadIdx.x]; }
};

template <typename T, bool Fp8Cache, typename Mma, bool Vectorized>
class WarpAttention {
 public:
  Mma mma;

  // Mma's rows count from `first_row` of the block's. Of the warps that have the same rows, one is `first_of_rows`.
  __device__ WarpAttention(const AttentionParams<T>& params, const WorkTile& work, int first_row,
                           bool first_of_rows = true)
      : params_(params),
        layout_(params.layout),
        work_(work),
        rows_(params, work),
        first_row_(first_row),
        k_descale_(descale(params.k_descale, layout_.k_descale)) {
    mma.load_q([&](int row) { return rows_.q(locate(row)); });
#pragma unroll
    for (int r = 0; r < Mma::kRows; ++r) {
      const auto query = locate(Mma::row(r));
      centre_[r] = work.diagonal + query.position;
      slope_[r] = params.slopes ? kLog2E * params.slopes[work.sequence * layout_.slopes_stride + query.head] : 0;
      if (params.sinks && work.split == 0) {
        softmax_[r].start_with(kLog2E * sink(query.head), first_of_rows && !(threadIdx.x & Mma::kRowLanes));
      }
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
      for (int r = 0; r < Mma::kRows; ++r) mma.rescale(r, softmax_[r].raise_max(max_of(scores[r]), Mma::kRowLanes));
    }
#pragma unroll
    for (int r = 0; r < Mma::kRows; ++r) softmax_[r].exponentiate(scores[r]);
  }

  // The statistics of a row, over all the keys that this warp has seen.
  __device__ OnlineSoftmax statistics(int r) const {
    OnlineSoftmax whole = softmax_[r];
    whole.finish(Mma::kRowLanes);
    return whole;
  }

  __device__ void normalize(int r, float factor) {
    mma.rescale(r, factor * descale(params_.v_descale, layout_.v_descale));
  }

  // For a warp that has seen all of the block's keys. Lanes that share a row store the same statistics.
  __device__ void epilogue() {
    first_row_ = opaque(first_row_);  // locate the rows afresh: kept since loading Q, they would spill
#pragma unroll
    for (int r = 0; r < Mma::kRows; ++r) {
      const OnlineSoftmax whole = statistics(r);
      normalize(r, whole.normalizer());
      rows_.store_statistics(locate(Mma::row(r)), whole);
    }
    rows_.store_results([&](auto result_of) { mma.store_output([&](int row) { return result_of(locate(row)); }); });
  }

 private:
  __device__ auto locate(int row) const { return rows_.locate(first_row_ + row); }

  __device__ float sink(int head) const {
    return layout_.float_sinks ? static_cast<const float*>(params_.sinks)[head]
                               : to_float(static_cast<const T*>(params_.sinks)[head]);
  }

  // The factor from the keys or values that Mma multiplies to the true ones.
  __device__ float descale(const float* given, const AttentionLayout::ScaleStrides& strides) const {
    if constexpr (!Fp8Cache) return 1;
    const float unit = kWidenedUnit<typename Mma::template Tile<kPageUnit>::Widened>;
    return given ? unit * given[work_.sequence * strides.sequence + work_.kv_head * strides.head] : unit;
  }

  // Scale, cap, bias and mask the scores, leaving them in base 2.
  template <int N>
  __device__ void scale_and_mask(float (&scores)[Mma::kRows][N], int first) const {
    const auto each_score = [&](auto change) {
#pragma unroll
      for (int i = 0; i < Mma::kRows * N; ++i) change(scores[i / N][i % N], i / N, first + Mma::key(i % N));
    };
    const float scale = Fp8Cache ? layout_.scale * k_descale_ : layout_.scale;
    if (layout_.softcap > 0) {
      const float inward = 2 * kLog2E * scale / layout_.softcap, cap = kLog2E * layout_.softcap;
      each_score([&](float& score, int, int) {
        // cap * tanh(x / 2 * ln 2). Near 0 the closed form cancels, and a large cap would magnify that.
        const float x = score * inward, half = x * (kLn2 / 2);
        score =
            fabsf(x) < 0.1f ? cap * half * (1 - half * half * (1.0f / 3)) : cap - __fdividef(2 * cap, fast_exp2(x) + 1);
      });
    } else {
      // Fused with the subtraction of the maximum, a large score would leave its rounding error in the exponent.
      each_score([&](float& score, int, int) { score = __fmul_rn(score, kLog2E * scale); });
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
  BlockRows<T, Vectorized> rows_;
  int first_row_;
  float k_descale_;
  int centre_[Mma::kRows];   // the key that lines up with the row
  float slope_[Mma::kRows];  // of ALiBi, in base 2
  OnlineSoftmax softmax_[Mma::kRows];
};

}  // namespace jitcache
