// The vector arithmetic that both CPU methods use to weigh and read a sample's corners.
#pragma once

#include "deform_conv/sampling.h"
#include "simd/exponential.h"
#include "simd/rounding.h"
#include "simd/shuffle.h"

ONNXSHIFT_TARGET_BEGIN

template <class Real>
ONNXSHIFT_INLINE Vec<Real> sigmoid(Vec<Real> x) {
  constexpr Real kLimit = sizeof(Real) == 4 ? 30 : 700;
  Vec<Real> t = x > kLimit ? splat(-kLimit) : -x;
  t = t > kLimit ? splat(kLimit) : t;
  return x < -kLimit ? Vec<Real>{} : 1 / (1 + exponential<Real>(t));
}

template <class Real>
struct Positions {
  Vec<IntOf<Real>> cell, outside;  // the latter is negative where the sample is zero
  Vec<Real> fraction;
};

// The same positions as `locate` gives, with no comparison, since those take twice as long.
template <class Real>
ONNXSHIFT_INLINE Positions<Real> locate_lanes(Vec<IntOf<Real>> anchor, Vec<Real> delta, int size) {
  using Ints = Vec<IntOf<Real>>;
  using Bits = Vec<std::make_unsigned_t<IntOf<Real>>>;
  delta = clamp_magnitude<Real>(delta, 0x1p30f);
  const Vec<Real> whole = round_down<Real>(delta), fraction = delta - whole;
  const Ints cell = anchor + convert<Ints>(whole);
  const Ints has_fraction = Ints(-(Bits(fraction) & ~Bits{} >> 1) >> (8 * sizeof(Real) - 1));
  return {cell, (cell + has_fraction) | (size - 1 - cell), fraction};
}

template <int... Lane>
ONNXSHIFT_INLINE Vec<float> load_pairs(const float* row, const int* cells,
                                       std::integer_sequence<int, Lane...>) {
  const auto pair = [](const float* at) ONNXSHIFT_LAMBDA {
    double both;
    __builtin_memcpy(&both, at, sizeof both);
    return both;
  };
  return Vec<float>(Vec<double>{pair(row + cells[Lane])...});
}

// Reads the pixels at a vector of cells into corners[0], and those to their right into corners[1].
// Two floats move as one scalar, which beats the processors' own gathers.
template <class Real>
ONNXSHIFT_INLINE void gather_pairs(const Real* plane, const IntOf<Real>* cells, Vec<Real>* corners) {
  constexpr int L = kLanes<Real>;
  if constexpr (sizeof(Real) == 4) {
    const auto half = std::make_integer_sequence<int, L / 2>();
    const Vec<Real> low = load_pairs(plane, cells, half), high = load_pairs(plane, cells + L / 2, half);
    corners[0] = shuffle<Alternate<0>, Real>(low, high);
    corners[1] = shuffle<Alternate<1>, Real>(low, high);
  } else {
    Real pixels[2][L];
    for (int lane = 0; lane < L; ++lane)
      pixels[0][lane] = plane[cells[lane]], pixels[1][lane] = plane[cells[lane] + 1];
    corners[0] = load(pixels[0]), corners[1] = load(pixels[1]);
  }
}

ONNXSHIFT_TARGET_END
