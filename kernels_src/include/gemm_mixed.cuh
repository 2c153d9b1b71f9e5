// A block's product of 16-bit inputs and quantised weights on tensor cores, from sm_80.
//
// The weights never pass through shared memory. Each warp has columns of its own, and a lane dequantises what it has
// loaded straight into the left operand of `mma`. The tokens are the right operand, so a tile may have as few as eight.
// A sum does not depend on the order of K, so each lane reads the inputs that go with the weights that it holds.
#pragma once

#include "gemm_operand.cuh"
#include "mma.cuh"

namespace jitcache {

constexpr int kMixedK = 128;  // one step along K
constexpr int kQuad = 4;      // the lanes that share a row of a fragment
static_assert(kMixedK == kPromotionK);

// The input tiles, as a ring in shared memory that cp.async fills.
template <typename T, typename W, typename Config>
class MixedInputs {
  static constexpr int kRowChunks = kMixedK / kChunkSize<T>, kPassRows = Config::kThreads / kRowChunks;
  static constexpr int kPasses = (Config::kBlockM + kPassRows - 1) / kPassRows;

 public:
  template <typename RowAt>
  __device__ MixedInputs(uint4* shared, KRange range, int count, RowAt row_at)
      : shared_(shared), range_(range), count_(count) {
    static_assert(Config::kBlockM <= Config::kThreads);
    __shared__ const T* rows[Config::kBlockM];  // in registers, these would crowd out the sums of a large tile
    if (threadIdx.x < Config::kBlockM) rows[threadIdx.x] = row_at(threadIdx.x).values;
    __syncthreads();
    rows_ = rows;
  }

  // Start the copies of one step, and close their group.
  __device__ void start(u32 step) const {
    const u32 thread = opaque(threadIdx.x);  // or each pass would keep addresses of its own in registers
    const int k = range_.first + step * kMixedK + thread % kRowChunks * kChunkSize<T>;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int row = pass * kPassRows + thread / kRowChunks;
      if (Config::kBlockM % kPassRows && row >= Config::kBlockM) continue;
      T* to = reinterpret_cast<T*>(chunk(step, row, thread % kRowChunks));
      cp_async_zfill<true>(to, rows_[row] + k, row < count_ ? range_.end - k : 0);
    }
    cp_async_commit();
  }

  // This lane's right operands of two products, for the eight tokens from `first`.
  __device__ uint4 read(u32 step, int first, int turn) const {
    constexpr int kTurns = kChunkSize<W> / kChunkSize<T>;  // that one chunk of weights lasts
    return *chunk(step, first + lane() / kQuad, (turn / kTurns * kQuad + lane() % kQuad) * kTurns + turn % kTurns);
  }

 private:
  // Swizzled, so that the two quads that read together fall in different banks.
  __device__ uint4* chunk(u32 step, u32 row, u32 index) const {
    return shared_ + (step % Config::kStages * Config::kBlockM + row) * kRowChunks + (index ^ index / 8 * 2 ^ row % 2);
  }

  uint4* shared_;
  KRange range_;
  int count_;
  const T* const* rows_;
};

// What a lane holds of one row of weights during one step.
template <typename W>
struct MixedWeights {
  static constexpr int kChunks = kMixedK / kQuad / kChunkSize<W>, kPairs = kChunkSize<W> / 2;

  Chunk<W> chunks[kChunks];
  float scales[kIsInteger<W> ? kChunks : 1];

  // `row` starts at this lane's first chunk. Past the end of K it keeps what it had, which then meets inputs of zero.
  __device__ void load(GemmRow<W> row, KRange range, int step) {
    const int first = range.first + step * kMixedK + lane() % kQuad * kChunkSize<W>;
    const GemmRow<W> own = {row.at(step * kMixedK)};
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      const int offset = i * kQuad * kChunkSize<W>;
      if (first + offset < range.end) chunks[i] = Chunk<W>::template load<true>(own.at(offset), 1);
    }
    // An integer's scale is needed to dequantise. FP8's goes on the sums of the step before, which come after this load.
#pragma unroll
    for (int i = 0; i < (kIsInteger<W> ? kChunks : 1); ++i) {
      const int k = kIsInteger<W> ? first + i * kQuad * kChunkSize<W> : max(first - kMixedK, 0);
      scales[i] = __ldg(row.scales + range.group_of(k));
    }
  }

  template <typename T>
  __device__ u32 pair(int index) const {
    return chunks[index / kPairs].template converted<T>(index % kPairs, scales[kIsInteger<W> ? index / kPairs : 0]);
  }
};

