// Arithmetic on 8 and 16 bits that the compiler's vector extensions cannot say. Every target gives the same
// numbers. Where a function names "each 16 bytes", it works within those, as x86 does.
#pragma once

#include <algorithm>
#include <cmath>

#include "simd/shuffle.h"

#if defined(ONNXSHIFT_AVX512)
#define ONNXSHIFT_X86(name, a, b) _mm512_##name(__m512i(a), __m512i(b))
#elif defined(ONNXSHIFT_AVX2)
#define ONNXSHIFT_X86(name, a, b) _mm256_##name(__m256i(a), __m256i(b))
#elif defined(__x86_64__) && !defined(ONNXSHIFT_WIDE)
#include <emmintrin.h>
#define ONNXSHIFT_X86(name, a, b) _mm_##name(__m128i(a), __m128i(b))
#elif defined(__aarch64__) && !defined(ONNXSHIFT_WIDE)
#define ONNXSHIFT_NEON
// Each vector register's number, to encode an instruction that Clang 14 will not assemble for plain Armv8.
__asm__(
    ".irp n,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31\n"
    ".set onnxshift_v\\n, \\n\n"
    ".endr");
#endif

ONNXSHIFT_TARGET_BEGIN

// Operands of the matrix product that hold several depths in 32 bits, and sum into an int32.
enum class TwoShorts : int32_t {};
// The left side's bytes are unsigned, less kByteShift, and the right side's are signed. Only some processors
// have this product: see `has_dot_product`. x86's older one of bytes would saturate.
enum class FourBytes : int32_t {};

#if defined(ONNXSHIFT_AVX512) || defined(ONNXSHIFT_AVX2) || defined(ONNXSHIFT_WIDE) || defined(ONNXSHIFT_NEON)
#define ONNXSHIFT_FOUR_BYTES
#endif
#if defined(ONNXSHIFT_NEON) || defined(ONNXSHIFT_WIDE)
constexpr int kByteShift = 128;  // Arm multiplies signed bytes by signed ones
#else
constexpr int kByteShift = 0;
#endif

template <class Words, class = std::enable_if_t<std::is_enum_v<Words>>>
ONNXSHIFT_INLINE Vec<int> load(const Words* from) {
  return load(reinterpret_cast<const int*>(from));
}

// a[2i] * b[2i] + a[2i + 1] * b[2i + 1]
ONNXSHIFT_INLINE Vec<int> pair_products(Vec<int16_t> a, Vec<int16_t> b) {
#if defined(ONNXSHIFT_X86)
  return Vec<int>(ONNXSHIFT_X86(madd_epi16, a, b));
#elif defined(ONNXSHIFT_NEON)
  return vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b));
#else
  const auto low = [](Vec<int16_t> v) { return Vec<int>(Vec<unsigned>(v) << 16) >> 16; };
  return low(a) * low(b) + (Vec<int>(a) >> 16) * (Vec<int>(b) >> 16);
#endif
}

// The same for bytes, where each result fits.
ONNXSHIFT_INLINE Vec<int16_t> pair_products(Vec<uint8_t> a, Vec<int8_t> b) {
#if defined(ONNXSHIFT_AVX512) || defined(ONNXSHIFT_AVX2)
  return Vec<int16_t>(ONNXSHIFT_X86(maddubs_epi16, a, b));
#else
  using Shorts = Vec<int16_t>;
  const Vec<uint16_t> pairs = Vec<uint16_t>(a);
  return Shorts(pairs & 255) * (Shorts(Vec<uint16_t>(b) << 8) >> 8) + Shorts(pairs >> 8) * (Shorts(b) >> 8);
#endif
}

ONNXSHIFT_INLINE void multiply_add(Vec<int>& sum, TwoShorts a, Vec<int> b) {
  sum += pair_products(Vec<int16_t>(splat(int(a))), Vec<int16_t>(b));
#if defined(ONNXSHIFT_X86)
  __asm__("" : "+v"(sum));  // or a tile's products all come first, and spill
#endif
}

// In assembly, so that no variant of the kernels is compiled for these instructions alone.
ONNXSHIFT_INLINE void multiply_add(Vec<int>& sum, FourBytes a, Vec<int> b) {
  const Vec<int> left = splat(int(a));
#if defined(ONNXSHIFT_AVX512)
  __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(left), "v"(b));
#elif defined(ONNXSHIFT_AVX2)
  __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(left), "x"(b));
#elif defined(ONNXSHIFT_NEON)
  __asm__(".inst 0x4e809400 + onnxshift_%0 + (onnxshift_%1 << 5) + (onnxshift_%2 << 16)"  // sdot
          : "+w"(sum)
          : "w"(left), "w"(b));
#else
  const auto byte = [](Vec<int> v, int index) { return Vec<int>(Vec<unsigned>(v) << 8 * index) >> 24; };
  for (int index = 0; index < 4; ++index) sum += byte(left, index) * byte(b, index);
#endif
}

