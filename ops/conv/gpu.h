// Conv3x3 and ConvBlurPool on a GPU: DeformConv's kernels with no offset, then the blur.
#pragma once

#include "blur_pool/gpu.h"
#include "conv/problem.h"
#include "deform_conv/gpu.h"

namespace onnxshift::gpu {

class Conv3x3Kernel final : public Kernel {
 public:
  explicit Conv3x3Kernel(const Attributes& attributes) : attributes_(attributes) {}

  static std::vector<Trial> trials() {
    return {{{{"transpose_output", int64_t{1}}, {"activation", "relu"}},
             {{{1, 16, 5, 7}}, {{24, 16, 3, 3}}, {{24}}, {{1, 5, 7, 24}}}}};
  }

  void load(const Inputs& constants, Runtime& runtime) override {
    runner_.load(problem_of_weights(attributes_.conv, constants[1]), runtime);
  }

  void run(const Inputs& inputs, Runtime& runtime) override {
    const DeformProblem problem = attributes_.problem(inputs);
    runner_.run(problem, runtime.allocate_output(attributes_.output_shape(inputs)), runtime);
  }

 private:
  Conv3x3Attributes attributes_;
  DeformRunner runner_;
};

class ConvBlurKernel final : public Kernel {
 public:
  explicit ConvBlurKernel(const Attributes& attributes) : attributes_(attributes) {}

  static std::vector<Trial> trials() {
    return {{{{"kernel_shape", Shape{3, 3}}, {"activation", "relu"}},
             {{{1, 16, 7, 9}}, {{40, 16, 3, 3}}, {{40}}}}};
  }

  void load(const Inputs& constants, Runtime& runtime) override {
    runner_.load(problem_of_weights(attributes_.first.conv, constants[1]), runtime);
  }

  void run(const Inputs& inputs, Runtime& runtime) override {
    const DeformProblem conv = attributes_.first.problem(inputs);
    const ImageShape middle = attributes_.middle(inputs);
    BlurProblem blur = attributes_.blur.geometry(middle, conv.dtype, conv.y_layout.block);
    void* y = runtime.allocate_output(attributes_.output_shape(inputs));
    Scratch scratch(runtime);
    void* convolved = scratch.take_bytes(checked_product(middle.dims(false)), size_of(conv.dtype));
    runner_.run(conv, convolved, runtime);
    blur.x = convolved;
    run_blur(blur, y, runtime);
  }

 private:
  ConvBlurAttributes attributes_;
  DeformRunner runner_;
};

}  // namespace onnxshift::gpu
