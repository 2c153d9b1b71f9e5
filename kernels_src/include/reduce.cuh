// Sums across the threads that share a row.
#pragma once

#include "numeric.cuh"

namespace jitcache {

constexpr int kWarp = 32;
constexpr int kMaxThreads = 1024;
constexpr u32 kAllLanes = 0xffffffff;

// The sum over each group of `lanes` neighbours, in all of them. `lanes` is a power of two, or 32 and up.
__device__ inline float warp_sum(float value, int lanes = kWarp) {
#pragma unroll
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    if (distance < lanes) value += __shfl_xor_sync(kAllLanes, value, distance);
  }
  return value;
}

// The sum over threadIdx.x, in each thread. The whole block must call it, and blockDim.x must be a
// power of two or whole warps. A kernel that sums twice uses two slots, which spares it a barrier.
template <int Slot = 0>
__device__ float row_sum(float value) {
  value = warp_sum(value, blockDim.x);
  if (blockDim.x <= kWarp) return value;

  __shared__ float partial[kMaxThreads / kWarp];
  const u32 warps = blockDim.x / kWarp, lane = threadIdx.x % kWarp;
  float* own = partial + threadIdx.y * warps;
  if (lane == 0) own[threadIdx.x / kWarp] = value;
  __syncthreads();
  return warp_sum(lane < warps ? own[lane] : 0.0f);
}

}  // namespace jitcache
