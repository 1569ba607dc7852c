// DeformRoIPool and DeformPSRoIPool on a GPU.
#pragma once

#include "core/op.h"
#include "roi_pool/problem.h"

namespace onnxshift::gpu {

class RoiKernel final : public Kernel {
 public:
  RoiKernel(const Attributes& attributes, bool sensitive) : attributes_(attributes, sensitive) {}

  static std::vector<Trial> trials(bool /*sensitive*/) {
    return {{{{"pooled_shape", Shape{2, 2}}, {"sampling_ratio", int64_t{2}}, {"offset_scale", 0.125f}},
             {{{2, 20, 9, 11}}, {{2, 5}, {0, 1, 2, 8, 7, 1, 3, 1, 9, 6}}, {{2, 2, 2, 2}}}}};
  }

  void run(const Inputs& inputs, Runtime& runtime) override;

 private:
  RoiAttributes attributes_;
};

}  // namespace onnxshift::gpu
