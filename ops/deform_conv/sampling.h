// Where a deformable tap samples. It works on scalars, as CUDA kernels need, and on vectors of pixels.
#pragma once

#include <type_traits>

#include "core/target.h"
#include "deform_conv/problem.h"

ONNXSHIFT_TARGET_BEGIN

// A tap of the kernel. Tap numbers follow the offset tensor's order, which `xy_order` makes differ from W's.
struct Tap {
  int in_weights;           // its place in one filter's kernel
  int shift[kMaxRank];      // whole pixels from the window's first corner
  int lead[kMaxRank];       // pixels that offset_scale multiplies, with the offset
  int component[kMaxRank];  // which of its `rank` offset channels moves it along each axis
};

ONNXSHIFT_SHARED Tap describe_tap(const DeformProblem& problem, int number) {
  int place[kMaxRank];
  const int k0 = problem.axes[0].kernel, k1 = problem.axes[1].kernel, k2 = problem.axes[2].kernel;
  place[0] = problem.xy_order ? number % k0 : number / (k1 * k2);
  place[1] = number / (problem.xy_order ? k0 : k2) % k1;
  place[2] = problem.xy_order ? number / (k0 * k1) : number % k2;
  Tap tap{};
  for (int a = 0; a < kMaxRank; ++a) {
    const DeformAxis& axis = problem.axes[a];
    const int reach = place[a] * axis.dilation;
    tap.in_weights = tap.in_weights * axis.kernel + place[a];
    tap.shift[a] = problem.offset_scale == 1 ? reach : axis.dilation * (axis.kernel - 1) / 2;
    tap.lead[a] = reach - tap.shift[a];
    tap.component[a] = problem.xy_order ? kMaxRank - 1 - a : a - (kMaxRank - problem.rank);
  }
  return tap;
}

template <class To, class From>
ONNXSHIFT_SHARED To convert(From value) {
#ifndef __CUDACC__
  if constexpr (!std::is_arithmetic_v<From>) {
    return __builtin_convertvector(value, To);
  } else
#endif
    return static_cast<To>(value);
}

// A position on one axis: `fraction` of the way from pixel `cell` to the next.
template <class Real, class Int>
struct Position {
  Int cell;  // from -1 to size - 1, or kOutside where the sample is zero
  Real fraction;
};
constexpr int kOutside = -2;

// Locates `anchor + delta`. The two are never added as floats, so that a fraction keeps all of its bits
// however large the image is. `Int` has the lanes of `Real`, and as vectors the two have the same size.
template <class Real, class Int>
ONNXSHIFT_SHARED Position<Real, Int> locate(Int anchor, Real delta, int size) {
  const Real far = 0x1p30f - Real{};  // past any image, and safe to convert; NaN becomes -far
  delta = delta > -far ? delta : -far;
  delta = delta < far ? delta : far;
  Real whole = convert<Real>(convert<Int>(delta));
  whole = whole > delta ? whole - 1 : whole;
  const Real fraction = delta - whole;
  const Int outside = kOutside - Int{}, lowest = fraction > Real{} ? -1 - Int{} : Int{};
  Int cell = anchor + convert<Int>(whole);
  cell = cell < size ? cell : outside;
  return {cell >= lowest ? cell : outside, fraction};
}

ONNXSHIFT_TARGET_END
