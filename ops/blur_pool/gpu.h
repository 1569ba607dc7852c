// BlurPool and MaxBlurPool on a GPU.
#pragma once

#include "blur_pool/problem.h"
#include "core/op.h"

namespace onnxshift::gpu {

void run_blur(const BlurProblem& problem, void* y, Runtime& runtime);

class BlurKernel final : public Kernel {
 public:
  BlurKernel(const Attributes& attributes, bool with_max) : attributes_(attributes, with_max) {}

  // The kernel for planes at each width, and that for pixels with and without packs. The NaN is for the max.
  static std::vector<Trial> trials(bool /*with_max*/) {
    const std::vector<double> corner = {0.5, NAN};
    const Trial::Input planes = {{2, 3, 13, 19}, corner};
    return {{{{"kernel_shape", Shape{3, 3}}}, {planes, {{3}}, {{3}}}},
            {{{"kernel_shape", Shape{4, 4}}}, {planes}},
            {{{"kernel_shape", Shape{7, 7}}}, {planes}},
            {{{"kernel_shape", Shape{3, 3}}, {"border", "wrap"}}, {planes}},
            {{{"kernel_shape", Shape{3, 3}}, {"channels_last", int64_t{1}}}, {{{1, 7, 9, 16}, corner}}}};
  }

  void run(const Inputs& inputs, Runtime& runtime) override {
    const BlurProblem problem = attributes_.problem(inputs);
    run_blur(problem, runtime.allocate_output(attributes_.output_shape(inputs)), runtime);
  }

 private:
  BlurAttributes attributes_;
};

}  // namespace onnxshift::gpu
