// Neighbouring elements that move to and from memory in one access.
#pragma once

#include "numeric.cuh"

namespace jitcache {

constexpr int kVectorBytes = 16;

// The elements in one access: a whole vector where every row is aligned, and otherwise one.
template <typename T, bool Vectorized>
constexpr int kPackSize = Vectorized ? kVectorBytes / sizeof(T) : 1;

template <int Bytes>
struct Raw;
template <>
struct Raw<1> {
  using type = unsigned char;
};
template <>
struct Raw<2> {
  using type = u16;
};
template <>
struct Raw<4> {
  using type = u32;
};
template <>
struct Raw<8> {
  using type = uint2;
};
template <>
struct Raw<16> {
  using type = uint4;
};

template <>
struct Raw<32> {
  struct type {
    uint4 low, high;
  };
};

template <typename To, typename From>
__device__ To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// It is held as whole words, so that two 16-bit elements share a register.
template <typename T, int N>
struct Pack {
  static constexpr int kSize = N;
  using Bits = typename Raw<sizeof(T) * N>::type;
  struct alignas(Bits) Elements {
    T at[N];
  };
  Bits bits;

  __device__ static Pack load(const T* row, int index) { return {reinterpret_cast<const Bits*>(row)[index]}; }

  __device__ void store(T* row, int index) const { reinterpret_cast<Bits*>(row)[index] = bits; }

  __device__ float operator[](int i) const { return to_float(bit_cast<Elements>(bits).at[i]); }

  // Rounds value(0), ..., value(N - 1).
  template <typename Function>
  __device__ static Pack of(Function value) {
    Elements elements;
#pragma unroll
    for (int i = 0; i < N; ++i) elements.at[i] = from_float<T>(value(i));
    return {bit_cast<Bits>(elements)};
  }
};

}  // namespace jitcache
