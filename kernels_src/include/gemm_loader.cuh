// Streams one operand of a GEMM through shared memory, converting each value once on the way.
#pragma once

#include "async_copy.cuh"
#include "gemm_operand.cuh"

namespace jitcache {

constexpr int kBlockKBytes = 128;
constexpr int kTilePitch = kBlockKBytes + kVectorBytes;  // so that eight rows fall in different banks

// Rows of G in global memory become tiles of E, kBlockKBytes wide. With one stage, the next tile waits in registers.
// With more, cp.async fills a ring of tiles, so there is no conversion.
template <typename G, typename E, int Rows, typename Config>
class TileLoader {
  static constexpr bool kAsync = Config::kStages > 1;
  static constexpr int kBlockK = kBlockKBytes / sizeof(E), kRowChunks = kBlockK / kChunkSize<G>;
  static constexpr int kPassRows = Config::kThreads / kRowChunks, kPasses = (Rows + kPassRows - 1) / kPassRows;
  static_assert(!kAsync || kSame<G, E>);

 public:
  // Mirrored in src/jitcache/ops/gemm.py.
  static constexpr int kSharedBytes = Config::kStages * Rows * kTilePitch;

  // cp.async skips the rows from `count` on. It bypasses L1, so all their reads would queue at one line of L2.
  template <typename RowAt>
  __device__ TileLoader(char* shared, KRange range, int count, RowAt row_at)
      : shared_(shared), range_(range), count_(count) {
    each_pass([&](int pass) {
      rows_[pass] = row_at(own_row(pass));
      prefetch_scale(pass, 0);
    });
  }

  __device__ char* tile(u32 step) const { return shared_ + step % Config::kStages * Rows * kTilePitch; }

  __device__ void start(int step) {
    const int k = own_k(step);
    each_pass([&](int pass) {
      if constexpr (kAsync) {
        G* to = reinterpret_cast<G*>(place(step, pass));
        cp_async_zfill<true>(to, rows_[pass].at(k), own_row(pass) < count_ ? range_.end - k : 0);
      } else {
        chunks_[pass] = Chunk<G>::template load<Config::kVectorized>(rows_[pass].at(k), range_.end - k);
      }
    });
  }

  // Once this thread's own copies have arrived. The tile is whole after the next barrier.
  __device__ void finish(int step) {
    if constexpr (!kAsync) {
      each_pass([&](int pass) {
        const auto word = [&](int index) { return chunks_[pass].template converted<E>(index, scales_[pass]); };
#pragma unroll
        for (int i = 0; i < kBlockKBytes / kRowChunks / kVectorBytes; ++i)
          place(step, pass)[i] = {word(4 * i), word(4 * i + 1), word(4 * i + 2), word(4 * i + 3)};
        prefetch_scale(pass, step + 1);
      });
    }
  }

 private:
  __device__ static int own_row(int pass) { return pass * kPassRows + threadIdx.x / kRowChunks; }
  __device__ int own_k(int step) const {
    return range_.first + step * kBlockK + threadIdx.x % kRowChunks * kChunkSize<G>;
  }

  template <typename Visit>
  __device__ static void each_pass(Visit visit) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      if (Rows % kPassRows == 0 || own_row(pass) < Rows) visit(pass);
    }
  }

  __device__ uint4* place(int step, int pass) const {
    const int column = threadIdx.x % kRowChunks * (kBlockKBytes / kRowChunks);
    return reinterpret_cast<uint4*>(tile(step) + own_row(pass) * kTilePitch + column);
  }

  __device__ void prefetch_scale(int pass, int step) {
    if constexpr (kIsInteger<G>) scales_[pass] = __ldg(rows_[pass].scales + range_.group_of(own_k(step)));
  }

  char* shared_;
  KRange range_;
  int count_;
  GemmRow<G> rows_[kPasses] = {};
  Chunk<G> chunks_[kPasses] = {};
  float scales_[kPasses] = {};
};

}  // namespace jitcache
