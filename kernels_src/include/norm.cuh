// What the norms share: a thread's part of a row, read once and kept in registers.
#pragma once

#include "pack.cuh"
#include "reduce.cuh"
#include "rows.cuh"

namespace jitcache {

// The packs that a thread keeps in registers.
constexpr int kHeldVectors = 2;
constexpr int kHeldScalars = 8;

// For __launch_bounds__, where 0 leaves it to ptxas. On Pascal that would spill held scalars to fit a second block.
template <bool Vectorized>
constexpr int kMinBlocks = Vectorized ? 0 : 1;

// `load(index)` gives the row's pack at that index. A full block holds 8192 elements at the least; the
// rest of a longer row is loaded again on each pass.
template <bool Vectorized, typename Load>
class HeldRow {
 public:
  // Threads past the last row pass no packs, since they must still take part in the sums.
  __device__ HeldRow(int packs, Load load) : packs_(packs), load_(load) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      if (index(i) < packs_) held_[i] = load_(index(i));
    }
  }

  // Calls visit(index, pack) for each of this thread's packs.
  template <typename Visit>
  __device__ void each(Visit visit) const {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      if (index(i) < packs_) visit(index(i), held_[i]);
    }
#pragma unroll 1
    for (int i = index(kHeld); i < packs_; i += blockDim.x) visit(i, load_(i));
  }

  // The sum of term(element) over the whole row.
  template <int N, int Slot = 0, typename Term>
  __device__ float sum(Term term) const {
    float total = 0;
    each([&](int, const auto& pack) {
#pragma unroll
      for (int i = 0; i < N; ++i) total += term(pack[i]);
    });
    return row_sum<Slot>(total);
  }

 private:
  static constexpr int kHeld = Vectorized ? kHeldVectors : kHeldScalars;
  __device__ static int index(int i) { return i * blockDim.x + threadIdx.x; }

  int packs_;
  Load load_;
  decltype(load_(0)) held_[kHeld];
};

template <bool Vectorized, typename Load>
__device__ HeldRow<Vectorized, Load> hold(int packs, Load load) {
  return {packs, load};
}

// Two packs that read as their unrounded sum.
template <typename P>
struct Sum {
  P first, second;
  __device__ float operator[](int i) const { return first[i] + second[i]; }
};

template <int N, typename Row>
__device__ float inverse_rms(const Row& row, int width, float eps) {
  return rsqrtf(row.template sum<N>([](float x) { return x * x; }) / width + eps);
}

}  // namespace jitcache
