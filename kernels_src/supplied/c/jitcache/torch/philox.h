// ATen/cuda/PhiloxUtils.cuh: the seed and the offset in a generator's state.
#pragma once

#include <jitcache/torch/core.h>

#include <tuple>

namespace at::cuda::philox {

__device__ inline std::tuple<uint64_t, uint64_t> unpack(PhiloxCudaState state) {
  if (!state.captured_) return {state.seed_.val, state.offset_.val};
  return {uint64_t(*state.seed_.ptr), *state.offset_.ptr + state.offset_intragraph_};
}

}  // namespace at::cuda::philox
