// x = (x - mean) / deviation over a whole array, by two grid-wide reductions in one cooperative launch.
#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>

namespace cg = cooperative_groups;

// Every thread gets the sum over the grid. `partials` has an element for each block.
__device__ float grid_sum(float value, float* partials) {
  __shared__ float of_warps[32];
  const auto grid = cg::this_grid();
  const auto warp = cg::tiled_partition<32>(cg::this_thread_block());
  value = cg::reduce(warp, value, cg::plus<float>());
  if (warp.thread_rank() == 0) of_warps[warp.meta_group_rank()] = value;
  __syncthreads();
  if (threadIdx.x == 0) {
    for (int i = 1; i < warp.meta_group_size(); ++i) value += of_warps[i];
    partials[blockIdx.x] = value;
  }
  grid.sync();  // the partial sums are written
  float total = 0;
  for (int i = warp.thread_rank(); i < gridDim.x; i += warp.size()) total += partials[i];
  grid.sync();  // they are read, and may be overwritten
  return cg::reduce(warp, total, cg::plus<float>());
}

__global__ void standardize(float* x, float* partials, int n) {
  const int first = blockIdx.x * blockDim.x + threadIdx.x, stride = gridDim.x * blockDim.x;
  float sum = 0, squares = 0;
  for (int i = first; i < n; i += stride) sum += x[i];
  const float mean = grid_sum(sum, partials) / n;
  for (int i = first; i < n; i += stride) squares += (x[i] - mean) * (x[i] - mean);
  const float deviation = sqrtf(grid_sum(squares, partials) / n);
  for (int i = first; i < n; i += stride) x[i] = (x[i] - mean) / deviation;
}
