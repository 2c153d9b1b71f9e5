#pragma once

// The rest of <cmath> and <cstddef>. Those files are hashed into users' keys, and so do not grow.
namespace std {
using nullptr_t = decltype(nullptr);
using ::ceilf, ::copysignf, ::cosf, ::erff, ::exp2f, ::expf, ::expm1f, ::fabsf, ::floorf, ::fmaf, ::fmaxf, ::fminf,
    ::fmodf, ::log10f, ::log1pf, ::log2f, ::logf, ::nearbyintf, ::powf, ::rintf, ::roundf, ::sinf, ::sqrtf, ::tanf,
    ::tanhf, ::truncf;
using ::fdim, ::ilogb, ::llrint, ::llround, ::logb, ::lrint, ::lround, ::modf, ::nan, ::nextafter, ::remainder,
    ::remquo, ::scalbn;
}  // namespace std
