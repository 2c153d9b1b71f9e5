// ATen/cuda/DeviceUtils.cuh: warp operations that default to the whole warp.
#pragma once

#include <jitcache/torch/core.h>

namespace jc_torch {

template <class Scalar, class Shuffle>
__device__ Scalar shuffled(Scalar value, Shuffle shuffle) {
  if constexpr (kIsNarrow<Scalar>) {
    return Scalar(shuffle(unsigned{value.x}), Scalar::from_bits());
  } else if constexpr (c10::is_complex<Scalar>::value) {
    return {jc_torch::shuffled(value.real_, shuffle), jc_torch::shuffled(value.imag_, shuffle)};
  } else {
    return shuffle(value);
  }
}

}  // namespace jc_torch

template <class Scalar>
__device__ Scalar WARP_SHFL(Scalar value, int lane, int width = warpSize, unsigned mask = ~0u) {
  return jc_torch::shuffled(value, [=](auto part) { return __shfl_sync(mask, part, lane, width); });
}

template <class Scalar>
__device__ Scalar WARP_SHFL_XOR(Scalar value, int lane_mask, int width = warpSize, unsigned mask = ~0u) {
  return jc_torch::shuffled(value, [=](auto part) { return __shfl_xor_sync(mask, part, lane_mask, width); });
}

template <class Scalar>
__device__ Scalar WARP_SHFL_UP(Scalar value, unsigned distance, int width = warpSize, unsigned mask = ~0u) {
  return jc_torch::shuffled(value, [=](auto part) { return __shfl_up_sync(mask, part, distance, width); });
}

template <class Scalar>
__device__ Scalar WARP_SHFL_DOWN(Scalar value, unsigned distance, int width = warpSize, unsigned mask = ~0u) {
  return jc_torch::shuffled(value, [=](auto part) { return __shfl_down_sync(mask, part, distance, width); });
}

__device__ inline unsigned ACTIVE_MASK() { return __activemask(); }
__device__ inline void WARP_SYNC(unsigned mask = ~0u) { __syncwarp(mask); }
__device__ inline unsigned WARP_BALLOT(int predicate, unsigned mask = ~0u) { return __ballot_sync(mask, predicate); }

template <class Scalar>
__device__ Scalar doLdg(const Scalar* address) {
  return __ldg(address);
}
