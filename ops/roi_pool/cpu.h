// DeformRoIPool and DeformPSRoIPool on the CPU.
#pragma once

#include "core/op.h"
#include "roi_pool/problem.h"

ONNXSHIFT_TARGET_BEGIN

class RoiKernel final : public Kernel {
 public:
  RoiKernel(const Attributes& attributes, bool position_sensitive)
      : attributes_(attributes, position_sensitive) {}
  void run(const Inputs& inputs, Runtime& runtime) override;

 private:
  RoiAttributes attributes_;
};

ONNXSHIFT_TARGET_END
