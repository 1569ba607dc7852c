// The target's vector type, on the compiler's vector extensions. Intrinsics appear only in simd/, and only
// for what those cannot say. No access touches memory past the lanes that it names.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#include "core/half.h"
#include "core/target.h"

#if defined(ONNXSHIFT_AVX512) || defined(ONNXSHIFT_AVX2)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

ONNXSHIFT_TARGET_BEGIN

// ONNXSHIFT_WIDE builds the AVX-512 shapes from whatever instructions the machine has, for tests.
#if defined(ONNXSHIFT_AVX512) || defined(ONNXSHIFT_WIDE)
constexpr int kVectorBytes = 64, kRegisters = 32;
#elif defined(ONNXSHIFT_AVX2)
constexpr int kVectorBytes = 32, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kVectorBytes = 16, kRegisters = 32;
#else
constexpr int kVectorBytes = 16, kRegisters = 16;
#endif

template <class T, int Bytes>
struct VectorOf {
  typedef T Type __attribute__((vector_size(Bytes)));
};
template <class T, int Bytes = kVectorBytes>
using Vec = typename VectorOf<T, Bytes>::Type;
template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);
// The integer type with as many lanes as `Real`.
template <class Real>
using IntOf = std::conditional_t<sizeof(Real) == 4, int32_t, int64_t>;

template <class T>
ONNXSHIFT_INLINE Vec<T> splat(T value) {
  return value - Vec<T>{};
}

template <int Bytes = kVectorBytes, class T, class = std::enable_if_t<std::is_arithmetic_v<T>>>
ONNXSHIFT_INLINE Vec<T, Bytes> load(const T* from) {
  Vec<T, Bytes> value;
  __builtin_memcpy(&value, from, Bytes);
  return value;
}

template <class T, class V>
ONNXSHIFT_INLINE void store(T* to, V value) {
  static_assert(std::is_same_v<T, std::decay_t<decltype(value[0])>>);
  __builtin_memcpy(to, &value, sizeof value);
}

ONNXSHIFT_INLINE Vec<float> load(const Half* from) {
#if defined(ONNXSHIFT_AVX512)
  return _mm512_maskz_cvtph_ps(0xffff, _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)));
#elif defined(ONNXSHIFT_AVX2)
  return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
#elif defined(__aarch64__) && !defined(ONNXSHIFT_WIDE)
  return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(&from->bits)));
#else
  float lanes[kLanes<float>];
  for (int i = 0; i < kLanes<float>; ++i) lanes[i] = widen(from[i]);
  return load(lanes);
#endif
}

ONNXSHIFT_INLINE void store(Half* to, Vec<float> value) {
#if defined(ONNXSHIFT_AVX512)
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), _mm512_maskz_cvtps_ph(0xffff, value, 0));
#elif defined(ONNXSHIFT_AVX2)
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm256_cvtps_ph(value, 0));
#elif defined(__aarch64__) && !defined(ONNXSHIFT_WIDE)
  vst1_u16(&to->bits, vreinterpret_u16_f16(vcvt_f16_f32(value)));
#else
  for (int i = 0; i < kLanes<float>; ++i) to[i] = to_half(value[i]);
#endif
}

// Copies `count` elements, at most `Most`, as at most two overlapping moves of a fixed size.
template <int Most, class T>
ONNXSHIFT_INLINE void copy_few(T* to, const T* from, int count) {
  if (count >= Most) {
    __builtin_memcpy(to, from, Most * sizeof(T));
    __builtin_memcpy(to + count - Most, from + count - Most, Most * sizeof(T));
  } else if constexpr (Most > 1) {
    copy_few<Most / 2>(to, from, count);
  }
}

// Not the intrinsic for this, which Clang leaves inside loops.
ONNXSHIFT_INLINE unsigned first_lanes(int count) { return (1u << count) - 1; }

