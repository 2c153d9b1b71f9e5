// The input of act-order experts: for each (token, choice) pair, its row in the order of its own expert's weights.
#include "include/routing.cuh"
#include "include/rows.cuh"

namespace jitcache {

// `out` is a dense (pairs, width), and `order` a dense (experts, width) in which -1 stands for a zero.
__global__ void experts_gather(u16* __restrict__ out, const u16* __restrict__ input, const int* __restrict__ order,
                               const int* __restrict__ ids, const int* __restrict__ map, Routing routing,
                               i64 input_stride, int pairs_per_input, int width) {
  const i64 pair = own_row();
  const i64 expert = pair < routing.pairs() ? routing.expert_of(pair, ids, map) : -1;
  if (expert < 0) return;
  input += static_cast<int>(pair) / pairs_per_input * input_stride, order += expert * width;
  along_row(width, [&](int k) { out[pair * width + k] = order[k] < 0 ? 0 : input[order[k]]; });
}

}  // namespace jitcache
