// The ops on 8-bit data: attributes and validation, for every target. Each has a float op's geometry.
//
// Kernels see int8 as uint8 with its top bit inverted, and so every zero point here is from 0 to 255.
#pragma once

#include "blur_pool/problem.h"
#include "deform_conv/problem.h"

namespace onnxshift {

constexpr int64_t kMaxDepth = 1 << 16;  // products in one sum: 255 * 128 of each still fit in 32 bits
constexpr int64_t kMaxQuantizedSide = 1 << 22;
constexpr int kPixelBits = 7, kPixel = 1 << kPixelBits;  // positions and corner weights count in these parts
constexpr int kGain = 256, kMaxGain = 127 * kGain;       // and a sample's gain in these

// The attributes <name>_scale and <name>_zero_point.
struct Quantization {
  Quantization() = default;
  Quantization(const Attributes& attributes, const std::string& name);
  int unsigned_zero_point(DType dtype) const;

  std::string name;
  float scale = 1;
  int zero_point = 0;
};

// From a channel's sum to its output: sum * factor + addend, then the activation, in steps of Y.
struct Rescaling {
  ONNXSHIFT_SHARED float factor(int64_t channel) const {
    return scale * w_scale[channel * w_scale_step] / y_scale;
  }
  ONNXSHIFT_SHARED float addend(int64_t channel) const { return bias ? bias[channel] / y_scale : 0; }

  float scale, y_scale;
  const float *w_scale, *bias;  // the bias may be null
  int w_scale_step;             // 0 where the channels share one
  Activation activation;        // for an 8-bit Y, its bounds are those of the type too
  int y_zero_point;
};

// Validated. `geometry` points to the inputs, but for its bias, and has no activation.
struct QuantizedConvProblem {
  int64_t samples() const { return geometry.offset_group * geometry.taps; }  // for each output pixel

  DeformProblem geometry;  // with no offset, the output is float32
  uint8_t flip;            // the bits that make X unsigned
  int x_zero_point, sample_zero_point;
  float gain;  // of a sample whose mask is 1
  Rescaling rescaling;
};

struct QuantizedConvAttributes {
  QuantizedConvAttributes(const Attributes& attributes, bool deformable);

  Shape output_shape(const Inputs& inputs) const { return geometry.output_shape(inputs); }
  QuantizedConvProblem problem(const Inputs& inputs) const;

  bool deformable;
  DeformAttributes geometry;
  Quantization x, sample, y;
};

struct QuantizedBlurProblem {
  ONNXSHIFT_SHARED int weight(int64_t channel, int tap) const {
    return weights[channel * weight_step + tap] -
           (w_zero_point ? w_zero_point[channel * zero_point_step] : 0);
  }

  BlurProblem geometry;  // its taps are not used
  uint8_t flip;
  int x_zero_point;
  const int8_t *weights, *w_zero_point;  // the second may be null
  int weight_step, zero_point_step;      // 0 where the channels share one
  Rescaling rescaling;
};

struct QuantizedBlurAttributes {
  QuantizedBlurAttributes(const Attributes& attributes, bool with_max);

  Shape output_shape(const Inputs& inputs) const { return geometry.output_shape(inputs); }
  QuantizedBlurProblem problem(const Inputs& inputs) const;

  BlurAttributes geometry;
  Quantization x, y;
};

}  // namespace onnxshift
