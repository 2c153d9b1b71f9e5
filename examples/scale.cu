// /// kernel
// entry = "scale<T>"
// [params]
// T = ["float", "__half", "__nv_bfloat16"]
// ///
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <stdint.h>

template <typename T>
__global__ void scale(T* out, const T* x, float factor, int64_t n) {
  const int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (i < n) out[i] = static_cast<float>(x[i]) * factor;
}
