// BlurPool and MaxBlurPool on the CPU.
#pragma once

#include "blur_pool/setup.h"
#include "core/op.h"

ONNXSHIFT_TARGET_BEGIN

inline void run_blur(const BlurProblem& problem, void* y, Runtime& runtime) {
  if (problem.batch > 0 && !blur_in_strips(problem, y, runtime)) blur_in_bands(problem, y, runtime);
}

class BlurKernel final : public Kernel {
 public:
  BlurKernel(const Attributes& attributes, bool with_max) : attributes_(attributes, with_max) {}

  void run(const Inputs& inputs, Runtime& runtime) override {
    const BlurProblem problem = attributes_.problem(inputs);
    run_blur(problem, runtime.allocate_output(attributes_.output_shape(inputs)), runtime);
  }

 private:
  BlurAttributes attributes_;
};

ONNXSHIFT_TARGET_END