// The first `count` lanes, from none to all of them; the rest are zero.
template <class T>
ONNXSHIFT_INLINE Vec<RealOf<T>> load_first(const T* from, int count) {
  [[maybe_unused]] constexpr bool kHalf = std::is_same_v<T, Half>, kFloat = std::is_same_v<T, float>;
#if defined(ONNXSHIFT_AVX512)
  const unsigned mask = first_lanes(count);
  if constexpr (kHalf) {
    return _mm512_maskz_cvtph_ps(0xffff, _mm256_maskz_loadu_epi16(mask, from));
  } else if constexpr (kFloat) {
    return _mm512_maskz_loadu_ps(mask, from);
  } else {
    return _mm512_maskz_loadu_pd(mask, from);
  }
#else
#if defined(ONNXSHIFT_AVX2)
  if constexpr (kFloat) return _mm256_maskload_ps(from, __m256i(Vec<int>{0, 1, 2, 3, 4, 5, 6, 7} < count));
#endif
  T lanes[kLanes<RealOf<T>>] = {};
  copy_few<kLanes<RealOf<T>> / 2>(lanes, from, count);
  return load(lanes);
#endif
}

template <class T>
ONNXSHIFT_INLINE void store_first(T* to, Vec<RealOf<T>> value, int count) {
#if defined(ONNXSHIFT_AVX512)
  const unsigned mask = first_lanes(count);
  if constexpr (std::is_same_v<T, Half>) {
    _mm256_mask_storeu_epi16(to, mask, _mm512_maskz_cvtps_ph(0xffff, value, 0));
  } else if constexpr (std::is_same_v<T, float>) {
    _mm512_mask_storeu_ps(to, mask, value);
  } else {
    _mm512_mask_storeu_pd(to, mask, value);
  }
#else
  // AVX2's masked store is very slow on AMD processors.
  alignas(kVectorBytes) T lanes[kLanes<RealOf<T>>];
  store(lanes, value);
  copy_few<kLanes<RealOf<T>> / 2>(to, lanes, count);
#endif
}

// A whole vector where `remaining` elements hold one, and else what there is.
template <class T>
ONNXSHIFT_INLINE Vec<RealOf<T>> load_up_to(const T* from, int64_t remaining) {
  return remaining >= kLanes<RealOf<T>> ? load(from) : load_first(from, int(remaining));
}

template <class T>
ONNXSHIFT_INLINE void store_up_to(T* to, Vec<RealOf<T>> value, int64_t remaining) {
  __builtin_expect(remaining >= kLanes<RealOf<T>>, 1) ? store(to, value)
                                                      : store_first(to, value, int(remaining));
}

// NaN if either is.
template <class V>
ONNXSHIFT_INLINE V maximum(V a, V b) {
#if defined(ONNXSHIFT_AVX512)
  if constexpr (std::is_same_v<V, Vec<float>>) {
    return _mm512_mask_max_ps(a, _mm512_cmp_ps_mask(a, a, _CMP_ORD_Q), a, b);
  }
#endif
  using Bits = decltype(a != a);
  return V(Bits(a > b ? a : b) | (a != a));  // all ones is a NaN
}

// Hides how a number was computed, so that it stays in a register of its own.
ONNXSHIFT_INLINE int64_t opaque(int64_t value) {
  __asm__("" : "+r"(value));
  return value;
}

constexpr int kFirstLevel = 3, kSecondLevel = 2;

// Takes a number, since the address may lie past the end of a tensor.
template <int Cache = kFirstLevel>
ONNXSHIFT_INLINE void prefetch(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, Cache);
}

// Calls body(0) to body(Count - 1) with compile-time indices, so that arrays of vectors stay in registers.
template <class Body, int... Index>
ONNXSHIFT_INLINE void unroll_over(Body&& body, std::integer_sequence<int, Index...>) {
  (body(std::integral_constant<int, Index>()), ...);
}
template <int Count, class Body>
ONNXSHIFT_INLINE void unroll(Body&& body) {
  unroll_over(body, std::make_integer_sequence<int, Count>());
}

// Calls `body` with `value` as a compile-time constant if it is one of those listed, and else with the last.
template <int First, int... Rest, class Body>
ONNXSHIFT_INLINE void with_constant(int64_t value, Body&& body) {
  if constexpr (sizeof...(Rest) > 0) {
    if (value != First) return with_constant<Rest...>(value, body);
  }
  body(std::integral_constant<int, First>());
}

ONNXSHIFT_TARGET_END
