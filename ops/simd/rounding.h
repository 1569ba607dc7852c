// Clamping and rounding down. Compilers make comparisons and blends of these, where x86 has one instruction
// each.
#pragma once

#include "simd/vec.h"

ONNXSHIFT_TARGET_BEGIN

// Limits a value to the range from -limit to limit. NaN becomes -limit.
template <class Real>
ONNXSHIFT_INLINE Vec<Real> clamp_magnitude(Vec<Real> value, Real limit) {
  const Vec<Real> low = splat(-limit), high = splat(limit);
#if defined(ONNXSHIFT_AVX512)
  if constexpr (sizeof(Real) == 4)
    return _mm512_maskz_min_ps(0xffff, _mm512_maskz_max_ps(0xffff, value, low), high);
#elif defined(ONNXSHIFT_AVX2)
  if constexpr (sizeof(Real) == 4) return _mm256_min_ps(_mm256_max_ps(value, low), high);
#endif
  value = value > low ? value : low;
  return value < high ? value : high;
}

// For values that fit an int.
template <class Real>
ONNXSHIFT_INLINE Vec<Real> round_down(Vec<Real> value) {
#if defined(ONNXSHIFT_AVX512)
  if constexpr (sizeof(Real) == 4) return _mm512_maskz_roundscale_ps(0xffff, value, _MM_FROUND_FLOOR);
#elif defined(ONNXSHIFT_AVX2)
  if constexpr (sizeof(Real) == 4) return _mm256_floor_ps(value);
#endif
  const Vec<Real> whole =
      __builtin_convertvector(__builtin_convertvector(value, Vec<IntOf<Real>>), Vec<Real>);
  return whole > value ? whole - 1 : whole;
}

ONNXSHIFT_TARGET_END
