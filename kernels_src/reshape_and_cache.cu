// Copy each token's key and value into its slot of a paged cache, or scale them and round them to FP8 there.
//
// /// kernel
// entry = "jitcache::reshape_and_cache<T, Fp8Cache, Vectorized>"
// [params]
// T = ["jitcache::f16", "jitcache::bf16"]  # a plain copy uses the first for both
// Fp8Cache = false
// Vectorized = [true, false]
// ///
#include "include/fp8.cuh"
#include "include/rows.cuh"

namespace jitcache {

struct CacheLayout {
  struct {
    i64 token, head, cache_page, cache_token, cache_head, scale_head;
  } key, value;
  i64 tokens, slots, page_size;
  int heads, head_size;
};

template <bool Fp8Cache, typename T, int N>
__device__ Pack<CacheElement<T, Fp8Cache>, N> as_cached(Pack<T, N> pack, const float* scales, i64 index) {
  if constexpr (Fp8Cache) {
    const float scale = scales ? scales[index] : 1;
    return Pack<e4m3, N>::of([&](int i) { return pack[i] / scale; });
  } else {
    return pack;
  }
}

template <typename T, bool Fp8Cache, bool Vectorized>
__global__ void reshape_and_cache(const T* __restrict__ key, const T* __restrict__ value,
                                  CacheElement<T, Fp8Cache>* key_cache, CacheElement<T, Fp8Cache>* value_cache,
                                  const i64* __restrict__ slot_mapping, const float* __restrict__ k_scale,
                                  const float* __restrict__ v_scale, CacheLayout layout) {
  constexpr int N = kPackSize<T, Vectorized>;
  using P = Pack<T, N>;
  const i64 token = own_row(), slot = token < layout.tokens ? slot_mapping[token] : -1;
  if (slot < 0 || slot >= layout.slots) return;
  const i64 page = slot / layout.page_size, within = slot % layout.page_size;

  const int packs = layout.head_size / N;
  along_row(layout.heads * packs, [&](int item) {
    const int head = item / packs, index = item % packs;
    const auto &k = layout.key, &v = layout.value;
    const P key_pack = P::load(key + token * k.token + head * k.head, index);
    const P value_pack = P::load(value + token * v.token + head * v.head, index);
    as_cached<Fp8Cache>(key_pack, k_scale, head * k.scale_head)
        .store(key_cache + page * k.cache_page + within * k.cache_token + head * k.cache_head, index);
    as_cached<Fp8Cache>(value_pack, v_scale, head * v.scale_head)
        .store(value_cache + page * v.cache_page + within * v.cache_token + head * v.cache_head, index);
  });
}

}  // namespace jitcache
