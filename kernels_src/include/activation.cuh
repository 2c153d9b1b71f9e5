// Activation functions, written so that they keep their relative accuracy for negative inputs.
#pragma once

namespace jitcache {

struct Silu {
  __device__ static float of(float x) { return x / (1 + expf(-x)); }
};

struct Gelu {
  __device__ static float of(float x) {
    constexpr float kSqrtHalf = 0.70710678f;
    return 0.5f * x * erfcf(-kSqrtHalf * x);
  }
};

// (1 + tanh(u)) / 2 is the logistic function of 2u.
struct GeluTanh {
  __device__ static float of(float x) {
    constexpr float kTwiceSqrtTwoOverPi = 1.59576912f, kCubic = 0.044715f;
    return x / (1 + expf(-kTwiceSqrtTwoOverPi * x * (1 + kCubic * x * x)));
  }
};

}  // namespace jitcache
