// ATen/cuda/Atomic.cuh: atomic sums, products, maxima and minima of each of torch's types.
#pragma once

#include <jitcache/torch/core.h>

namespace jc_torch {

// Keeps an argument out of template deduction, so that it converts to the type behind the pointer.
template <class Scalar>
using Converted = EnableIf<true, Scalar>;

// Replace *address by combine(*address), and return what it was. A small type goes through the word that holds it.
template <class Scalar, class Combine>
__device__ Scalar update(Scalar* address, Combine combine) {
  using Word = Select<sizeof(Scalar) == 8, unsigned long long, unsigned>;
  using Bits = Select<sizeof(Scalar) == 1, uint8_t, Select<sizeof(Scalar) == 2, uint16_t, Word>>;
  const int offset = reinterpret_cast<size_t>(address) % sizeof(Word), shift = 8 * offset;
  Word* word = reinterpret_cast<Word*>(reinterpret_cast<char*>(address) - offset);
  for (Word expected = 0;;) {  // a wrong guess costs one more turn
    const Bits before = expected >> shift;
    Scalar old;
    memcpy(&old, &before, sizeof old);
    const Scalar combined = combine(old);
    Bits after;
    memcpy(&after, &combined, sizeof after);
    const Word found = atomicCAS(word, expected, expected ^ (Word(before ^ after) << shift));
    if (found == expected) return old;
    expected = found;
  }
}

}  // namespace jc_torch

template <class Scalar>
__device__ Scalar gpuAtomicAdd(Scalar* address, jc_torch::Converted<Scalar> value) {
  using jc_torch::kIsOneOf;
  if constexpr (kIsOneOf<Scalar, int, unsigned, float> || (kIsOneOf<Scalar, double> && __CUDA_ARCH__ >= 600)) {
    return atomicAdd(address, value);
  } else if constexpr (jc_torch::kIsInteger<Scalar> && sizeof(Scalar) == 8) {
    return atomicAdd(reinterpret_cast<unsigned long long*>(address), value);
  } else if constexpr ((kIsOneOf<Scalar, c10::Half> && __CUDA_ARCH__ >= 700) ||
                       (kIsOneOf<Scalar, c10::BFloat16> && __CUDA_ARCH__ >= 800)) {
    using Native = typename Scalar::jc_dtype;
    return atomicAdd(reinterpret_cast<Native*>(address), value.operator Native());
  } else if constexpr (c10::is_complex<Scalar>::value) {
    return {gpuAtomicAdd(&address->real_, value.real_), gpuAtomicAdd(&address->imag_, value.imag_)};
  } else {
    return jc_torch::update(address, [=](Scalar old) { return old + value; });
  }
}

template <class Scalar>
__device__ void gpuAtomicAddNoReturn(Scalar* address, jc_torch::Converted<Scalar> value) {
  gpuAtomicAdd(address, value);
}

template <class Scalar>
__device__ Scalar gpuAtomicMul(Scalar* address, jc_torch::Converted<Scalar> value) {
  return jc_torch::update(address, [=](Scalar old) { return old * value; });
}

// A NaN on either side is the result.
template <class Scalar>
__device__ Scalar gpuAtomicMax(Scalar* address, jc_torch::Converted<Scalar> value) {
  return jc_torch::update(address, [=](Scalar old) { return value > old || at::_isnan(value) ? value : old; });
}

template <class Scalar>
__device__ Scalar gpuAtomicMin(Scalar* address, jc_torch::Converted<Scalar> value) {
  return jc_torch::update(address, [=](Scalar old) { return value < old || at::_isnan(value) ? value : old; });
}

// The types for which CUDA has no atomicAdd. As a template, it gives way to an overload in the source.
template <class Scalar, class = jc_torch::EnableIf<jc_torch::kIsOneOf<Scalar, c10::Half, c10::BFloat16, bool, int8_t,
                                                                      uint8_t, int16_t, long, long long> ||
                                                       (jc_torch::kIsOneOf<Scalar, double> && __CUDA_ARCH__ < 600),
                                                   void>>
__device__ Scalar atomicAdd(Scalar* address, jc_torch::Converted<Scalar> value) {
  return gpuAtomicAdd(address, value);
}

namespace at::native {

template <class Scalar, class Index>
__device__ void fastAtomicAdd(Scalar* tensor, Index index, Index /* numel */, Scalar value, bool /* in pairs */) {
  gpuAtomicAdd(tensor + index, value);
}

}  // namespace at::native
