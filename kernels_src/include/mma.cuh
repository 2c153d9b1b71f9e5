// The tensor cores' instructions, for each generation that has them.
#pragma once

#include "async_copy.cuh"
#include "fp8.cuh"
#include "reduce.cuh"

namespace jitcache {

constexpr int kMmaM = 16;

// One lane's part of a 16 x 8 result. With m16n8 shapes, lane 4g + t holds rows g and g + 8 of columns 2t and 2t + 1.
struct Fragment {
  float at[2][2];  // the upper or lower row; the column
};

__device__ inline int lane() { return threadIdx.x % kWarp; }

#if __CUDA_ARCH__ >= 750

// Four 8 x 8 matrices. Each lane gives the address of one row.
template <bool Transposed = false>
__device__ uint4 ldmatrix_x4(const void* row) {
  uint4 m;
  if constexpr (Transposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                 : "r"(shared_address(row))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                 : "r"(shared_address(row))
                 : "memory");
  }
  return m;
}

#endif

#if __CUDA_ARCH__ >= 800

// c += a b, over 32 bytes of K. The first argument names the type.
#define JITCACHE_MMA(T, instruction)                                                   \
  __device__ inline void mma_sync(T, Fragment& c, uint4 a, u32 b0, u32 b1) {           \
    asm(instruction " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
        : "+f"(c.at[0][0]), "+f"(c.at[0][1]), "+f"(c.at[1][0]), "+f"(c.at[1][1])       \
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));                   \
  }
JITCACHE_MMA(f16, "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32")
JITCACHE_MMA(bf16, "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32")
#if __CUDA_ARCH__ >= 890 && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1204
JITCACHE_MMA(e4m3, "mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32")
#else
// Compilers before CUDA 12.4 lack that instruction. Which variants a GPU can choose must not depend on the compiler, so
// the same product is made of two in float16, which holds every e4m3 value.
__device__ inline void mma_sync(e4m3, Fragment& c, uint4 a, u32 b0, u32 b1) {
#pragma unroll
  for (int upper = 0; upper < 2; ++upper) {
    const auto wide = [&](u32 word) { return widen<f16>(word, upper); };
    mma_sync(f16{}, c, {wide(a.x), wide(a.y), wide(a.z), wide(a.w)}, wide(b0), wide(b1));
  }
}
#endif

#elif __CUDA_ARCH__ >= 750

__device__ inline void mma_m16n8k8(Fragment& c, u32 upper, u32 lower, u32 b) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
      : "+f"(c.at[0][0]), "+f"(c.at[0][1]), "+f"(c.at[1][0]), "+f"(c.at[1][1])
      : "r"(upper), "r"(lower), "r"(b));
}

// Two of Turing's steps make Ampere's one, on the same fragments.
__device__ inline void mma_sync(f16, Fragment& c, uint4 a, u32 b0, u32 b1) {
  mma_m16n8k8(c, a.x, a.y, b0);
  mma_m16n8k8(c, a.z, a.w, b1);
}

#elif __CUDA_ARCH__ >= 700

// Four separate 8 x 8 products of float16, one in each quad pair: lanes 4q to 4q + 3, and the lanes 16 above those.
//
// With i = lane % 4 + 4 * (lane / 16), a lane gives row i of `a` and column i of `b`. If RowMajorB, it gives instead
// row lane % 4 of `b`, from column 4 * (lane / 16). It gets rows (i & 5) and two below, of columns (lane & 2) and the
// next in `left`, and of those four further on in `right`.
template <bool RowMajorB = false>
__device__ void mma_m8n8k4(Fragment& left, Fragment& right, uint2 a, uint2 b) {
#define JITCACHE_MMA(layout)                                                                                       \
  asm("mma.sync.aligned.m8n8k4.row." layout                                                                        \
      ".f32.f16.f16.f32 {%0, %1, %2, %3, %4, %5, %6, %7}, {%8, %9}, {%10, %11}, {%0, %1, %2, %3, %4, %5, %6, %7};" \
      : "+f"(left.at[0][0]), "+f"(left.at[0][1]), "+f"(left.at[1][0]), "+f"(left.at[1][1]), "+f"(right.at[0][0]),  \
        "+f"(right.at[0][1]), "+f"(right.at[1][0]), "+f"(right.at[1][1])                                           \
      : "r"(a.x), "r"(a.y), "r"(b.x), "r"(b.y))
  if constexpr (RowMajorB) {
    JITCACHE_MMA("row");
  } else {
    JITCACHE_MMA("col");
  }
}

#endif
#undef JITCACHE_MMA

}  // namespace jitcache
