// C = A B, all row-major. A block of four warps makes a 32 x 32 tile of C. Sizes are multiples of 32.
#include <mma.h>

using namespace nvcuda;

constexpr int kTile = 32, kFragment = 16;
constexpr int kStride = kTile + 8;  // padded against bank conflicts

__global__ void wmma_gemm(float* c, const half* a, const half* b, int n, int k) {
  __shared__ alignas(32) half tile_a[kTile][kStride], tile_b[kTile][kStride];
  const int top = blockIdx.x * kTile, left = blockIdx.y * kTile, warp = threadIdx.x / warpSize;
  const int warp_row = warp / 2 * kFragment, warp_column = warp % 2 * kFragment;

  wmma::fragment<wmma::matrix_a, kFragment, kFragment, kFragment, half, wmma::row_major> fragment_a;
  wmma::fragment<wmma::matrix_b, kFragment, kFragment, kFragment, half, wmma::row_major> fragment_b;
  wmma::fragment<wmma::accumulator, kFragment, kFragment, kFragment, float> accumulator;
  wmma::fill_fragment(accumulator, 0.0f);

  for (int start = 0; start < k; start += kTile) {
    for (int i = threadIdx.x; i < kTile * kTile; i += blockDim.x) {
      const int row = i / kTile, column = i % kTile;
      tile_a[row][column] = a[(top + row) * k + start + column];
      tile_b[row][column] = b[(start + row) * n + left + column];
    }
    __syncthreads();
    for (int step = 0; step < kTile; step += kFragment) {
      wmma::load_matrix_sync(fragment_a, &tile_a[warp_row][step], kStride);
      wmma::load_matrix_sync(fragment_b, &tile_b[step][warp_column], kStride);
      wmma::mma_sync(accumulator, fragment_a, fragment_b, accumulator);
    }
    __syncthreads();
  }
  wmma::store_matrix_sync(c + (top + warp_row) * n + left + warp_column, accumulator, n, wmma::mem_row_major);
}
