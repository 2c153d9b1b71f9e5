// A separable convolution with zero padding. Both passes read one set of taps.
constexpr int kRadius = 3;

namespace fir {
__constant__ float taps[2 * kRadius + 1];
}

// One output of a line of `length` elements, `stride` apart, whose element `index` is at `center`.
__device__ float convolve(const float* center, int index, int length, int stride) {
  float total = 0;
  for (int offset = max(-kRadius, -index); offset <= min(kRadius, length - 1 - index); ++offset)
    total += fir::taps[kRadius - offset] * center[offset * stride];
  return total;
}

__global__ void rows(float* out, const float* in, int height, int width) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < height * width) out[i] = convolve(in + i, i % width, width, 1);
}

__global__ void columns(float* out, const float* in, int height, int width) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < height * width) out[i] = convolve(in + i, i / width, height, width);
}
