// The exponential function on vectors.
#pragma once

#include "simd/vec.h"

ONNXSHIFT_TARGET_BEGIN

// exp(x), where the result is a normal number or NaN. Degree 6 is enough for float32, and 12 for float64.
template <class Real, int Degree = sizeof(Real) == 4 ? 6 : 12>
ONNXSHIFT_INLINE Vec<Real> exponential(Vec<Real> x) {
  using Int = IntOf<Real>;
  using Bits = Vec<std::make_unsigned_t<Int>>;
  constexpr int kMantissa = sizeof(Real) == 4 ? 23 : 52;
  constexpr Real kRounder = Int{3} << (kMantissa - 1);
  // exp(x) = 2^n exp(r). Adding kRounder leaves n, rounded, in the low bits.
  const Vec<Real> shifted = x * Real(1.4426950408889634) + kRounder, n = shifted - kRounder;
  const Vec<Real> r = x - n * Real(0.693359375) + n * Real(2.1219444005469057e-4);
  double term = 1;
  unroll<Degree>([&](auto i) ONNXSHIFT_LAMBDA { term /= i + 1; });
  Vec<Real> series = splat(Real(term));
  unroll<Degree>([&](auto i) ONNXSHIFT_LAMBDA { series = series * r + Real(term *= Degree - i); });
  return series * Vec<Real>((Bits(shifted) << kMantissa) + Bits(splat(Real(1))));
}

ONNXSHIFT_TARGET_END
