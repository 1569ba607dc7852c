// Accesses to a run of lanes that is chosen once, ahead of a loop.
#pragma once

#include "simd/shuffle.h"

ONNXSHIFT_TARGET_BEGIN

// Lanes `first` up to `end` of a float vector. The others are never touched, so they may lie outside a
// tensor, and they are loaded as zeros.
#if defined(ONNXSHIFT_AVX2)
class LaneRun {
 public:
  LaneRun() = default;
  ONNXSHIFT_INLINE LaneRun(int first, int end) {
    const Vec<int> lane{0, 1, 2, 3, 4, 5, 6, 7};
    mask_ = (lane >= first) & (lane < end);
  }

  ONNXSHIFT_INLINE Vec<float> load(const float* from) const {
    return _mm256_maskload_ps(from, __m256i(mask_));
  }
  ONNXSHIFT_INLINE Vec<float> keep(Vec<float> value) const { return Vec<float>(Vec<int>(value) & mask_); }

 private:
  Vec<int> mask_;
};

// In place of AVX2's masked store, which is very slow on AMD processors.
ONNXSHIFT_INLINE void store_halves(float* low, float* high, Vec<float> value) {
  _mm256_storeu2_m128(high, low, value);
}
#else
class LaneRun {
 public:
  LaneRun() = default;
  ONNXSHIFT_INLINE LaneRun(int first, int end) : mask_(first_lanes(end) & ~first_lanes(first)) {}

#if defined(ONNXSHIFT_AVX512)
  ONNXSHIFT_INLINE Vec<float> load(const float* from) const { return _mm512_maskz_loadu_ps(mask_, from); }
  ONNXSHIFT_INLINE Vec<float> load(const Half* from) const {
    return _mm512_maskz_cvtph_ps(0xffff, _mm256_maskz_loadu_epi16(mask_, from));
  }
  ONNXSHIFT_INLINE void store(float* to, Vec<float> value) const { _mm512_mask_storeu_ps(to, mask_, value); }
  ONNXSHIFT_INLINE void store(Half* to, Vec<float> value) const {
    _mm256_mask_storeu_epi16(to, mask_, _mm512_maskz_cvtps_ph(0xffff, value, 0));
  }
#else
  template <class T>
  __attribute__((noinline)) Vec<float> load(const T* from) const {
    Vec<float> value{};
    for (int lane = 0; lane < kLanes<float>; ++lane) value[lane] = mask_ >> lane & 1 ? widen(from[lane]) : 0;
    return value;
  }
  template <class T>
  __attribute__((noinline)) void store(T* to, Vec<float> value) const {
    T lanes[kLanes<float>];
    ONNXSHIFT_TARGET::store(lanes, value);
    for (int lane = 0; lane < kLanes<float>; ++lane) {
      if (mask_ >> lane & 1) to[lane] = lanes[lane];
    }
  }
#endif

 private:
  uint16_t mask_;
};
#endif

ONNXSHIFT_INLINE bool has_nan(Vec<float> value) {
#if defined(ONNXSHIFT_AVX512)
  return _mm512_cmp_ps_mask(value, value, _CMP_UNORD_Q);
#elif defined(ONNXSHIFT_AVX2)
  return _mm256_movemask_ps(__m256(value != value));
#else
  bool found = false;
  for (int lane = 0; lane < kLanes<float>; ++lane) found |= value[lane] != value[lane];
  return found;
#endif
}

// Lanes of one vector, chosen at run time and taken modulo their number.
ONNXSHIFT_INLINE Vec<float> permute(Vec<float> from, Vec<int> lanes) {
#if defined(ONNXSHIFT_AVX512)
  return _mm512_maskz_permutexvar_ps(0xffff, __m512i(lanes), from);
#elif defined(ONNXSHIFT_AVX2)
  return _mm256_permutevar8x32_ps(from, __m256i(lanes));
#else
  return permute(from, from, lanes);
#endif
}

ONNXSHIFT_TARGET_END
