// What this x86 processor and its operating system can run. __builtin_cpu_supports does not link everywhere.
#pragma once

#include <cpuid.h>

namespace onnxshift {

struct Processor {
  bool avx2 = false, avx512 = false;  // each with all the features that core/target.h names
};

inline Processor this_processor() {
  const auto has = [](unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; };
  unsigned basic, extended, saved, unused;
  if (!__get_cpuid(1, &unused, &unused, &basic, &unused) || !has(basic, bit_OSXSAVE)) return {};
  if (!__get_cpuid_count(7, 0, &unused, &extended, &unused, &unused)) return {};
  // The registers that the system saves between threads. Volatile, since it faults ahead of the tests above.
  __asm__ volatile("xgetbv" : "=a"(saved), "=d"(unused) : "c"(0));
  constexpr unsigned kYmm = 0x06, kZmm = 0xe0;
  const bool avx2 = has(saved, kYmm) && has(basic, bit_AVX | bit_FMA | bit_F16C) && has(extended, bit_AVX2);
  constexpr unsigned kAvx512 = bit_BMI2 | bit_AVX512F | bit_AVX512VL | bit_AVX512BW | bit_AVX512DQ;
  return {avx2, avx2 && has(saved, kZmm) && has(extended, kAvx512)};
}

}  // namespace onnxshift
