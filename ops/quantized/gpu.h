// The ops on 8-bit data, on a GPU. They give the CPU's integers, and keep a quantized model on the device.
#pragma once

#include "deform_conv/gpu.h"
#include "quantized/problem.h"

namespace onnxshift::gpu {

// Writes its samples as columns of whole float32 numbers, which DeformConv's kernels then multiply.
class QuantizedConvKernel final : public Kernel {
 public:
  QuantizedConvKernel(const Attributes& attributes, bool deformable) : attributes_(attributes, deformable) {}

  static std::vector<Trial> trials(bool deformable) {
    Trial trial{{{"pads", Shape(4, 1)}, {"x_zero_point", int64_t{64}}, {"y_scale", 1024.f}},
                {{{1, 5, 7, 64}}, {{24, 64, 3, 3}}, {{24}}}};
    if (deformable) trial.inputs.insert(trial.inputs.end(), {{{1, 5, 7, 18}}, {{24}}, {{1, 5, 7, 9}}});
    trial.attributes["sample_zero_point"] = trial.attributes["y_zero_point"] = int64_t{64};
    return {trial};
  }

  void load(const Inputs& constants, Runtime& runtime) override;
  void run(const Inputs& inputs, Runtime& runtime) override;

 private:
  QuantizedConvAttributes attributes_;
  std::optional<Scratch> memory_;
  std::optional<Tensor> weights_;  // as float32, where they are constant
  DeformRunner runner_;
};

class QuantizedBlurKernel final : public Kernel {
 public:
  QuantizedBlurKernel(const Attributes& attributes, bool with_max) : attributes_(attributes, with_max) {}

  static std::vector<Trial> trials(bool /*with_max*/) {
    return {{{{"kernel_shape", Shape{3, 3}}, {"y_scale", 512.f}, {"y_zero_point", int64_t{64}}},
             {{{2, 7, 9, 20}}, {{20, 1, 3, 3}}, {{20}}, {{20}}}}};
  }

  void run(const Inputs& inputs, Runtime& runtime) override;

 private:
  QuantizedBlurAttributes attributes_;
};

}  // namespace onnxshift::gpu
