#include "simd/isa.h"

#include <cstdlib>
#include <string>

#ifdef __x86_64__
#include "simd/processor.h"
#endif

#define ONNXSHIFT_DECLARE(isa) \
  namespace onnxshift::isa {   \
  std::vector<Op> ops();       \
  }
ONNXSHIFT_DECLARE(baseline)
ONNXSHIFT_DECLARE(wide)
ONNXSHIFT_DECLARE(avx2)
ONNXSHIFT_DECLARE(avx512)

namespace onnxshift {

// CMake defines ONNXSHIFT_HAS_<ISA> for each variant that it compiles.
std::vector<Isa> available_isas() {
  std::vector<Isa> isas;
#ifdef ONNXSHIFT_HAS_WIDE
  isas.push_back({"wide", wide::ops});
#endif
#if defined(ONNXSHIFT_HAS_BASELINE) && defined(__aarch64__)
  isas.push_back({"neon", baseline::ops});  // every 64-bit Arm processor has it
#elif defined(ONNXSHIFT_HAS_BASELINE)
  isas.push_back({"baseline", baseline::ops});
#endif
#ifdef ONNXSHIFT_HAS_AVX2
  if (this_processor().avx2) isas.push_back({"avx2", avx2::ops});
#endif
#ifdef ONNXSHIFT_HAS_AVX512
  if (this_processor().avx512) isas.push_back({"avx512", avx512::ops});
#endif
  return isas;
}

Isa chosen_isa() {
  const std::vector<Isa> isas = available_isas();
  require(!isas.empty(), "this build has no kernels for this processor");
  const char* forced = std::getenv("ONNXSHIFT_ISA");
  if (!forced || !*forced) return isas.back();
  std::string names;
  for (const Isa& isa : isas) {
    if (isa.name == std::string(forced)) return isa;
    names += (names.empty() ? "" : ", ") + std::string(isa.name);
  }
  fail("ONNXSHIFT_ISA must be one of ", names, " on this machine, got '", forced, "'");
}

}  // namespace onnxshift
