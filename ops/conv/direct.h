// A 3x3 convolution that reads its input and its filters in place, and skips the taps in the padding.
#pragma once

#include "conv/convolution.h"
#include "core/op.h"

ONNXSHIFT_TARGET_BEGIN

// The filters' block is whole vectors, and their block of channels is 1 or the input's.
void convolve_directly(const Convolution3x3& conv, Runtime& runtime);

ONNXSHIFT_TARGET_END
