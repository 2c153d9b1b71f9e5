// c10::Half, BFloat16 and the two 8-bit floats. Each computes in float, and rounds the result back.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cstdint>

namespace jc_torch {

// These stand in for <type_traits>, which needs libcu++.
template <bool Condition, class IfTrue, class IfFalse>
struct Selection {
  using type = IfTrue;
};

template <class IfTrue, class IfFalse>
struct Selection<false, IfTrue, IfFalse> {
  using type = IfFalse;
};

template <bool Condition, class IfTrue, class IfFalse>
using Select = typename Selection<Condition, IfTrue, IfFalse>::type;

template <bool Condition, class Type>
struct Enabled {};

template <class Type>
struct Enabled<true, Type> {
  using type = Type;
};

template <bool Condition, class Type>
using EnableIf = typename Enabled<Condition, Type>::type;

template <class Type, class... Options>
constexpr bool kIsOneOf = false;

template <class Type, class First, class... Rest>
constexpr bool kIsOneOf<Type, First, Rest...> = kIsOneOf<Type, Rest...>;

template <class Type, class... Rest>
constexpr bool kIsOneOf<Type, Type, Rest...> = true;

template <class Type>
constexpr bool kIsInteger =
    __is_enum(Type) || kIsOneOf<Type, bool, char, signed char, unsigned char, short, unsigned short, int, unsigned,
                                long, unsigned long, long long, unsigned long long>;

// The bits of a number. The launcher reads `jc_dtype` to learn which tensors a parameter takes.
template <class Bits, class CudaType>
struct Storage {
  using jc_dtype = CudaType;

  struct from_bits_t {};
  static constexpr from_bits_t from_bits() { return {}; }

  Storage() = default;
  constexpr Storage(Bits bits, from_bits_t) : x(bits) {}

  Bits x;
};

}  // namespace jc_torch

namespace c10 {

struct Half : jc_torch::Storage<unsigned short, __half> {
  using Storage::Storage;
  Half() = default;
  __device__ Half(const __half& value) : Storage(__half_as_ushort(value), from_bits()) {}
  __device__ Half(float value) : Half(__float2half(value)) {}
  __device__ operator __half() const { return __ushort_as_half(x); }
  __device__ operator float() const { return __half2float(__ushort_as_half(x)); }
};

struct BFloat16 : jc_torch::Storage<unsigned short, __nv_bfloat16> {
  using Storage::Storage;
  BFloat16() = default;
  __device__ BFloat16(const __nv_bfloat16& value) : Storage(__nv_bfloat16_raw(value).x, from_bits()) {}
  __device__ BFloat16(float value) : BFloat16(__float2bfloat16(value)) {
    if (__CUDA_ARCH__ < 800 && value != value) x = 0x7fc0;  // there torch rounds in software, which gives this NaN
  }
  __device__ explicit operator __nv_bfloat16() const { return __nv_bfloat16_raw{x}; }
  __device__ operator float() const { return __uint_as_float(unsigned{x} << 16); }
};

struct Float8_e4m3fn : jc_torch::Storage<uint8_t, __nv_fp8_e4m3> {
  using Storage::Storage;
  Float8_e4m3fn() = default;
  __device__ Float8_e4m3fn(float value)
      : Storage(__nv_cvt_float_to_fp8(value, __NV_SATFINITE, __NV_E4M3), from_bits()) {}
  __device__ operator float() const { return __half2float(__nv_cvt_fp8_to_halfraw(x, __NV_E4M3)); }
  __device__ bool isnan() const { return (x & 0x7f) == 0x7f; }
};

struct Float8_e5m2 : jc_torch::Storage<uint8_t, __nv_fp8_e5m2> {
  using Storage::Storage;
  Float8_e5m2() = default;
  __device__ Float8_e5m2(float value) : Storage(__nv_cvt_float_to_fp8(value, __NV_NOSAT, __NV_E5M2), from_bits()) {}
  __device__ operator float() const { return __half2float(__ushort_as_half(x << 8)); }
  __device__ bool isnan() const { return (x & 0x7f) > 0x7c; }
  __device__ bool isinf() const { return (x & 0x7f) == 0x7c; }
};

}  // namespace c10

namespace jc_torch {

template <class Type>
constexpr bool kIsNarrow = kIsOneOf<Type, c10::Half, c10::BFloat16, c10::Float8_e4m3fn, c10::Float8_e5m2>;

template <class Type>
using IfNarrow = EnableIf<kIsNarrow<Type>, Type>;

// The type of an operation on a narrow float and another operand. An integer is first rounded to the narrow type.
template <class Narrow, class Other, class = void>
struct Mixed {};

template <class Narrow, class Other>
struct Mixed<Narrow, Other, EnableIf<kIsOneOf<Other, float, double>, void>> {
  using type = Other;
};

template <class Narrow, class Other>
struct Mixed<Narrow, Other, EnableIf<kIsInteger<Other> || kIsOneOf<Other, Narrow, typename Narrow::jc_dtype>, void>> {
  using type = Narrow;
};

template <class Left, class Right>
using Result = typename EnableIf<kIsNarrow<Left> || kIsNarrow<Right>,
                                 Select<kIsNarrow<Left>, Mixed<Left, Right>, Mixed<Right, Left>>>::type;

// The value as a built-in type, so that a built-in operator takes it.
template <class Scalar>
__device__ auto widen(Scalar value) {
  if constexpr (kIsNarrow<Scalar>) {
    return static_cast<float>(value);
  } else if constexpr (kIsOneOf<Scalar, __half>) {
    return __half2float(value);
  } else if constexpr (kIsOneOf<Scalar, __nv_bfloat16>) {
    return __bfloat162float(value);
  } else {
    return value;
  }
}

template <class Common, class Scalar>
__device__ auto operand(Scalar value) {
  if constexpr (kIsInteger<Scalar>) {
    return static_cast<float>(Common(static_cast<float>(value)));
  } else {
    return jc_torch::widen(value);
  }
}

}  // namespace jc_torch

