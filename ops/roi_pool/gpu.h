// DeformRoIPool and DeformPSRoIPool on a GPU.
#pragma once

#include "core/op.h"
#include "roi_pool/problem.h"

namespace onnxshift::gpu {

class RoiKernel final : public Kernel {
 public:
  RoiKernel(const Attributes& attributes, bool sensitive) : attributes_(attributes, sensitive) {}
  void run(const Inputs& inputs, Runtime& runtime) override;

 private:
  RoiAttributes attributes_;
};

}  // namespace onnxshift::gpu
