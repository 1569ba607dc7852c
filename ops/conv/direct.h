// A 3x3 convolution that reads its input and its filters in place, and skips the taps in the padding.
#pragma once

#include "conv/convolution.h"

ONNXSHIFT_TARGET_BEGIN

// A copy of some filters in blocks of one vector by `channel_block` channels, padded with zeros.
struct BlockedFilters {
  BlockedFilters(const Filters& source, int64_t channel_block, Runtime& runtime);

  Filters filters;
  AlignedArray<float> storage;
};

// The filters' block is whole vectors, and their block of channels is the input's.
void convolve_directly(const Convolution3x3& conv, Runtime& runtime);

ONNXSHIFT_TARGET_END
