// A 3x3 convolution by Winograd's F(2x2, 3x3), which needs 4 multiplies an output in place of 9.
//
// Each output is built from its own window alone. In larger forms the pixels outside it cancel only up to
// rounding, so that exact zeros are lost and a huge value reaches outputs that never read it.
#pragma once

#include "conv/convolution.h"
#include "core/scratch.h"

ONNXSHIFT_TARGET_BEGIN

class Winograd {
 public:
  // Whether it beats the direct convolution.
  static bool pays(const Convolution3x3& conv);

  Winograd(const Filters& filters, Runtime& runtime);

  // False for masked filters: a pixel under a tap of zero would still leave its rounding error in the sum.
  bool suits_filters() const { return weights_.data(); }

  // The blocks of the input are whole vectors. Returns false, and `y` is not valid, if a sum is not finite:
  // the differences that it takes turn an infinity into NaN, and may overflow where the true sum does not.
  bool run(const Convolution3x3& conv, Runtime& runtime) const;

 private:
  AlignedArray<float> weights_;  // [strip of filters][point][channel][filter]
};

ONNXSHIFT_TARGET_END
