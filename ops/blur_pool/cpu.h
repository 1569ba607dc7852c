// BlurPool and MaxBlurPool on the CPU.
#pragma once

#include "blur_pool/setup.h"
#include "core/op.h"

ONNXSHIFT_TARGET_BEGIN

void run_blur(BlurProblem problem, void* y, Runtime& runtime);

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
