#include "quantized/problem.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace onnxshift {
namespace {

uint8_t flip_of(DType dtype) { return dtype == DType::kInt8 ? 128 : 0; }

void require_image(const Tensor& x) {
  require(x.shape.size() == 4, "input 'X' must have a batch, a height, a width and channels, got shape ",
          x.shape);
  require(std::max(x.shape[1], x.shape[2]) <= kMaxQuantizedSide,
          "input 'X' must have a height and width of at most ", kMaxQuantizedSide, ", got shape ", x.shape);
}

void require_numbers(const Attributes& attributes) {
  for (const char* name : {"alpha", "beta"})
    require(!std::isnan(attributes.real(name, 0)), "attribute '", name, "' must be a number, got NaN");
}

// For a float32 output.
Rescaling rescaling_of(float scale, const Tensor& w_scale, int64_t scales, const Tensor& bias,
                       int64_t channels, const Activation& activation) {
  return {scale,
          1,
          static_cast<const float*>(required_data(w_scale, "w_scale", {scales})),
          static_cast<const float*>(optional_data(bias, "B", {channels})),
          scales > 1,
          activation,
          0};
}

void round_to(const Quantization& y, DType dtype, Rescaling& rescaling) {
  const int zero_point = rescaling.y_zero_point = y.unsigned_zero_point(dtype);
  rescaling.y_scale = y.scale;
  for (float* bound : {&rescaling.activation.low, &rescaling.activation.high})
    *bound = std::clamp<float>(*bound / y.scale, -zero_point, 255 - zero_point);
}

}  // namespace

Quantization::Quantization(const Attributes& attributes, const std::string& tensor)
    : name(tensor),
      scale(attributes.real((name + "_scale").c_str(), 1)),
      zero_point(int(attributes.integer((name + "_zero_point").c_str(), 0, -128, 255))) {
  require(scale > 0 && std::isfinite(scale), "attribute '", name, "_scale' must be positive and finite, got ",
          scale);
}

int Quantization::unsigned_zero_point(DType dtype) const {
  const int shift = flip_of(dtype);
  require(zero_point + shift >= 0 && zero_point + shift <= 255, "attribute '", name,
          "_zero_point' must be from ", -shift, " to ", 255 - shift, " for ", name_of(dtype), ", got ",
          zero_point);
  return zero_point + shift;
}

QuantizedConvAttributes::QuantizedConvAttributes(const Attributes& attributes, bool is_deformable)
    : deformable(is_deformable),
      geometry(attributes),
      x(attributes, "x"),
      sample(deformable ? Quantization(attributes, "sample") : x),
      y(deformable ? Quantization(attributes, "y") : Quantization()) {
  require_numbers(attributes);
  geometry.conv.channels_last = geometry.conv.output_channels_last = true;
}

QuantizedConvProblem QuantizedConvAttributes::problem(const Inputs& inputs) const {
  const Tensor &image = inputs[0], &weights = inputs[1];
  require_image(image);
  QuantizedConvProblem problem{};
  DeformProblem& shape = problem.geometry;
  shape = deformable ? geometry.problem({image, weights, inputs[3], {}, inputs[5]})
                     : geometry.conv.problem(image, weights, {});
  shape.activation = {};
  require(weights.shape[1] * shape.taps <= kMaxDepth, "input 'W' must have at most ", kMaxDepth,
          " weights a filter, got shape ", weights.shape);
  require(shape.offset_group * (image.shape[1] + 4) * (image.shape[2] + 4) <= std::numeric_limits<int>::max(),
          "input 'X' must have fewer than 2^31 pixels in all offset groups, got shape ", image.shape);
  problem.flip = flip_of(image.dtype);
  problem.x_zero_point = x.unsigned_zero_point(image.dtype);
  problem.sample_zero_point = sample.unsigned_zero_point(image.dtype);
  problem.gain = x.scale / sample.scale * kGain;
  problem.rescaling = rescaling_of(sample.scale, inputs[2], shape.filters, inputs[deformable ? 4 : 3],
                                   shape.filters, geometry.conv.activation);
  if (deformable) round_to(y, image.dtype, problem.rescaling);
  return problem;
}

QuantizedBlurAttributes::QuantizedBlurAttributes(const Attributes& attributes, bool with_max)
    : geometry(attributes, with_max), x(attributes, "x"), y(attributes, "y") {
  require(geometry.kernel_shape.size() == 2, "attribute 'kernel_shape' must have 2 values, got ",
          geometry.kernel_shape);
  require_numbers(attributes);
  geometry.channels_last = true;
}

QuantizedBlurProblem QuantizedBlurAttributes::problem(const Inputs& inputs) const {
  const Tensor &image = inputs[0], &weights = inputs[1], &w_scale = inputs[2], &w_zero_point = inputs[4];
  require_image(image);
  QuantizedBlurProblem problem{};
  problem.geometry = geometry.problem({image, {}, {}});
  problem.geometry.activation = {};
  problem.flip = flip_of(image.dtype);
  problem.x_zero_point = x.unsigned_zero_point(image.dtype);
  const int64_t channels = image.shape[3], height = geometry.kernel_shape[0],
                width = geometry.kernel_shape[1];
  const auto count = [&](const Tensor& tensor) {
    return !tensor.shape.empty() && tensor.shape[0] == 1 ? 1 : channels;
  };
  problem.weights =
      static_cast<const int8_t*>(required_data(weights, "W", {count(weights), 1, height, width}));
  problem.weight_step = count(weights) > 1 ? int(height * width) : 0;
  problem.w_zero_point =
      static_cast<const int8_t*>(optional_data(w_zero_point, "w_zero_point", {count(w_zero_point)}));
  problem.zero_point_step = problem.w_zero_point && count(w_zero_point) > 1;
  problem.rescaling =
      rescaling_of(x.scale, w_scale, count(w_scale), inputs[3], channels, geometry.activation);
  round_to(y, image.dtype, problem.rescaling);
  return problem;
}

}  // namespace onnxshift
