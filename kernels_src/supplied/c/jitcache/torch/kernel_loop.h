// ATen/cuda/detail/KernelUtils.h: the grid-stride loop.
#pragma once

#include <jitcache/torch/core.h>

// It counts in 64 bits whatever the type of `name`, which could overflow on the last step.
#define CUDA_KERNEL_LOOP_TYPE(name, count, type)                       \
  int64_t _i_n_d_e_x = int64_t{blockIdx.x} * blockDim.x + threadIdx.x; \
  for (type name = _i_n_d_e_x; _i_n_d_e_x < (count); name = _i_n_d_e_x += blockDim.x * gridDim.x)
#define CUDA_KERNEL_LOOP(name, count) CUDA_KERNEL_LOOP_TYPE(name, count, int)

namespace at::cuda::detail {
constexpr int CUDA_NUM_THREADS = 1024;
}
