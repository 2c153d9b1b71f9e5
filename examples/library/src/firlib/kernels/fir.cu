// A causal FIR filter along each row, and its transpose. The wheel holds a cubin for each T and Unroll.
//
// /// kernel
// entries = ["forward<T, Unroll>", "backward<T, Unroll>"]
// [params]
// T = ["float", "__half"]
// Unroll = [1, 4]
// ///
#include <cuda_fp16.h>

constexpr int kTaps = 8;
__constant__ float taps[kTaps];

// out[i] is the sum over k of taps[k] * x[i + Step * k], within the row of i. A thread computes Unroll outputs.
template <typename T, int Unroll, int Step>
__device__ void filter(T* out, const T* x, long long size, long long width) {
#pragma unroll
  for (int u = 0; u < Unroll; ++u) {
    long long i = ((long long)blockIdx.x * Unroll + u) * blockDim.x + threadIdx.x;
    if (i >= size) return;
    long long column = i % width;
    float sum = 0;
#pragma unroll
    for (int k = 0; k < kTaps; ++k) {
      long long source = column + Step * k;
      if (0 <= source && source < width) sum += taps[k] * float(x[i + Step * k]);
    }
    out[i] = T(sum);
  }
}

template <typename T, int Unroll>
__global__ void forward(T* y, const T* x, long long size, long long width) {
  filter<T, Unroll, -1>(y, x, size, width);
}

template <typename T, int Unroll>
__global__ void backward(T* grad_x, const T* grad_y, long long size, long long width) {
  filter<T, Unroll, 1>(grad_x, grad_y, size, width);
}