// (a * b + 2^14) >> 15, where the result fits.
ONNXSHIFT_INLINE Vec<int16_t> rounded_product(Vec<int16_t> a, Vec<int16_t> b) {
#if defined(ONNXSHIFT_AVX512) || defined(ONNXSHIFT_AVX2)
  return Vec<int16_t>(ONNXSHIFT_X86(mulhrs_epi16, a, b));
#elif defined(ONNXSHIFT_X86)
  const Vec<uint16_t> high = Vec<uint16_t>(ONNXSHIFT_X86(mulhi_epi16, a, b));
  return Vec<int16_t>(high + high + (((Vec<uint16_t>(a) * Vec<uint16_t>(b) >> 14) + 1) >> 1));
#elif defined(ONNXSHIFT_NEON)
  return vqrdmulhq_s16(a, b);
#else
  using Wide = Vec<int, 2 * kVectorBytes>;
  const Wide product = __builtin_convertvector(a, Wide) * __builtin_convertvector(b, Wide);
  return __builtin_convertvector((product + (1 << 14)) >> 15, Vec<int16_t>);
#endif
}

// In each 16 bytes, the eight values of `a` and then those of `b`, saturated.
ONNXSHIFT_INLINE Vec<uint8_t> saturate(Vec<int16_t> a, Vec<int16_t> b) {
#if defined(ONNXSHIFT_X86)
  return Vec<uint8_t>(ONNXSHIFT_X86(packus_epi16, a, b));
#elif defined(ONNXSHIFT_NEON)
  return vqmovun_high_s16(vqmovun_s16(a), b);
#else
  Vec<uint8_t> bytes{};
  for (int i = 0; i < kVectorBytes; ++i)
    bytes[i] = std::clamp<int>((i & 8 ? b : a)[i / 16 * 8 + i % 8], 0, 255);
  return bytes;
#endif
}

// Puts in order the lanes of a vector whose each 16 bytes hold a lane from each of `Sources` vectors.
template <int Sources>
struct Unpacked {
  static constexpr int source(int lane) {
    return lane % (kVectorBytes / 16) * Sources + lane / (kVectorBytes / 16);
  }
};

// In each 16 bytes, the low (0) or high (1) halves of `a` and `b`, interleaved.
template <int High>
ONNXSHIFT_INLINE Vec<uint8_t> zip(Vec<uint8_t> a, Vec<uint8_t> b) {
#if defined(ONNXSHIFT_X86)
  return Vec<uint8_t>(High ? ONNXSHIFT_X86(unpackhi_epi8, a, b) : ONNXSHIFT_X86(unpacklo_epi8, a, b));
#elif defined(ONNXSHIFT_NEON)
  return High ? vzip2q_u8(a, b) : vzip1q_u8(a, b);
#else
  Vec<uint8_t> bytes{};
  for (int i = 0; i < kVectorBytes; ++i) bytes[i] = (i & 1 ? b : a)[i / 16 * 16 + High * 8 + i % 16 / 2];
  return bytes;
#endif
}

// Eight bytes from each place, interleaved.
ONNXSHIFT_INLINE Vec<uint8_t, 16> load_zipped(const uint8_t* first, const uint8_t* second) {
  using Bytes = Vec<uint8_t, 16>;
  const Bytes a = Bytes(Vec<uint64_t, 16>{uint64_t(load<8>(first))}),
              b = Bytes(Vec<uint64_t, 16>{uint64_t(load<8>(second))});
#ifdef __clang__
  return __builtin_shufflevector(a, b, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
#else
  return __builtin_shuffle(a, b, Bytes{0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23});
#endif
}

// A vector of runs of `Bytes` each, from address(0), address(1) and so on.
template <int Bytes, class Address>
ONNXSHIFT_INLINE Vec<uint8_t> load_runs(Address&& address) {
  if constexpr (Bytes == kVectorBytes) {
    return load(address(0));
  } else {
#if defined(ONNXSHIFT_AVX512) || defined(ONNXSHIFT_AVX2)
    const auto quarter = [&](int i) ONNXSHIFT_LAMBDA {
      if constexpr (Bytes == 16) return __m128i(load<16>(address(i)));
      const auto half = [&](int at) ONNXSHIFT_LAMBDA { return (long long)(load<8>(address(at))); };
      return __m128i{half(2 * i), half(2 * i + 1)};
    };
#endif
#if defined(ONNXSHIFT_AVX512)
    if constexpr (Bytes == 32) {
      const __m512i first = _mm512_castsi256_si512(__m256i(load<32>(address(0))));
      return Vec<uint8_t>(_mm512_maskz_inserti64x4(0xff, first, __m256i(load<32>(address(1))), 1));
    } else {
      __m512i runs = _mm512_castsi128_si512(quarter(0));
      unroll<3>([&](auto i) ONNXSHIFT_LAMBDA {
        runs = _mm512_mask_broadcast_i32x4(runs, 0xf0 << 4 * i, quarter(i + 1));
      });
      return Vec<uint8_t>(runs);
    }
#elif defined(ONNXSHIFT_AVX2)
    return Vec<uint8_t>(_mm256_set_m128i(quarter(1), quarter(0)));
#else
    Vec<uint64_t> runs{};
    unroll<kLanes<uint64_t>>([&](auto i) ONNXSHIFT_LAMBDA {
      runs[int(i)] = uint64_t(load<8>(address(i * 8 / Bytes) + i * 8 % Bytes));
    });
    return Vec<uint8_t>(runs);
#endif
  }
}

// One byte to each lane.
ONNXSHIFT_INLINE Vec<int> load_bytes(const uint8_t* from) {
#if defined(ONNXSHIFT_AVX512)
  return Vec<int>(_mm512_maskz_cvtepu8_epi32(0xffff, __m128i(load<16>(from))));
#elif defined(ONNXSHIFT_AVX2)
  return Vec<int>(_mm256_cvtepu8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(from))));
