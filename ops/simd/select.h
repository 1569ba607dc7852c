// A permute of one vector, in which a lane may also be zero.
#pragma once

#include "simd/shuffle.h"

ONNXSHIFT_TARGET_BEGIN

// Each of `lanes` is a lane of `values`, or the number of lanes for a zero.
ONNXSHIFT_INLINE Vec<float> permute_or_zero(Vec<float> values, Vec<int> lanes) {
#if defined(ONNXSHIFT_AVX2)
  return _mm256_and_ps(_mm256_permutevar8x32_ps(values, __m256i(lanes)), __m256(lanes < kLanes<float>));
#else
  return permute(values, Vec<float>{}, lanes);
#endif
}

ONNXSHIFT_TARGET_END
