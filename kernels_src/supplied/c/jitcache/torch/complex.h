// c10::complex, and its functions in std.
#pragma once

#include <jitcache/torch/floats.h>

#include <cmath>

namespace c10 {

template <class Real>
struct alignas(2 * sizeof(Real)) complex {
  using value_type = Real;

  Real real_ = Real(0);
  Real imag_ = Real(0);

  constexpr complex() = default;
  constexpr complex(const Real& real, const Real& imag = Real()) : real_(real), imag_(imag) {}

  // Converts implicitly to and from a complex<Half>, and from float to double.
  template <class Other, jc_torch::EnableIf<sizeof(Other) < sizeof(Real) || sizeof(Real) == 2, int> = 0>
  constexpr complex(const complex<Other>& other) : real_(other.real()), imag_(other.imag()) {}

  // Converts explicitly from any other complex type, such as std's or Thrust's.
  template <class Other, class = decltype(static_cast<const Other*>(nullptr)->imag())>
  constexpr explicit complex(const Other& other) : real_(other.real()), imag_(other.imag()) {}

  template <class Other>
  constexpr complex& operator=(const complex<Other>& other) {
    return *this = complex(other.real(), other.imag());
  }

  constexpr Real real() const { return real_; }
  constexpr Real imag() const { return imag_; }
  constexpr void real(Real value) { real_ = value; }
  constexpr void imag(Real value) { imag_ = value; }
  constexpr explicit operator bool() const { return real_ != 0 || imag_ != 0; }

  constexpr complex& operator+=(Real right) { return *this = {real_ + right, imag_}; }
  constexpr complex& operator-=(Real right) { return *this = {real_ - right, imag_}; }
  constexpr complex& operator*=(Real right) { return *this = {real_ * right, imag_ * right}; }
  constexpr complex& operator/=(Real right) { return *this = {real_ / right, imag_ / right}; }

  template <class Other>
  constexpr complex& operator+=(const complex<Other>& right) {
    return *this = complex(real_ + right.real_, imag_ + right.imag_);
  }

  template <class Other>
  constexpr complex& operator-=(const complex<Other>& right) {
    return *this = complex(real_ - right.real_, imag_ - right.imag_);
  }

  template <class Other>
  constexpr complex& operator*=(const complex<Other>& right) {
    using Wide = jc_torch::Select<sizeof(Real) == 2, float, Real>;
    const Wide real = real_, imag = imag_;
    return *this = complex(real * right.real_ - imag * right.imag_, real * right.imag_ + imag * right.real_);
  }

  // Smith's algorithm, which does not square the divisor and so does not overflow early.
  template <class Other>
  constexpr complex& operator/=(const complex<Other>& right) {
    if (!right) return *this /= Real(0);
    const bool is_steep = right.imag_ * sign(right.imag_) > right.real_ * sign(right.real_);
    const Other large = is_steep ? right.imag_ : right.real_, small = is_steep ? right.real_ : right.imag_;
    const Other slope = small / large, scale = Other(1) / (large + small * slope);
    return *this = is_steep ? complex((real_ * slope + imag_) * scale, (imag_ * slope - real_) * scale)
                            : complex((real_ + imag_ * slope) * scale, (imag_ - real_ * slope) * scale);
  }

  friend constexpr complex operator+(complex value) { return value; }
  friend constexpr complex operator-(complex value) { return {-value.real_, -value.imag_}; }
  friend constexpr complex operator+(complex left, complex right) { return left += right; }
  friend constexpr complex operator-(complex left, complex right) { return left -= right; }
  friend constexpr complex operator*(complex left, complex right) { return left *= right; }
  friend constexpr complex operator/(complex left, complex right) { return left /= right; }
  friend constexpr complex operator+(complex left, Real right) { return left += right; }
  friend constexpr complex operator-(complex left, Real right) { return left -= right; }
  friend constexpr complex operator*(complex left, Real right) { return left *= right; }
  friend constexpr complex operator/(complex left, Real right) { return left /= right; }
  friend constexpr complex operator+(Real left, complex right) { return right += left; }
  friend constexpr complex operator-(Real left, complex right) { return -right + left; }
  friend constexpr complex operator*(Real left, complex right) { return right *= left; }
  friend constexpr complex operator/(Real left, complex right) { return complex(left) /= right; }
  friend constexpr bool operator!=(complex left, complex right) { return !(left == right); }
  friend constexpr bool operator==(complex left, complex right) {
    return left.real_ == right.real_ && left.imag_ == right.imag_;
  }

