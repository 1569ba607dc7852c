// float16 as a storage type, with exact conversions for targets that have no instruction for them.
#pragma once

#include <cstdint>
#include <cstring>

namespace onnxshift {

struct Half {
  uint16_t bits;
};

template <class To, class From>
To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

constexpr uint32_t kExponentGap = (127 - 15) << 23;

inline float widen(Half half) {
  const uint32_t magnitude = half.bits & 0x7fffu, sign = uint32_t{half.bits & 0x8000u} << 16;
  const uint32_t normal = (magnitude << 13) + (magnitude >= 0x7c00 ? 2 * kExponentGap : kExponentGap);
  const uint32_t subnormal = bit_cast<uint32_t>(static_cast<float>(static_cast<int>(magnitude)) * 0x1p-24f);
  return bit_cast<float>(sign | (magnitude < 0x400 ? subnormal : normal));
}
inline float widen(float value) { return value; }
inline double widen(double value) { return value; }

// Rounds to nearest, ties to even.
inline Half to_half(float value) {
  const uint32_t bits = bit_cast<uint32_t>(value), magnitude = bits & 0x7fffffffu;
  // The spacing of floats next to 0.5 is that of subnormal halves, so the addition does the rounding.
  const uint32_t subnormal = bit_cast<uint32_t>(bit_cast<float>(magnitude) + 0.5f) & 0x7ff;
  const uint32_t normal = (magnitude - kExponentGap + 0xfff + (magnitude >> 13 & 1)) >> 13;
  const uint32_t finite = magnitude < 0x38800000 ? subnormal : normal;
  const uint32_t result = magnitude > 0x7f800000 ? 0x7e00 : magnitude >= 0x47800000 ? 0x7c00 : finite;
  return {static_cast<uint16_t>(result | (bits >> 16 & 0x8000))};
}

// The type that a kernel computes in, given the type that it stores.
template <class Stored>
using RealOf = decltype(widen(Stored{}));

}  // namespace onnxshift
