// Whether the product of FourBytes may run here. ONNXSHIFT_DOT_PRODUCT=0 says no on any processor.
#pragma once

#include <cstdlib>
#include <string_view>

#include "simd/integer.h"

#if defined(ONNXSHIFT_AVX512) || defined(ONNXSHIFT_AVX2)
#include <cpuid.h>
#elif defined(ONNXSHIFT_NEON) && defined(__linux__)
#include <sys/auxv.h>
#endif

ONNXSHIFT_TARGET_BEGIN

inline bool processor_has_dot_product() {
#if defined(ONNXSHIFT_AVX512) || defined(ONNXSHIFT_AVX2)
  unsigned last_leaf, ecx, eax = 0, unused;
  __cpuid_count(7, 0, last_leaf, unused, ecx, unused);
  if (last_leaf >= 1) __cpuid_count(7, 1, eax, unused, unused, unused);
  constexpr unsigned kAvx512Vnni = 1 << 11, kAvxVnni = 1 << 4;
  return kVectorBytes == 64 ? ecx & kAvx512Vnni : eax & kAvxVnni;
#elif defined(ONNXSHIFT_WIDE) || defined(__ARM_FEATURE_DOTPROD)
  return true;
#elif defined(ONNXSHIFT_NEON) && defined(__linux__)
  constexpr unsigned long kAsimdDot = 1 << 20;
  return getauxval(AT_HWCAP) & kAsimdDot;
#elif defined(ONNXSHIFT_NEON) && defined(__APPLE__)
  return true;  // every Arm Mac has it
#else
  return false;
#endif
}

inline bool has_dot_product() {
  static const bool present = processor_has_dot_product();  // cpuid is slow in a virtual machine
  const char* setting = std::getenv("ONNXSHIFT_DOT_PRODUCT");
  return present && !(setting && std::string_view(setting) == "0");
}

ONNXSHIFT_TARGET_END
