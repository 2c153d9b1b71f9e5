// A block's product of 16-bit inputs and integer weights by `dp2a`, which makes two products in one instruction.
//
// The sums of a span are exact, and then move to float32 totals. gemm_scaling.cuh says how the inputs become integers.
#pragma once

#include "gemm_scaling.cuh"

namespace jitcache {

constexpr int kDp2aColumns = 8;  // of one thread

// A block's inputs, which it scales on their way into shared memory.
template <typename In, typename W, typename Config>
class Dp2aInputs {
  using Step = ScaledStep<W>;
  static constexpr int kThreads = Config::kBlockM * Step::kSlices;
  static_assert(kThreads <= Config::kThreads && kThreads % kWarp == 0);

 public:
  template <typename RowAt>
  __device__ Dp2aInputs(KRange range, int count, RowAt row_at) {
    const int row = threadIdx.x / Step::kSlices, first = threadIdx.x % Step::kSlices * kSlice;
    from_ = opaque(row_at(has_slice() ? row : 0).at(first));
    end_ = row < count ? range.end - first : 0;
  }

  __device__ void load(int k) { slice_.load(from_ + u32(k), end_ - k); }

  // Return whether the step must be repeated, if any thread says so.
  __device__ bool store(Step* tile) {
    return is_below_outlier_ = has_slice() && slice_.store(tile[threadIdx.x / Step::kSlices]);
  }

  __device__ void load_remainders(const Step*) { slice_.keep_remainders(is_below_outlier_); }

 private:
  __device__ static bool has_slice() { return kThreads == Config::kThreads || threadIdx.x < kThreads; }

  const In* from_;
  int end_;
  ScaledSlice<In, W> slice_;
  bool is_below_outlier_ = false;
};

// The same for the bytes that scale_inputs.cu has left. Two threads copy each row. They have no registers to spare for the
// next step, so it waits in L2.
template <typename W, typename Config>
class Dp2aInputs<char, W, Config> {
  using Step = ScaledStep<W>;
  static constexpr int kVectors = sizeof(Step) / kVectorBytes, kLineVectors = 8;
  static_assert(2 * Config::kBlockM == Config::kThreads && Step::kSpans == 1);

 public:
  template <typename RowAt>
  __device__ Dp2aInputs(KRange range, int, RowAt row_at)
      : row_(opaque(reinterpret_cast<const uint4*>(row_at(threadIdx.x / 2).values) + threadIdx.x % 2)),
        end_(range.end) {}

  __device__ void load(int k) {
    from_ = opaque(row_ + u32(k) / Step::kSize * (2 * kVectors)), has_values_ = true;
#pragma unroll
    for (int i = 0; i < kVectors; i += kLineVectors) {
      if (k < end_) prefetch_l2(from_ + i);
    }
  }

  __device__ bool store(Step* tile) const {
    Step& to = tile[threadIdx.x / 2];
    const bool is_first = threadIdx.x % 2 == 0;
    if (!has_values_) {
      if (is_first) to.spans[0].scale = 0;
      return false;
    }
    uint4 vectors[kVectors / 2];
#pragma unroll
    for (int i = 0; i < kVectors / 2; ++i) vectors[i] = __ldg(from_ + 2 * i);
#pragma unroll
    for (int i = 0; i < kVectors / 2; ++i) reinterpret_cast<uint4*>(&to)[threadIdx.x % 2 + 2 * i] = vectors[i];
    return is_first && vectors[kVectors / 2 - 1].z;  // `has_remainders`
  }

  __device__ void load_remainders(const Step* tile) {
    from_ += kVectors, has_values_ = tile[threadIdx.x / 2].has_remainders;
  }

 private:
  const uint4 *row_, *from_ = nullptr;
  int end_;
  bool has_values_ = false;
};

// One step of one row of weights, in shared memory. Its size is mirrored in src/jitcache/ops/gemm.py.
template <typename W>
struct WeightBytes {
  uint4 values[ScaledStep<W>::kSlices];
  float scales[ScaledStep<W>::kSpans];  // of bytes, still with their zero
};

// A thread's row of the weights, one step at a time.
template <typename W>
class Dp2aWeights {
  using Step = ScaledStep<W>;
  static constexpr int kChunks = Step::kSize / kChunkSize<W>;

 public:
  GemmRow<W> row;

  // Past the end of K it keeps what it had, which then meets inputs of zero.
  __device__ void load(KRange range, int k) {
    const GemmRow<W> from = {opaque(row.at(k))};
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      if (range.end - k > i * kChunkSize<W>) chunks_[i] = Chunk<W>::template load<true>(from.at(i * kChunkSize<W>), 1);
    }
#pragma unroll
    for (int i = 0; i < Step::kSpans; ++i) scales_[i] = __ldg(row.scales + range.group_of(k + i * W::kGroup));
  }

  __device__ void store(WeightBytes<W>& to) const {
#pragma unroll
    for (int k = 0; k < Step::kSize; k += kSlice) {
      const Chunk<W>& chunk = chunks_[k / kChunkSize<W>];
      const float both = scales_[k / W::kGroup];
      if constexpr (kBits<W> == 4) {
        const u32 first = k % kChunkSize<W> / 8, offset = kNibbleOffset - zero_of<4>(both);
        const uint2 left = offset_bytes(chunk.word(first), offset), right = offset_bytes(chunk.word(first + 1), offset);
        to.values[k / kSlice] = {left.x, left.y, right.x, right.y};
      } else {
        to.values[k / kSlice] = chunk.bits;
      }
      if (k % W::kGroup == 0) to.scales[k / W::kGroup] = kBits<W> == 8 ? both : scale_of<4>(both);
    }
  }

