#include "core/weight_cache.h"

#include <cstring>

namespace onnxshift {
namespace {

// One to one in each argument, so a single changed word always changes the hash.
uint64_t mix(uint64_t state, uint64_t word) {
  constexpr uint64_t kOdd = 0x9e3779b97f4a7c15;  // 2^64 over the golden ratio
  state = (state ^ word) * kOdd;
  state = (state ^ state >> 32) * kOdd;
  return state ^ state >> 29;
}

}  // namespace

uint64_t fingerprint(const void* data, int64_t bytes) {
  constexpr int kChains = 8;  // hide the multiply's latency
  uint64_t states[kChains] = {}, words[kChains];
  const auto absorb = [&](const char* from, size_t count) {
    std::memset(words, 0, sizeof words);
    std::memcpy(words, from, count);
    for (int chain = 0; chain < kChains; ++chain) states[chain] = mix(states[chain], words[chain]);
  };
  const char *from = static_cast<const char*>(data), *const end = from + bytes;
  for (; size_t(end - from) > sizeof words; from += sizeof words) absorb(from, sizeof words);
  absorb(from, end - from);
  uint64_t result = bytes;
  for (uint64_t state : states) result = mix(result, state);
  return result;
}

}  // namespace onnxshift