template <typename T, typename W, typename Config, typename InputRow, typename WeightRow, typename Store>
__device__ void block_mixed_gemm(KRange range, int count, InputRow input_row, WeightRow weight_row, Store store) {
  constexpr int kWarpN = Config::kBlockN / Config::kWarps, kTilesN = kWarpN / kMmaM, kTilesM = Config::kBlockM / 8;
  constexpr int kAhead = Config::kStages - 1, kProducts = kMixedK / 16;
  constexpr bool kFp8 = kSame<W, e4m3>;

  // A fragment's upper and lower rows stand for neighbouring columns, which is how `store` takes them.
  const auto column_of = [](u32 thread, int n) {
    return thread / kWarp * kWarpN + n * kMmaM + thread % kWarp / kQuad * 2;
  };
  const auto each_row = [](auto visit) {
#pragma unroll
    for (int i = 0; i < 2 * kTilesN; ++i) visit(i / 2, i % 2);
  };
  GemmRow<W> rows[kTilesN][2];
  MixedWeights<W> weights[kTilesN][2] = {};
  each_row([&](int n, int half) {
    const GemmRow<W> row = weight_row(column_of(threadIdx.x, n) + half);
    rows[n][half] = {opaque(row.at(range.first + lane() % kQuad * kChunkSize<W>)), opaque(row.scales)};
    weights[n][half].load(rows[n][half], range, 0);
  });

  // Registers hold the weights one step ahead. A deep pipeline also has them fetched into L2, as far ahead as the inputs.
  const GemmRow<W> far_row = weight_row(threadIdx.x / kWarp * kWarpN + lane() % kWarpN);
  const auto prefetch = [&](int step) {
    const int k = range.first + step * kMixedK;
    if (kAhead > 2 && k < range.end) prefetch_l2(far_row.at(k));
  };
#pragma unroll
  for (int step = 1; step < kAhead; ++step) prefetch(step);

  extern __shared__ uint4 shared[];
  const MixedInputs<T, W, Config> inputs(shared, range, count, input_row);
#pragma unroll
  for (int step = 0; step < kAhead; ++step) inputs.start(step);

  Fragment totals[kTilesM][kTilesN] = {};
  const int steps = (range.end - range.first + kMixedK - 1) / kMixedK;
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    uint4 w[kTilesN][kProducts];
#pragma unroll
    for (int i = 0; i < kTilesN * kProducts; ++i) {
      const auto pair = [&](int half, int j) {
        return weights[i / kProducts][half].template pair<T>(i % kProducts * 2 + j);
      };
      w[i / kProducts][i % kProducts] = {pair(0, 0), pair(1, 0), pair(0, 1), pair(1, 1)};
    }
    each_row([&](int n, int half) { weights[n][half].load(rows[n][half], range, step + 1); });
    prefetch(step + kAhead);
    cp_async_wait<kAhead - 1>();
    inputs.start(step + kAhead);
#pragma unroll
    for (int m = 0; m < kTilesM; ++m) {
      // The end of a large tile may be padding. Without these branches FP8's sums would all start at once, and spill.
      if (kFp8 && (m == 3 || m == 6) && kTilesM > 4 && count <= 8 * m) break;
      Fragment unscaled[kTilesN] = {};
      Fragment* sums = kFp8 ? unscaled : totals[m];
#pragma unroll
      for (int turn = 0; turn < kProducts / 2; ++turn) {
        const uint4 x = inputs.read(step, 8 * m, turn);
#pragma unroll
        for (int n = 0; n < kTilesN; ++n) {
          mma_sync(T{}, sums[n], w[n][2 * turn], x.x, x.y);
          mma_sync(T{}, sums[n], w[n][2 * turn + 1], x.z, x.w);
        }
      }
      each_row([&](int n, int half) {
#pragma unroll
        for (int j = 0; kFp8 && j < 2; ++j)
          totals[m][n].at[half][j] += unscaled[n].at[half][j] * weights[n][half].scales[0];
      });
    }
  }
  cp_async_wait_group<0>();  // the zeros past the end

  const u32 thread = opaque(threadIdx.x);  // what follows from it would spill, if it were kept through the loop
#pragma unroll
  for (int m = 0; m < kTilesM; ++m) {
    each_row([&](int n, int token) {
      const Fragment& result = totals[m][n];
      store(8 * m + thread % kQuad * 2 + token, column_of(thread, n), result.at[0][token], result.at[1][token]);
    });
  }
}

}  // namespace jitcache
