// std::numeric_limits of torch's narrow floats. Whichever of <limits> and floats.h comes second includes this.
#pragma once

namespace jc_torch {

// The limits of a binary format, from the number of its fraction bits.
template <class Narrow, int FractionBits, bool HasInfinity = true>
class Limits {
  static constexpr int kSign = 1 << (8 * sizeof(Narrow) - 1);
  static constexpr int kUnit = 1 << FractionBits;  // of the exponent
  static constexpr int kBias = kSign / kUnit / 2 - 1;
  static constexpr int kInfinity = kSign - kUnit;
  static constexpr int kLargest = HasInfinity ? kInfinity - 1 : kSign - 2;

  static constexpr Narrow with_bits(int bits) { return Narrow(bits, Narrow::from_bits()); }
  static constexpr int decimal(int binary_digits) { return binary_digits * 30103 / 100000; }

 public:
  static constexpr bool is_specialized = true, is_signed = true, is_bounded = true;
  static constexpr bool is_integer = false, is_exact = false, is_modulo = false, traps = false, tinyness_before = false;
  static constexpr bool is_iec559 = kIsOneOf<Narrow, c10::Half>;
  static constexpr bool has_infinity = HasInfinity, has_quiet_NaN = true, has_signaling_NaN = sizeof(Narrow) > 1;
  static constexpr auto round_style = cuda::std::round_to_nearest;
  static constexpr int radix = 2, digits = FractionBits + 1;
  static constexpr int digits10 = decimal(FractionBits), max_digits10 = decimal(digits) + 2;
  static constexpr int min_exponent = 2 - kBias, max_exponent = kBias + 1;
  static constexpr int min_exponent10 = decimal(1 - kBias), max_exponent10 = decimal(max_exponent);

  static constexpr Narrow min() { return with_bits(kUnit); }
  static constexpr Narrow max() { return with_bits(kLargest); }
  static constexpr Narrow lowest() { return with_bits(kSign | kLargest); }
  static constexpr Narrow denorm_min() { return with_bits(1); }
  static constexpr Narrow epsilon() { return with_bits((kBias - FractionBits) * kUnit); }
  static constexpr Narrow round_error() { return with_bits((kBias - 1) * kUnit); }
  static constexpr Narrow infinity() { return with_bits(HasInfinity ? kInfinity : 0); }
  static constexpr Narrow quiet_NaN() { return with_bits(sizeof(Narrow) > 1 ? kInfinity | kUnit / 2 : kSign - 1); }
  static constexpr Narrow signaling_NaN() { return with_bits(is_iec559 ? kInfinity | kUnit / 4 : kInfinity); }
};

}  // namespace jc_torch

template <>
class cuda::std::numeric_limits<c10::Half> : public jc_torch::Limits<c10::Half, 10> {};
template <>
class cuda::std::numeric_limits<c10::BFloat16> : public jc_torch::Limits<c10::BFloat16, 7> {};
template <>
class cuda::std::numeric_limits<c10::Float8_e4m3fn> : public jc_torch::Limits<c10::Float8_e4m3fn, 3, false> {};
template <>
class cuda::std::numeric_limits<c10::Float8_e5m2> : public jc_torch::Limits<c10::Float8_e5m2, 2> {};
