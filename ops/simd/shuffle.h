// Permutations of lanes: deinterleaving, and the transpose of a square of vectors.
#pragma once

#include "simd/vec.h"

ONNXSHIFT_TARGET_BEGIN

// Lane i of the result is lane Pattern::source(i) of `a` followed by `b`.
template <class Pattern, class T, int... Lane>
ONNXSHIFT_INLINE Vec<T> shuffle_lanes(Vec<T> a, Vec<T> b, std::integer_sequence<int, Lane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pattern::source(Lane)...);
#else
  return __builtin_shuffle(a, b, Vec<IntOf<T>>{Pattern::source(Lane)...});
#endif
}
template <class Pattern, class T>
ONNXSHIFT_INLINE Vec<T> shuffle(Vec<T> a, Vec<T> b) {
  return shuffle_lanes<Pattern, T>(a, b, std::make_integer_sequence<int, kLanes<T>>());
}

// The same, with lanes chosen at run time. They are taken modulo the lanes of the two vectors.
ONNXSHIFT_INLINE Vec<float> permute(Vec<float> a, Vec<float> b, Vec<int> lanes) {
#if defined(ONNXSHIFT_AVX512)
  return _mm512_permutex2var_ps(a, __m512i(lanes), b);
#elif defined(ONNXSHIFT_AVX2)
  return _mm256_blendv_ps(_mm256_permutevar8x32_ps(a, __m256i(lanes)),
                          _mm256_permutevar8x32_ps(b, __m256i(lanes)), __m256(lanes << 28));
#else
  constexpr int L = kLanes<float>;
  Vec<float> result{};
  for (int i = 0; i < L; ++i) result[i] = (lanes[i] & L ? b : a)[lanes[i] & (L - 1)];
  return result;
#endif
}

// The even (0) or odd (1) lanes.
template <int Parity>
struct Alternate {
  static constexpr int source(int lane) { return 2 * lane + Parity; }
};

// Interleaves the low (0) or high (1) halves of each 16 bytes, which every target does in one instruction.
template <class T, int High>
struct Zip {
  static constexpr int kGroup = 16 / sizeof(T);
  static constexpr int source(int lane) {
    return lane / kGroup * kGroup + High * kGroup / 2 + lane % kGroup / 2 + lane % 2 * kLanes<T>;
  }
};

// Takes the even (0) or odd (1) runs of `Run` lanes, from each vector in turn.
template <class T, int Run, int Odd>
struct SwapRuns {
  static constexpr int source(int lane) { return (lane & ~Run) + Odd * Run + (lane & Run ? kLanes<T> : 0); }
};

template <class T, int Distance = 1>
ONNXSHIFT_INLINE void transpose(Vec<T> (&rows)[kLanes<T>]) {
  constexpr int kGroup = 16 / sizeof(T);
  if constexpr (Distance < kLanes<T>) {
    // Zips from the widest distance down transpose each square of 16 bytes; swaps then move the squares.
    constexpr int kApart = Distance < kGroup ? kGroup / 2 / Distance : Distance;
    unroll<kLanes<T>>([&](auto i) ONNXSHIFT_LAMBDA {
      if constexpr ((i & kApart) == 0) {
        const Vec<T> a = rows[i], b = rows[i + kApart];
        if constexpr (Distance < kGroup) {
          rows[i] = shuffle<Zip<T, 0>, T>(a, b);
          rows[i + kApart] = shuffle<Zip<T, 1>, T>(a, b);
        } else {
          rows[i] = shuffle<SwapRuns<T, Distance, 0>, T>(a, b);
          rows[i + kApart] = shuffle<SwapRuns<T, Distance, 1>, T>(a, b);
        }
      }
    });
    transpose<T, 2 * Distance>(rows);
  }
}

ONNXSHIFT_TARGET_END