 private:
  static constexpr int sign(double value) { return value < 0 ? -1 : 1; }
};

template <class Real>
__device__ complex<Real> polar(const Real& length, const Real& angle = Real()) {
  return {length * ::cos(angle), length * ::sin(angle)};
}

template <class Scalar>
struct is_complex {
  static constexpr bool value = false;
};

template <class Real>
struct is_complex<complex<Real>> {
  static constexpr bool value = true;
};

// The type of a complex number's parts, and any other type itself.
template <class Scalar>
struct scalar_value_type {
  using type = Scalar;
};

template <class Real>
struct scalar_value_type<complex<Real>> {
  using type = Real;
};

}  // namespace c10

namespace std {

template <class Real>
constexpr Real real(const c10::complex<Real>& z) {
  return z.real();
}

template <class Real>
constexpr Real imag(const c10::complex<Real>& z) {
  return z.imag();
}

template <class Real>
constexpr Real norm(const c10::complex<Real>& z) {
  return z.real() * z.real() + z.imag() * z.imag();
}

template <class Real>
constexpr c10::complex<Real> conj(const c10::complex<Real>& z) {
  return {z.real(), -z.imag()};
}

template <class Real>
__device__ Real abs(const c10::complex<Real>& z) {
  return ::hypot(z.real(), z.imag());
}

template <class Real>
__device__ Real arg(const c10::complex<Real>& z) {
  return ::atan2(z.imag(), z.real());
}

}  // namespace std

// torch declares these both in std and at the top level.
namespace c10_complex_math {

template <class Real>
__device__ c10::complex<Real> exp(const c10::complex<Real>& z) {
  return z.imag() == 0 ? c10::complex<Real>(::exp(z.real()), z.imag()) : c10::polar(::exp(z.real()), z.imag());
}

template <class Real>
__device__ c10::complex<Real> log(const c10::complex<Real>& z) {
  return {::log(std::abs(z)), std::arg(z)};
}

template <class Real>
__device__ c10::complex<Real> sqrt(const c10::complex<Real>& z) {
  const Real large = ::sqrt(std::abs(z) / 2 + ::fabs(z.real()) / 2);
  const Real small = large == 0 ? Real(0) : ::fabs(z.imag()) / (2 * large);
  return {z.real() < 0 ? small : large, ::copysign(z.real() < 0 ? large : small, z.imag())};
}

template <class Real>
__device__ c10::complex<Real> pow(const c10::complex<Real>& z, const c10::complex<Real>& power) {
  return c10_complex_math::exp(c10_complex_math::log(z) * power);
}

template <class Real>
__device__ c10::complex<Real> pow(const c10::complex<Real>& z, const Real& power) {
  return c10::polar(::pow(std::abs(z), power), std::arg(z) * power);
}

template <class Real>
__device__ c10::complex<Real> sin(const c10::complex<Real>& z) {
  return {::sin(z.real()) * ::cosh(z.imag()), ::cos(z.real()) * ::sinh(z.imag())};
}

template <class Real>
__device__ c10::complex<Real> cos(const c10::complex<Real>& z) {
  return {::cos(z.real()) * ::cosh(z.imag()), -::sin(z.real()) * ::sinh(z.imag())};
}

}  // namespace c10_complex_math

using c10_complex_math::exp, c10_complex_math::log, c10_complex_math::sqrt, c10_complex_math::pow,
    c10_complex_math::sin, c10_complex_math::cos;

namespace std {
using ::exp, ::log, ::sqrt, ::pow, ::sin, ::cos;
}
