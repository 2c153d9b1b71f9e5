#pragma once

// Thrust's own header includes <sstream>. This is libcu++'s complex type, with Thrust's looser conversions.
#include <complex>

namespace thrust {

template <class Real>
struct complex : ::cuda::std::complex<Real> {
  using Base = ::cuda::std::complex<Real>;

  complex() = default;
  constexpr complex(const Real& real, const Real& imag = Real()) : Base(real, imag) {}
  template <class Other>
  constexpr complex(const ::cuda::std::complex<Other>& other) : Base(Real(other.real()), Real(other.imag())) {}
};

// Operands of different types are brought to their common type.
#define JC_OPERATOR(op)                                                                                          \
  template <class Left, class Right, class Common = decltype(Left() * Right())>                                  \
  __device__ complex<Common> operator op(const complex<Left>& left, const complex<Right>& right) {               \
    return ::cuda::std::operator op(complex<Common>(left), complex<Common>(right));                              \
  }                                                                                                              \
  template <class Left, class Right, class = ::cuda::std::enable_if_t<::cuda::std::is_arithmetic<Right>::value>, \
            class Common = decltype(Left() * Right())>                                                           \
  __device__ complex<Common> operator op(const complex<Left>& left, const Right& right) {                        \
    return ::cuda::std::operator op(complex<Common>(left), Common(right));                                       \
  }                                                                                                              \
  template <class Left, class Right, class = ::cuda::std::enable_if_t<::cuda::std::is_arithmetic<Left>::value>,  \
            class Common = decltype(Left() * Right())>                                                           \
  __device__ complex<Common> operator op(const Left& left, const complex<Right>& right) {                        \
    return ::cuda::std::operator op(Common(left), complex<Common>(right));                                       \
  }
JC_OPERATOR(+)
JC_OPERATOR(-)
JC_OPERATOR(*)
JC_OPERATOR(/)
#undef JC_OPERATOR

// Each returns this type, so that its result takes the operators above.
#define JC_FUNCTION(name)                                                          \
  template <class Real>                                                            \
  __device__ complex<Real> name(const complex<Real>& z) {                          \
    return ::cuda::std::name(static_cast<const typename complex<Real>::Base&>(z)); \
  }
// clang-format off
JC_FUNCTION(conj) JC_FUNCTION(proj) JC_FUNCTION(exp) JC_FUNCTION(log) JC_FUNCTION(log10) JC_FUNCTION(sqrt)
JC_FUNCTION(sin) JC_FUNCTION(cos) JC_FUNCTION(tan) JC_FUNCTION(asin) JC_FUNCTION(acos) JC_FUNCTION(atan)
JC_FUNCTION(sinh) JC_FUNCTION(cosh) JC_FUNCTION(tanh) JC_FUNCTION(asinh) JC_FUNCTION(acosh) JC_FUNCTION(atanh)
#undef JC_FUNCTION

using ::cuda::std::abs, ::cuda::std::arg, ::cuda::std::norm, ::cuda::std::polar;
// clang-format on

template <class Real, class Power>
__device__ complex<Real> pow(const complex<Real>& z, const Power& power) {
  return thrust::exp(thrust::log(z) * power);
}

}  // namespace thrust
