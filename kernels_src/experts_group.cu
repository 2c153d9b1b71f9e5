// Sort the (token, choice) pairs by expert, keeping their order. A block does one expert, and needs no atomics.
//
// `groups` gets where each expert's pairs start, then where the last one's end, and then the pairs.
#include "include/reduce.cuh"
#include "include/routing.cuh"

namespace jitcache {

__global__ void experts_group(int* groups, const int* __restrict__ ids, const int* __restrict__ map, Routing routing) {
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

  int next = 0;
  for (int other = 0; other < warps; ++other) next += counts[other].x + (other < warp ? counts[other].y : 0);
  if (threadIdx.x == 0) groups[own] = next;
  each_pair([&](int pair, int expert) {
    const u32 found = __ballot_sync(kAllLanes, expert == own);
    if (expert == own) groups[routing.experts + 1 + next + __popc(found & ((1u << lane) - 1))] = pair;
    next += __popc(found);
  });
  if (own == routing.experts - 1 && threadIdx.x == blockDim.x - 1) groups[routing.experts] = next;
}

}  // namespace jitcache
