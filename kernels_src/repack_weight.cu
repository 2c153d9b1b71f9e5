// Bring a checkpoint's quantised layer into the one layout that quantized_linear.cu reads: for each output channel, a row
// of u4x8 and a row of float32 scales. FP8 weights stay as they are, and have `words` of 0.
#include "include/int4.cuh"
#include "include/rows.cuh"

namespace jitcache {

// These two are mirrored in src/jitcache/ops/weights.py.
struct Strides {
  i64 n, k;  // in elements, so along a packed dimension in words; `k` counts groups for scales and zeros
};

struct RepackLayout {
  Strides weights, zeros, scales;
  i64 zero_offset;  // added to each whole word of zeros; without those, the word itself
  int n, k, words, groups;
  int packed_along_k;   // or else along N, as zeros always are
  int nibble_order;     // along N: hex digit i is the nibble that holds element i
  int scale_row_shift;  // log2 of the channels that share a scale
  int scale_type;       // float16, bfloat16 or float32
};

__device__ inline u32 nibble(u32 word, int index) { return word >> 4 * index & 15; }

// `order` gives the old k of each new one, or -1 for padding, and `group_order` the old group of each new one.
__global__ void repack_weight(u32* __restrict__ out, float* __restrict__ out_scales, const u32* __restrict__ weights,
                              const u32* __restrict__ zeros, const void* __restrict__ scales,
                              const int* __restrict__ order, const int* __restrict__ group_order, RepackLayout layout) {
  const i64 n = own_row();
  if (n >= layout.n) return;
  const int own_nibble = nibble(layout.nibble_order, n % 8);

  along_row(layout.words, [&](int word) {
    u32 bits = 0;
    for (int i = 0; i < 8 && 8 * word + i < layout.k; ++i) {
      const int k = order ? order[8 * word + i] : 8 * word + i;
      if (k < 0) continue;
      const u32 value = layout.packed_along_k
                            ? nibble(weights[n * layout.weights.n + k / 8 * layout.weights.k], k % 8)
                            : nibble(weights[n / 8 * layout.weights.n + k * layout.weights.k], own_nibble);
      bits |= value << u4x8::shift_of(i);
    }
    out[n * layout.words + word] = bits;
  });

  along_row(layout.groups, [&](int own) {
    const int group = group_order ? group_order[own] : own;
    const i64 at = (n >> layout.scale_row_shift) * layout.scales.n + group * layout.scales.k;
    const float scale = layout.scale_type == 0   ? to_float(static_cast<const f16*>(scales)[at])
                        : layout.scale_type == 1 ? to_float(static_cast<const bf16*>(scales)[at])
                                                 : static_cast<const float*>(scales)[at];
    const u32 stored = zeros ? zeros[n / 8 * layout.zeros.n + group * layout.zeros.k] : 0;
    const u32 zero = nibble(stored + layout.zero_offset, own_nibble);
    out_scales[n * layout.groups + own] = layout.words ? with_zero(scale, zero) : scale;
  });
}

}  // namespace jitcache