 private:
  Chunk<W> chunks_[kChunks] = {};
  float scales_[Step::kSpans] = {};
};

// One thread's totals: neighbouring rows of inputs, by rows of weights that are `Stride` apart.
template <typename W, int Rows, int Stride>
struct ThreadDp2a {
  using Step = ScaledStep<W>;
  using Sums = int[Rows][kDp2aColumns];

  float totals[Rows][kDp2aColumns] = {};

  __device__ void multiply(const Step* inputs, const WeightBytes<W>* weights) {
#pragma unroll 1
    for (int span = 0; span < Step::kSpans; ++span) {
      Sums sums;
      typename Step::Span spans[Rows];
#pragma unroll
      for (int m = 0; m < Rows; ++m) {
        if constexpr (kBits<W> == 4) spans[m] = inputs[m].spans[span];
#pragma unroll
        for (int& sum : sums[m]) sum = kBits<W> == 4 ? spans[m].correction : 0;
      }
      const int first = span * Step::kSpanSlices;
      add(sums, inputs, weights, first);  // apart from the rest, so that it takes no instruction to start a sum
#pragma unroll 1                          // all of it would overflow Pascal's instruction cache
      for (int slice = 1; slice < Step::kSpanSlices; ++slice) add(sums, inputs, weights, first + slice);
#pragma unroll
      for (int m = 0; m < Rows; ++m) {
        const typename Step::Span own = kBits<W> == 4 ? spans[m] : inputs[m].spans[span];
#pragma unroll
        for (int n = 0; n < kDp2aColumns; ++n) {
          const float both = weights[n * Stride].scales[span];
          const float sum = kBits<W> == 4 ? sums[m][n] * both
                                          : fmaf(zero_of<8>(both), own.correction, sums[m][n]) * scale_of<8>(both);
          totals[m][n] = fmaf(sum, own.scale, totals[m][n]);
        }
      }
    }
  }

 private:
  __device__ static void add(Sums& sums, const Step* inputs, const WeightBytes<W>* weights, int slice) {
    Chunk<W> w[kDp2aColumns];
#pragma unroll
    for (int n = 0; n < kDp2aColumns; ++n) w[n].bits = weights[n * Stride].values[slice];
#pragma unroll
    for (int i = 0; i < 2 * Rows; ++i) {
      const Chunk<u16> x = {inputs[i / 2].values[slice][i % 2]};
#pragma unroll
      for (int j = 0; j < 4 * kDp2aColumns; ++j) {
        const int pair = j / kDp2aColumns, n = j % kDp2aColumns;
        sums[i / 2][n] = dp2a(x.word(pair), w[n].word(i % 2 * 2 + pair / 2), pair % 2, sums[i / 2][n]);
      }
    }
  }
};

template <typename In, typename W, typename Config, typename InputRow, typename WeightRow, typename Store>
__device__ void block_dp2a_gemm(KRange range, int count, InputRow input_row, WeightRow weight_row, Store store) {
  using Step = ScaledStep<W>;
  constexpr int kLanes = Config::kBlockN / kDp2aColumns;  // that share their rows of inputs
  constexpr int kRows = Config::kBlockM * kLanes / Config::kThreads, kPasses = Config::kBlockN / Config::kThreads;
  extern __shared__ uint4 shared[];
  Step* input_tile = reinterpret_cast<Step*>(shared);
  WeightBytes<W>* weight_tile = reinterpret_cast<WeightBytes<W>*>(input_tile + Config::kBlockM);

  // A lane's rows of the tile are kLanes apart, which avoids bank conflicts. They stand for pairs of neighbouring columns.
  const auto column_of = [](u32 row) {
    return row / (2 * kLanes) * (2 * kLanes) + row % kLanes * 2 + row / kLanes % 2;
  };
  Dp2aWeights<W> weights[kPasses];
  const auto each_pass = [&](auto visit) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) visit(weights[pass], pass * Config::kThreads + threadIdx.x);
  };
  each_pass([&](Dp2aWeights<W>& own, u32 row) {
    const GemmRow<W> found = weight_row(column_of(row));
    own.row = {opaque(found.values), opaque(found.scales)};
  });
  Dp2aInputs<In, W, Config> inputs(range, count, input_row);
  const auto load = [&](int k) {
    inputs.load(k);
    each_pass([&](Dp2aWeights<W>& own, u32) { own.load(range, k); });
  };
  load(range.first);

  const u32 first_row = threadIdx.x / kLanes * kRows, member = threadIdx.x % kLanes;
  const float* watched = &input_tile[first_row + member / Step::kSpans % kRows].spans[member % Step::kSpans].scale;
  static_assert(kRows * Step::kSpans <= kLanes);
  ThreadDp2a<W, kRows, kLanes> thread;
#pragma unroll 1
  for (int k = range.first; k < range.end;) {
    __syncthreads();  // the tiles are free
    each_pass([&](Dp2aWeights<W>& own, u32 row) { own.store(weight_tile[row]); });
    if (__syncthreads_or(inputs.store(input_tile))) {
      inputs.load_remainders(input_tile);
    } else {
      load(k += Step::kSize);
    }
    // A warp has nothing to add if its rows are padding, or if the step is repeated for other rows.
    if (__any_sync(kAllLanes, *watched != 0)) thread.multiply(input_tile + first_row, weight_tile + member);
  }

#pragma unroll
  for (int m = 0; m < kRows; ++m) {
#pragma unroll
    for (int n = 0; n < kDp2aColumns; n += 2)
      store(first_row + m, column_of(n * kLanes + member), thread.totals[m][n], thread.totals[m][n + 1]);
  }
}

}  // namespace jitcache
