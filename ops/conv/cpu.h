// ConvBlurPool, and the 3x3 convolution under it, on the CPU.
#pragma once

#include "conv/problem.h"
#include "conv/winograd.h"
#include "deform_conv/cpu.h"

ONNXSHIFT_TARGET_BEGIN

// Runs the convolutions of one node: by Winograd where that pays and the values allow, and else directly.
class Conv3x3Runner {
 public:
  // `addend` is null, or is like `y` and is added before the activation. Where the output layout has blocks
  // of whole vectors, it may hold more channels than there are filters.
  void run(const DeformProblem& problem, const float* addend, void* y, Runtime& runtime);

 private:
  bool run_winograd(DeformProblem problem, const float* addend, float* y, Runtime& runtime);

  WeightCache<Winograd> winograd_;
  DeformRunner direct_;
};

// Inputs X, W, B and an addend, in float32.
class Conv3x3Kernel final : public Kernel {
 public:
  explicit Conv3x3Kernel(const Attributes& attributes) : attributes_(attributes) {}
  void run(const Inputs& inputs, Runtime& runtime) override;

 private:
  Conv3x3Attributes attributes_;
  Conv3x3Runner runner_;
};

class ConvBlurKernel final : public Kernel {
 public:
  explicit ConvBlurKernel(const Attributes& attributes) : attributes_(attributes) {}
  void run(const Inputs& inputs, Runtime& runtime) override;

 private:
  ConvBlurAttributes attributes_;
  Conv3x3Runner runner_;
};

ONNXSHIFT_TARGET_END
