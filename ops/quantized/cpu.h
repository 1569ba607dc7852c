// The ops on 8-bit data, on the CPU.
#pragma once

#include "core/op.h"
#include "core/weight_cache.h"
#include "quantized/problem.h"

ONNXSHIFT_TARGET_BEGIN

struct IntegerPlan;

// QuantizedDeformConv and QuantizedConvToFloat.
class QuantizedConvKernel final : public Kernel {
 public:
  QuantizedConvKernel(const Attributes& attributes, bool deformable);
  void run(const Inputs& inputs, Runtime& runtime) override;

 private:
  QuantizedConvAttributes attributes_;
  bool dot_product_;
  WeightCache<IntegerPlan> plan_;
};

class QuantizedBlurKernel final : public Kernel {
 public:
  QuantizedBlurKernel(const Attributes& attributes, bool with_max) : attributes_(attributes, with_max) {}
  void run(const Inputs& inputs, Runtime& runtime) override;

 private:
  QuantizedBlurAttributes attributes_;
};

ONNXSHIFT_TARGET_END
