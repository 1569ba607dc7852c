// float16 for the emulation. See machine.h.
#pragma once

#include "core/half.h"

struct __half {
  onnxshift::Half value;

  __half() = default;
  explicit __half(float wide) : value(onnxshift::to_half(wide)) {}
  explicit operator float() const { return onnxshift::widen(value); }
};

struct alignas(4) __half2 {
  __half x, y;
};

inline float __low2float(__half2 pair) { return float(pair.x); }
inline float __high2float(__half2 pair) { return float(pair.y); }
inline __half2 __floats2half2_rn(float low, float high) { return {__half(low), __half(high)}; }
