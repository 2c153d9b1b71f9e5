// out = activation(the first half of each row) * its second half.
//
// /// kernel
// entry = "jitcache::act_and_mul<T, Activation, Vectorized>"
// [params]
// T = ["jitcache::f16", "jitcache::bf16", "float"]
// Activation = ["jitcache::Silu", "jitcache::Gelu", "jitcache::GeluTanh"]
// Vectorized = [true, false]
// ///
#include "include/activation.cuh"
#include "include/pack.cuh"
#include "include/rows.cuh"

namespace jitcache {

template <typename T, typename Activation, bool Vectorized>
__global__ void act_and_mul(T* __restrict__ out, const T* __restrict__ input, Rows<2> rows, int width) {
  constexpr int N = kPackSize<T, Vectorized>;
  using P = Pack<T, N>;
  if (own_row() >= rows.count) return;
  const auto start = rows.locate(own_row());
  input += start.of[0];
  along_row(width / N, [&](int index) {
    const P gate = P::load(input, index), up = P::load(input + width, index);
    P::of([&](int i) { return Activation::of(gate[i]) * up[i]; }).store(out + start.of[1], index);
  });
}

}  // namespace jitcache
