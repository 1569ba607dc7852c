// A 3x3 convolution at stride 1 by Winograd's F(4x4, 3x3), which needs a quarter of the multiplies.
#pragma once

#include "core/scratch.h"
#include "deform_conv/problem.h"

ONNXSHIFT_TARGET_BEGIN

class Winograd {
 public:
  // Whether it beats the direct convolution.
  static bool pays(const DeformProblem& problem);

  Winograd(const DeformProblem& problem, Runtime& runtime);

  // The problem is float32, and both of its layouts have blocks of whole vectors, so they may hold more
  // channels than it does. `addend` is null, or is like `y` and is added before the activation.
  // A value that is not finite spreads across its whole tile. Then this returns false, and `y` is not valid.
  bool run(const DeformProblem& problem, const float* addend, float* y, Runtime& runtime) const;

 private:
  AlignedArray<float> weights_;  // [strip of filters][point][channel][filter]
};

ONNXSHIFT_TARGET_END
