// Bring a checkpoint's quantised layer, or a stack of experts, into the one layout that the GEMMs read: for each output
// channel, a row of packed integers and a row of float32 scales. FP8 weights stay as they are, and have `words` of 0.
#include "include/int4.cuh"
#include "include/rows.cuh"

namespace jitcache {

// These two are mirrored in src/jitcache/ops/weights.py.
struct Strides {
  i64 expert, n, k;  // in elements, so along a packed dimension in words; `k` counts groups for scales and zeros

  __device__ i64 at(int which, int channel, int column) const { return which * expert + channel * n + column * k; }
};

struct RepackLayout {
  Strides weights, zeros, scales;
  i64 zero_offset;  // added to each whole word of zeros; without those, the word itself
  int experts, n, k, words, groups;
  int bits;             // 4 or 8
  int packed_along_k;   // or else along N, as zeros always are
  int field_order;      // along N: hex digit i is the field of a word that holds element i
  int scale_row_shift;  // log2 of the channels that share a scale
  int scale_type;       // float16, bfloat16 or float32
};

__device__ inline u32 field(u32 word, int index, int bits) { return word >> bits * index & (1 << bits) - 1; }

// For each expert, `order` gives the old k of each new one, or -1 for padding, and `group_order` the old group of each.
__global__ void repack_weight(u32* __restrict__ out, float* __restrict__ out_scales, const u32* __restrict__ weights,
                              const u32* __restrict__ zeros, const void* __restrict__ scales,
                              const int* __restrict__ order, const int* __restrict__ group_order, RepackLayout layout) {
  const i64 row = own_row();
  if (row >= i64{layout.experts} * layout.n) return;
  const int expert = row / layout.n, n = row % layout.n;
  const int bits = layout.bits, word_shift = bits == 4 ? 3 : 2, per_word = 1 << word_shift;
  const int own_word = n >> word_shift, own_field = field(layout.field_order, n & per_word - 1, 4);

  along_row(layout.words, [&](int word) {
    u32 packed = 0;
    for (int i = 0, to = word * per_word; i < per_word && to < layout.k; ++i, ++to) {
      const int k = order ? order[i64{expert} * layout.k + to] : to;
      if (k < 0) continue;
      const u32 value = layout.packed_along_k
                            ? field(weights[layout.weights.at(expert, n, k >> word_shift)], k & per_word - 1, bits)
                            : field(weights[layout.weights.at(expert, own_word, k)], own_field, bits);
      packed |= value << (bits == 4 ? u4x8::shift_of(i) : 8 * i);
    }
    out[row * layout.words + word] = packed;
  });

  along_row(layout.groups, [&](int own) {
    const int group = group_order ? group_order[i64{expert} * layout.groups + own] : own;
    const i64 at = layout.scales.at(expert, n >> layout.scale_row_shift, group);
    const float scale = layout.scale_type == 0   ? to_float(static_cast<const f16*>(scales)[at])
                        : layout.scale_type == 1 ? to_float(static_cast<const bf16*>(scales)[at])
                                                 : static_cast<const float*>(scales)[at];
    const u32 stored = zeros ? zeros[layout.zeros.at(expert, own_word, group)] : 0;
    const u32 zero = field(stored + layout.zero_offset, own_field, bits);
    const float both = bits == 4 ? with_zero<4>(scale, zero) : with_zero<8>(scale, zero);
    out_scales[row * layout.groups + own] = layout.words ? both : scale;
  });
}

}  // namespace jitcache
