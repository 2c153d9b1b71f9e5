// 16-bit floats as 16-bit integers and a power of two, which is how `dp2a` takes a GEMM's inputs.
//
// The values of a span, which lies within one group of weights, share a scale. An outlier would leave its neighbours few
// bits, so a step that has one is multiplied again with what the rounding left over.
#pragma once

#include "gemm_operand.cuh"
#include "mma.cuh"

namespace jitcache {

constexpr int kSlice = 16;         // of K: what one lane scales, and what one vector of weights' bytes holds
constexpr int kDp2aK = 64;         // one step along K, for a GEMM that scales its own inputs
constexpr int kPrescaledK = 128;   // the same after scale_inputs.cu, and the `Group` of the GEMMs that follow it
constexpr int kNibbleOffset = 16;  // a nibble is multiplied as q - zero + this, which is never negative

// sum + the products of two 16-bit integers and the lower or the upper two bytes, which are unsigned.
__device__ inline int dp2a(u32 halves, u32 bytes, bool upper, int sum) {
#if __CUDA_ARCH__ < 610  // a warmup builds scale_inputs.cu for every GPU
  bytes >>= upper ? 16 : 0;
  sum += short(halves) * int(bytes & 0xff) + short(halves >> 16) * int(bytes >> 8 & 0xff);
#else
  if (upper) {
    asm("dp2a.hi.s32.u32 %0, %1, %2, %0;" : "+r"(sum) : "r"(halves), "r"(bytes));
  } else {
    asm("dp2a.lo.s32.u32 %0, %1, %2, %0;" : "+r"(sum) : "r"(halves), "r"(bytes));
  }
#endif
  return sum;
}

// One step of one row of inputs, for weights of W. Its size is mirrored in src/jitcache/ops/gemm.py.
template <typename W>
struct alignas(2 * kVectorBytes) ScaledStep {
  static constexpr int kSize = W::kGroup == kPrescaledK ? kPrescaledK : kDp2aK;
  static constexpr int kSlices = kSize / kSlice, kSpans = kSize / W::kGroup, kSpanSlices = kSlices / kSpans;

  struct alignas(8) Span {
    float scale;
    int correction;  // minus the sum of its integers, and for nibbles times their offset
  };

  uint4 values[kSlices][2];  // for nibbles, in the order of `offset_bytes`
  Span spans[kSpans];
  u32 has_remainders;  // only scale_inputs.cu sets it
};

// One lane's slice of a step. Whole warps call its methods.
template <typename T, typename W>
class ScaledSlice {
  using Step = ScaledStep<W>;
  static constexpr int kMantissa = kSame<T, f16> ? 10 : 7;
  static constexpr int kInfinity = 0x7fff >> kMantissa << kMantissa, kOne = kSame<T, f16> ? 0x3c00 : 0x3f80;
  static constexpr float kRounder = 0x1.8p23f;  // a sum with this has the nearest integer in its low bits
  static constexpr float kTop = 0x1p14f;        // what the power of two below a span's largest value becomes
  // An outlier is over 2^6 times all of another slice, or in bfloat16 2^8. To round the neighbours of anything smaller
  // keeps to the documented error, even if its own weights are zero.
  static constexpr int kOutlierGap = (kSame<T, f16> ? 6 : 8) << kMantissa;
  static constexpr int kLeastOutlier = kSame<T, f16> ? 0 : 16 << kMantissa;  // below it, the scale can fall no further

 public:
  __device__ void load(const T* from, int count) {
#pragma unroll
    for (int i = 0; i < 2; ++i)
      chunks_[i] = Chunk<T>::template load<true>(from + i * kChunkSize<T>, count - i * kChunkSize<T>);
  }

  // Return whether this slice is far below an outlier.
  __device__ bool store(Step& step) {
    const int own = largest_bits();
    int of_span = own, of_step = own;
#pragma unroll
    for (int distance = 1; distance < Step::kSlices; distance *= 2) {
      of_step = max(of_step, __shfl_xor_sync(kAllLanes, of_step, distance));
      if (distance < Step::kSpanSlices) of_span = of_step;
    }
    const float largest = to_float(T{static_cast<u16>(of_span)});
    const u32 power = max(__float_as_uint(largest) & 0x7f800000, __float_as_uint(kTop * 0x1p-126f));
    scale_ = of_span ? __uint_as_float(power) * (1 / kTop) : 0;
    inverse_ = __uint_as_float(__float_as_uint(kTop) + __float_as_uint(1) - power);
    if (of_span >= kInfinity) keep_signs_of_infinities(), scale_ = largest, inverse_ = 1;

    const u32 slice = threadIdx.x % Step::kSlices;
    int sum = 0;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const auto pair = [&](int j) {
        const int low = kBits<W> == 4 ? j : 2 * j, high = low + (kBits<W> == 4 ? 4 : 1);
        const u32 both = __byte_perm(__float_as_uint(rounded(i, low)), __float_as_uint(rounded(i, high)), 0x5410);
        sum = dp2a(both, (kBits<W> == 4 ? kNibbleOffset : 1) * 0x0101, false, sum);
        return both;
      };
      step.values[slice][i] = {pair(0), pair(1), pair(2), pair(3)};
    }
#pragma unroll
    for (int distance = 1; distance < Step::kSpanSlices; distance *= 2)
      sum += __shfl_xor_sync(kAllLanes, sum, distance);
    if (slice % Step::kSpanSlices == 0) step.spans[slice / Step::kSpanSlices] = {scale_, -sum};
    return own && of_step - own > kOutlierGap && kLeastOutlier < of_step && of_step < kInfinity;
  }

  // Replace each value by the bits that `store` rounded away, or by zero if the step has no outlier. Return which.
  __device__ bool keep_remainders(bool is_below_outlier) {
    const u32 lanes = ~(~0u << Step::kSlices) << lane() / Step::kSlices * Step::kSlices;
    const bool keeps = __ballot_sync(kAllLanes, is_below_outlier) & lanes;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const auto remainder = [&](int j) { return fmaf(kRounder - rounded(i, j), scale_, chunks_[i].element(j)); };
      chunks_[i].bits = keeps ? Pack<T, kChunkSize<T>>::of(remainder).bits : uint4{};
    }
    return keeps;
  }

 private:
  // Magnitudes have the order of their bits, in which NaN comes last and so is not lost.
  __device__ int largest_bits() const {
    u32 largest = 0;
#pragma unroll
    for (int i = 0; i < kSlice / 2; ++i) {
      const u32 word = chunks_[i / 4].word(i % 4);
      largest = max(largest, max(word << 1, word << 17));
    }
    return largest >> 17;
  }

  // Beside an infinity nothing else counts, and only the signs of its products are left to find.
  __device__ void keep_signs_of_infinities() {
    const auto signs = [](u32 word) {
      const u32 carries = ((word & kInfinity * kBothHalves) + (kBothHalves << kMantissa)) & kBothSigns;
      return (word & kBothSigns) | (carries >> 15) * kOne;
    };
#pragma unroll
    for (Chunk<T>& each : chunks_)
      each.bits = {signs(each.bits.x), signs(each.bits.y), signs(each.bits.z), signs(each.bits.w)};
  }

  __device__ float rounded(int chunk, int i) const { return fmaf(chunks_[chunk].element(i), inverse_, kRounder); }

  Chunk<T> chunks_[2] = {};
  float scale_ = 0, inverse_ = 0;
};

}  // namespace jitcache