#elif defined(ONNXSHIFT_X86) || defined(ONNXSHIFT_NEON)
  return Vec<int>(zip<0>(zip<0>(Vec<uint8_t>(Vec<int>{int(load<4>(from))}), Vec<uint8_t>{}), Vec<uint8_t>{}));
#else
  return __builtin_convertvector(load<kLanes<int>>(from), Vec<int>);
#endif
}

// Stores up to `remaining` lanes, each from 0 to 255, as bytes with the bits of `flip` inverted.
ONNXSHIFT_INLINE void store_bytes(uint8_t* to, Vec<int> values, uint8_t flip, int64_t remaining) {
  using Bytes = Vec<uint8_t, kLanes<int>>;
#if defined(ONNXSHIFT_AVX512)
  const Bytes bytes = Bytes(_mm512_maskz_cvtepi32_epi8(0xffff, __m512i(values))) ^ flip;
#elif defined(ONNXSHIFT_AVX2)
  const __m128i shorts =
      _mm_packs_epi32(_mm256_castsi256_si128(__m256i(values)), _mm256_extracti128_si256(__m256i(values), 1));
  const Bytes bytes = Bytes((_mm_packus_epi16(shorts, shorts) ^ _mm_set1_epi8(flip))[0]);
#elif defined(ONNXSHIFT_X86)
  const Vec<int16_t> shorts = Vec<int16_t>(ONNXSHIFT_X86(packs_epi32, values, values));
  const Bytes bytes = Bytes(Vec<int>(saturate(shorts, shorts) ^ flip)[0]);
#else
  const Bytes bytes = __builtin_convertvector(values, Bytes) ^ flip;
#endif
  if (__builtin_expect(remaining >= kLanes<int>, 1)) return store(to, bytes);
  uint8_t lanes[kLanes<int>];
  store(lanes, bytes);
  copy_few<kLanes<int> / 2>(to, lanes, int(remaining));
}

// Four vectors of values from 0 to 255, as one of bytes.
ONNXSHIFT_INLINE Vec<uint8_t> low_bytes(const Vec<int> (&values)[4]) {
#if defined(ONNXSHIFT_X86)
  const Vec<int> runs = Vec<int>(saturate(Vec<int16_t>(ONNXSHIFT_X86(packs_epi32, values[0], values[1])),
                                          Vec<int16_t>(ONNXSHIFT_X86(packs_epi32, values[2], values[3]))));
  return Vec<uint8_t>(shuffle<Unpacked<4>, int>(runs, runs));
#else
  uint8_t bytes[kVectorBytes];
  unroll<4>([&](auto v)
                ONNXSHIFT_LAMBDA { store_bytes(bytes + v * kLanes<int>, values[v], 0, kLanes<int>); });
  return load(bytes);
#endif
}

// To the nearest integer, which must fit; ties go to the even one.
ONNXSHIFT_INLINE Vec<int> nearest(Vec<float> values) {
#if defined(ONNXSHIFT_AVX512)
  return Vec<int>(_mm512_maskz_cvtps_epi32(0xffff, values));
#elif defined(ONNXSHIFT_AVX2)
  return Vec<int>(_mm256_cvtps_epi32(values));
#elif defined(ONNXSHIFT_X86)
  return Vec<int>(_mm_cvtps_epi32(values));
#elif defined(ONNXSHIFT_NEON)
  return vcvtnq_s32_f32(values);
#else
  Vec<int> whole{};
  for (int i = 0; i < kLanes<int>; ++i) whole[i] = int(std::lrint(values[i]));
  return whole;
#endif
}

// min(max(values, low), high), where a NaN gives `low`.
ONNXSHIFT_INLINE Vec<float> clamped(Vec<float> values, float low, float high) {
#if defined(ONNXSHIFT_AVX512)
  return _mm512_maskz_min_ps(0xffff, _mm512_maskz_max_ps(0xffff, values, splat(low)), splat(high));
#elif defined(ONNXSHIFT_AVX2)
  return _mm256_min_ps(_mm256_max_ps(values, splat(low)), splat(high));
#else
  values = values > low ? values : splat(low);
  return values < high ? values : splat(high);
#endif
}

ONNXSHIFT_TARGET_END
