"""A kernel that uses CUB, cooperative groups and packed halves, from source text.

It needs the `cccl` extra. Without a GPU, run it with JITCACHE_EMULATE=sm_89.
"""

import torch

import jitcache

dot = jitcache.from_source(r"""
#include <cooperative_groups.h>
#include <cuda_fp16.h>
#include <cstdint>
#include <cub/block/block_reduce.cuh>

constexpr int kThreads = 128;

__global__ void dot(float* total, const __half2* a, const __half2* b, std::int64_t pairs) {
  using Reduce = cub::BlockReduce<float, kThreads>;
  __shared__ Reduce::TempStorage storage;
  const auto block = cooperative_groups::this_thread_block();
  const std::int64_t i = std::int64_t{blockIdx.x} * kThreads + block.thread_rank();

  const float2 products = i < pairs ? __half22float2(__hmul2(a[i], b[i])) : float2{};
  const float sum = Reduce(storage).Sum(products.x + products.y);
  if (block.thread_rank() == 0) atomicAdd(total, sum);
}
""")

device = "cuda" if torch.cuda.is_available() else "cpu"
a = torch.arange(1000, device=device).remainder(10).half()
total = torch.zeros(1, device=device)
dot[4, 128](total, a, a, a.numel() // 2)
print(f"dot product: {total.item():.0f}")
