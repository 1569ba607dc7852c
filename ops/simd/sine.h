// The square of the sine. Its period is pi, so one polynomial serves, with no sign or quadrant.
#pragma once

#include <cmath>

#include "simd/vec.h"

ONNXSHIFT_TARGET_BEGIN

// `angle` less `turns` times pi, which is nearly exact for angles up to kLargestQuickAngle.
#if defined(ONNXSHIFT_AVX2) || defined(ONNXSHIFT_AVX512) || (defined(__aarch64__) && !defined(ONNXSHIFT_WIDE))
constexpr float kLargestQuickAngle = 0x1p20f;

ONNXSHIFT_INLINE Vec<float> less_half_turns(Vec<float> angle, Vec<float> turns) {
  const Vec<float> pi = splat(3.14159274f);  // The product with it must not be rounded.
#if defined(ONNXSHIFT_AVX512)
  const Vec<float> rest = _mm512_fnmadd_ps(turns, pi, angle);
#elif defined(ONNXSHIFT_AVX2)
  const Vec<float> rest = _mm256_fnmadd_ps(turns, pi, angle);
#else
  const Vec<float> rest = vfmsq_f32(angle, turns, pi);
#endif
  return rest + turns * 8.742278e-8f;
}
#else
constexpr float kLargestQuickAngle = 0x1p14f;

// The first two parts of pi have few bits, so their products are exact.
ONNXSHIFT_INLINE Vec<float> less_half_turns(Vec<float> angle, Vec<float> turns) {
  return angle - turns * 3.140625f - turns * 9.67502593994140625e-4f - turns * 1.50995799e-7f;
}
#endif

// Within 4e-7 for angles up to kLargestQuickAngle, and as accurate relative to a tiny result.
ONNXSHIFT_INLINE Vec<float> quick_squared_sine(Vec<float> angle) {
  constexpr float kRounder = 0x1.8p23f;  // a sum with it has no fraction
  const Vec<float> rest = less_half_turns(angle, (angle * 0.318309886f + kRounder) - kRounder),
                   z = rest * rest;
  // A minimax fit up to 1.66, since `turns` may be the wrong neighbour near a tie.
  const Vec<float> high = (z * -3.54793951e-6f + 1.38854026e-4f) * z - 3.17138922e-3f;
  return (((high * z + 4.44423854e-2f) * z - 0.333332896f) * z + 1.0f) * z;
}

// The larger of `largest` and the magnitude of `value`. A NaN in `value` is passed over.
ONNXSHIFT_INLINE Vec<float> larger_magnitude(Vec<float> largest, Vec<float> value) {
  const auto magnitude = Vec<float>(Vec<int>(value) & 0x7fffffff);
  return magnitude > largest ? magnitude : largest;
}

ONNXSHIFT_INLINE bool any_above(Vec<float> values, float limit) {
#if defined(ONNXSHIFT_AVX512)
  return _mm512_cmp_ps_mask(values, splat(limit), _CMP_GT_OQ) != 0;
#elif defined(ONNXSHIFT_AVX2)
  return _mm256_movemask_ps(__m256(values > limit)) != 0;
#else
  bool found = false;
  for (int i = 0; i < kLanes<float>; ++i) found |= values[i] > limit;
  return found;
#endif
}

// For any angle. A lane that the quick form can take gets its result, whatever the other lanes hold.
template <class Real>
__attribute__((noinline)) Vec<Real> squared_sine(Vec<Real> angle) {
  Vec<Real> result{};
  if constexpr (std::is_same_v<Real, float>) result = quick_squared_sine(angle);
  for (int i = 0; i < kLanes<Real>; ++i) {
    if (std::is_same_v<Real, float> && !(std::abs(angle[i]) > kLargestQuickAngle)) continue;
    const Real sine = std::sin(angle[i]);
    result[i] = sine * sine;
  }
  return result;
}

ONNXSHIFT_TARGET_END
