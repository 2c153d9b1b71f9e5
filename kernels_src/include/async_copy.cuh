// Copy from global to shared memory: in the background from sm_80, and at once before it.
#pragma once

#include "pack.cuh"

namespace jitcache {

__device__ inline u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Sixteen bytes: the first `count` elements, and zeros for the rest. If Vectorized, `from` is aligned, and it is all or none.
template <bool Vectorized, typename T>
__device__ void cp_async_zfill(T* to, const T* from, int count) {
  using P = Pack<T, kPackSize<T, true>>;
  if constexpr (Vectorized) {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
                 "l"(__cvta_generic_to_global(from)), "r"(count > 0 ? kVectorBytes : 0)
                 : "memory");
#else
    (count > 0 ? P::load(from, 0) : P{}).store(to, 0);
#endif
  } else {
#pragma unroll 1
    for (int i = 0; i < kPackSize<T, true>; ++i) to[i] = i < count ? from[i] : T{};
  }
}

__device__ inline void prefetch_l2(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(global)));
}

// After this, every copy that any thread of the block has started can be read.
__device__ inline void cp_async_wait_all() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
  __syncthreads();
}

// Close a group of copies.
__device__ inline void cp_async_commit() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Wait for this thread's own copies, but for the latest groups.
template <int Groups>
__device__ void cp_async_wait_group() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(Groups) : "memory");
#endif
}

// As cp_async_wait_all, but the latest groups may still be on their way.
template <int Groups>
__device__ void cp_async_wait() {
  cp_async_wait_group<Groups>();
  __syncthreads();
}

}  // namespace jitcache
