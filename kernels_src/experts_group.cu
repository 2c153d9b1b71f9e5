// Sort the (token, choice) pairs by expert, keeping their order, and cut each expert's into tiles of `block_m` rows.
// A block does one expert, and needs no atomics.
#include "include/reduce.cuh"
#include "include/routing.cuh"

namespace jitcache {

__global__ void experts_group(RowTile* __restrict__ tiles, int* __restrict__ sorted, const int* __restrict__ ids,
                              const int* __restrict__ map, Routing routing, int block_m) {
  const int own = blockIdx.x, lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp, warps = blockDim.x / kWarp;
  // Each warp takes a stretch of the pairs, and calls visit(pair, expert) in all its lanes.
  const int share = (routing.pairs() + blockDim.x - 1) / blockDim.x * kWarp;
  const auto each_pair = [&](auto visit) {
    for (int pair = warp * share + lane; pair < (warp + 1) * share; pair += kWarp) {
      visit(pair, pair < routing.pairs() ? routing.expert_of(pair, ids, map) : -1);
    }
  };

  __shared__ int2 counts[kMaxThreads / kWarp];  // for each warp: the pairs of earlier experts, and of this one
  int2 count = {};
  each_pair([&](int, int expert) {
    count.x += __popc(__ballot_sync(kAllLanes, 0 <= expert && expert < own));
    count.y += __popc(__ballot_sync(kAllLanes, expert == own));
  });
  if (lane == 0) counts[warp] = count;
  __syncthreads();

  int start = 0, total = 0, next = 0;
  for (int other = 0; other < warps; ++other) {
    start += counts[other].x, total += counts[other].y;
    next += other < warp ? counts[other].y : 0;
  }
  each_pair([&](int pair, int expert) {
    const u32 found = __ballot_sync(kAllLanes, expert == own);
    if (expert == own) sorted[start + next + __popc(found & ((1u << lane) - 1))] = pair;
    next += __popc(found);
  });

  const int first = first_tile(own, start, block_m);
  const int end = first_tile(own + 1, own + 1 < routing.experts ? start + total : routing.pairs(), block_m);
  for (int tile = first + threadIdx.x; tile < end; tile += blockDim.x) {
    const int before = min(i64{tile - first} * block_m, i64{total});
    tiles[tile] = {own, start + before, min(total - before, block_m)};
  }
}

}  // namespace jitcache
