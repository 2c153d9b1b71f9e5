// out[row, k] = input[row, order[k]], or zero where that is -1: the input of an act-order layer, sorted by group.
#include "include/rows.cuh"

namespace jitcache {

__global__ void gather_columns(u16* __restrict__ out, const u16* __restrict__ input, const int* __restrict__ order,
                               Rows<1> rows, int width) {
  const i64 row = own_row();
  if (row >= rows.count) return;
  input += rows.locate(row).of[0];
  along_row(width, [&](int k) { out[row * width + k] = order[k] < 0 ? 0 : input[order[k]]; });
}

}  // namespace jitcache