namespace c10 {

// The operators are templates, so one that a source declares for these types is preferred. A macro cannot write them:
// NVRTC 12.1 would then drop the debug information from which structs' layouts are read.
template <class Left, class Right, class Common = jc_torch::Result<Left, Right>>
__device__ Common operator+(Left left, Right right) {
  return jc_torch::operand<Common>(left) + jc_torch::operand<Common>(right);
}

template <class Left, class Right, class Common = jc_torch::Result<Left, Right>>
__device__ Common operator-(Left left, Right right) {
  return jc_torch::operand<Common>(left) - jc_torch::operand<Common>(right);
}

template <class Left, class Right, class Common = jc_torch::Result<Left, Right>>
__device__ Common operator*(Left left, Right right) {
  return jc_torch::operand<Common>(left) * jc_torch::operand<Common>(right);
}

template <class Left, class Right, class Common = jc_torch::Result<Left, Right>>
__device__ Common operator/(Left left, Right right) {
  return jc_torch::operand<Common>(left) / jc_torch::operand<Common>(right);
}

template <class Narrow>
__device__ Narrow& operator+=(Narrow& left, jc_torch::IfNarrow<Narrow> right) {
  return left = left + right;
}

template <class Narrow>
__device__ Narrow& operator-=(Narrow& left, jc_torch::IfNarrow<Narrow> right) {
  return left = left - right;
}

template <class Narrow>
__device__ Narrow& operator*=(Narrow& left, jc_torch::IfNarrow<Narrow> right) {
  return left = left * right;
}

template <class Narrow>
__device__ Narrow& operator/=(Narrow& left, jc_torch::IfNarrow<Narrow> right) {
  return left = left / right;
}

// torch compares through the conversion to float, which is ambiguous unless __half's own operators are turned off.
template <class Left, class Right, class = jc_torch::Result<Left, Right>>
__device__ bool operator==(Left left, Right right) {
  return jc_torch::widen(left) == jc_torch::widen(right);
}

template <class Left, class Right, class = jc_torch::Result<Left, Right>>
__device__ bool operator!=(Left left, Right right) {
  return jc_torch::widen(left) != jc_torch::widen(right);
}

template <class Left, class Right, class = jc_torch::Result<Left, Right>>
__device__ bool operator<(Left left, Right right) {
  return jc_torch::widen(left) < jc_torch::widen(right);
}

template <class Left, class Right, class = jc_torch::Result<Left, Right>>
__device__ bool operator<=(Left left, Right right) {
  return jc_torch::widen(left) <= jc_torch::widen(right);
}

template <class Left, class Right, class = jc_torch::Result<Left, Right>>
__device__ bool operator>(Left left, Right right) {
  return jc_torch::widen(left) > jc_torch::widen(right);
}

template <class Left, class Right, class = jc_torch::Result<Left, Right>>
__device__ bool operator>=(Left left, Right right) {
  return jc_torch::widen(left) >= jc_torch::widen(right);
}

template <class Narrow>
__device__ jc_torch::IfNarrow<Narrow> operator-(Narrow value) {
#if __CUDA_ARCH__ >= 530
  if constexpr (jc_torch::kIsOneOf<Narrow, Half>) return __hneg(value);
#endif
  return -static_cast<float>(value);
}

template <class Narrow>
__device__ jc_torch::EnableIf<jc_torch::kIsNarrow<Narrow>, float> operator+(Narrow value) {
  return value;
}

// As in torch, these three assign to their left operand.
__device__ inline BFloat16& operator|(BFloat16& left, const BFloat16& right) { return left.x |= right.x, left; }
__device__ inline BFloat16& operator^(BFloat16& left, const BFloat16& right) { return left.x ^= right.x, left; }
__device__ inline BFloat16& operator&(BFloat16& left, const BFloat16& right) { return left.x &= right.x, left; }

__device__ inline Half __ldg(const Half* address) { return {::__ldg(&address->x), Half::from_bits()}; }
__device__ inline BFloat16 __ldg(const BFloat16* address) { return {::__ldg(&address->x), BFloat16::from_bits()}; }

}  // namespace c10

#define JC_TORCH_FLOATS
#ifdef JC_STD_LIMITS
#include <jitcache/torch/limits.h>
#endif
