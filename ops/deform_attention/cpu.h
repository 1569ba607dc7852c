// DeformAttention on the CPU.
#pragma once

#include "core/op.h"
#include "deform_attention/problem.h"

ONNXSHIFT_TARGET_BEGIN

class AttentionKernel final : public Kernel {
 public:
  explicit AttentionKernel(const Attributes& attributes) : attributes_(attributes) {}
  void run(const Inputs& inputs, Runtime& runtime) override;

 private:
  AttentionAttributes attributes_;
};

ONNXSHIFT_TARGET_END
