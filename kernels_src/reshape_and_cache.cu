// Copy each token's key and value into its slot of a paged cache. Any 16-bit type is copied alike.
//
// /// kernel
// entry = "jitcache::reshape_and_cache<Vectorized>"
// [params]
// Vectorized = [true, false]
// ///
#include "include/pack.cuh"
#include "include/rows.cuh"

namespace jitcache {

struct CacheLayout {
  struct {
    i64 token, head, cache_page, cache_token, cache_head;
  } key, value;
  i64 tokens, slots, page_size;
  int heads, head_size;
};

template <bool Vectorized>
__global__ void reshape_and_cache(const u16* __restrict__ key, const u16* __restrict__ value, u16* key_cache,
                                  u16* value_cache, const i64* __restrict__ slot_mapping, CacheLayout layout) {
  constexpr int N = kPackSize<u16, Vectorized>;
  using P = Pack<u16, N>;
  const i64 token = own_row(), slot = token < layout.tokens ? slot_mapping[token] : -1;
  if (slot < 0 || slot >= layout.slots) return;
  const i64 page = slot / layout.page_size, within = slot % layout.page_size;

  const int packs = layout.head_size / N;
  along_row(layout.heads * packs, [&](int item) {
    const int head = item / packs, index = item % packs;
    const auto &k = layout.key, &v = layout.value;
    const P key_pack = P::load(key + token * k.token + head * k.head, index);
    const P value_pack = P::load(value + token * v.token + head * v.head, index);
    key_pack.store(key_cache + page * k.cache_page + within * k.cache_token + head * k.cache_head, index);
    value_pack.store(value_cache + page * v.cache_page + within * v.cache_token + head * v.cache_head, index);
  });
}

}  // namespace jitcache
