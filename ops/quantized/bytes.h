// What the CPU kernels on 8-bit data share: reading bytes, and turning sums into outputs.
#pragma once

#include "core/scratch.h"
#include "quantized/arithmetic.h"

ONNXSHIFT_TARGET_BEGIN

// Calls use(index, vector) for `count` bytes, made unsigned. The last vector may overlap the one before, or,
// if it is the only one, end in arbitrary bytes.
template <class Use>
ONNXSHIFT_INLINE void for_each_vector(const uint8_t* from, int64_t count, uint8_t flip, Use&& use) {
  if (count < kVectorBytes) {
#ifdef ONNXSHIFT_AVX512
    return use(0, Vec<uint8_t>(_mm512_maskz_loadu_epi8((uint64_t{1} << count) - 1, from)) ^ flip);
#else
    uint8_t few[kVectorBytes] = {};
    copy_few<kVectorBytes / 2>(few, from, int(count));
    return use(0, load(few) ^ flip);
#endif
  }
  const int64_t last = count - kVectorBytes;
  for (int64_t i = 0; i < last; i += kVectorBytes) use(i, load(from + i) ^ flip);
  use(last, load(from + last) ^ flip);
}

// It may write up to a vector past the end.
ONNXSHIFT_INLINE void copy_unsigned(uint8_t* to, const uint8_t* from, int64_t count, uint8_t flip) {
  for_each_vector(from, count, flip,
                  [&](int64_t i, Vec<uint8_t> bytes) ONNXSHIFT_LAMBDA { store(to + i, bytes); });
}

// A Rescaling with its factors and addends worked out. A vector may begin at any channel.
struct ChannelScales {
  ChannelScales(const Rescaling& given, int64_t channels, Scratch& scratch) : rescaling(given) {
    const int64_t padded = channels + kLanes<float>;
    factors = scratch.take<float>(2 * padded);
    addends = factors + padded;
    const Rescaling local = given;  // which the stores below cannot change
    for (int64_t c = 0; c < channels; ++c) factors[c] = local.factor(c), addends[c] = local.addend(c);
    store(factors + channels, Vec<float>{});
    store(addends + channels, Vec<float>{});
  }

  ONNXSHIFT_INLINE Vec<float> steps(Vec<int> sums, int64_t channel) const {
    return convert<Vec<float>>(sums) * load(factors + channel) + load(addends + channel);
  }

  Rescaling rescaling;
  float *factors, *addends;
};

ONNXSHIFT_TARGET_END
