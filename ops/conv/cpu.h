// Conv3x3 and ConvBlurPool on the CPU.
#pragma once

#include "conv/direct.h"
#include "conv/problem.h"
#include "conv/winograd.h"
#include "deform_conv/cpu.h"

ONNXSHIFT_TARGET_BEGIN

// Runs the float32 convolutions of one node: by Winograd where that pays and the values allow, else directly.
class Conv3x3Runner {
 public:
  // Filters that arrive blocked have the output's block of filters and the input's block of channels: see
  // Filters.
  explicit Conv3x3Runner(bool arrives_blocked) : arrives_blocked_(arrives_blocked) {}

  // `addend` is null, or is like `y` and is added before the activation. Where the output layout has blocks
  // of whole vectors, it may hold more channels than there are filters.
  void run(const DeformProblem& problem, const float* addend, float* y, Runtime& runtime);

 private:
  bool run_winograd(Convolution3x3 conv, Runtime& runtime);
  void run_directly(Convolution3x3 conv, Runtime& runtime);

  const bool arrives_blocked_;
  WeightCache<Winograd> winograd_;
  WeightCache<BlockedFilters> blocked_;
};

class Conv3x3Kernel final : public Kernel {
 public:
  explicit Conv3x3Kernel(const Attributes& attributes) : attributes_(attributes) {}
  void run(const Inputs& inputs, Runtime& runtime) override;

 private:
  Conv3x3Attributes attributes_;
  Conv3x3Runner runner_{attributes_.has_blocked_filters()};
  DeformRunner other_types_;  // with no offsets, it is a plain convolution
};

class ConvBlurKernel final : public Kernel {
 public:
  explicit ConvBlurKernel(const Attributes& attributes) : attributes_(attributes) {}
  void run(const Inputs& inputs, Runtime& runtime) override;

 private:
  ConvBlurAttributes attributes_;
  Conv3x3Runner runner_{false};
  DeformRunner other_types_;
};

ONNXSHIFT_TARGET_END
