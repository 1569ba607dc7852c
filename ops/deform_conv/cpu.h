// DeformConv on the CPU: a matrix product whose samples are made a cache-sized panel at a time.
#pragma once

#include "core/op.h"
#include "core/weight_cache.h"
#include "deform_conv/plan.h"

ONNXSHIFT_TARGET_BEGIN

// Runs the problems of one node, and keeps its packed weights.
class DeformRunner {
 public:
  void run(const DeformProblem& problem, void* y, Runtime& runtime);

 private:
  WeightCache<Plan> plan_;
};

class DeformKernel final : public Kernel {
 public:
  explicit DeformKernel(const Attributes& attributes) : attributes_(attributes) {}

  void run(const Inputs& inputs, Runtime& runtime) override {
    const DeformProblem problem = attributes_.problem(inputs);
    runner_.run(problem, runtime.allocate_output(attributes_.output_shape(inputs)), runtime);
  }

 private:
  DeformAttributes attributes_;
  DeformRunner runner_;
};

ONNXSHIFT_TARGET_END
