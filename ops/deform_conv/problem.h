// DeformConv: attributes and validation, for every target.
#pragma once

#include "core/activation.h"
#include "core/attributes.h"
#include "core/tensor.h"

namespace onnxshift {

struct DeformAxis {
  int size = 1, kernel = 1, stride = 1, pad = 0, dilation = 1, output = 1;
};

// Validated. An input of lower rank has leading axes of size 1, which take no offset.
struct DeformProblem {
  DType dtype;
  int rank;
  DeformAxis axes[kMaxRank];
  int64_t batch, channels, filters, group, offset_group;
  int taps;
  float offset_scale;
  bool xy_order;
  Activation activation;
  Layout x_layout, offset_layout, mask_layout, y_layout;
  // A null offset makes this a plain convolution, which reads one pixel a tap. Bias and mask may be null.
  const void *x, *weights, *offset, *bias, *mask;
  bool constant_weights;
  // Unless this is 0, the offset tensor holds the mask too, as logits that begin at this channel.
  int64_t mask_logits_at;
  const void* addend;  // Conv3x3 only: null, or like the output, and added before the activation
};

// The attributes that DeformConv shares with a plain convolution.
struct ConvAttributes {
  // Reads the layouts and the activation.
  static ConvAttributes read(const Attributes& attributes);

  ImageShape output(const Tensor& x, const Tensor& weights) const;
  // A plain convolution.
  DeformProblem problem(const Tensor& x, const Tensor& weights, const Tensor& bias) const;

  std::vector<int64_t> strides, pads, dilations;  // empty for the default
  int64_t group = 1;
  bool channels_last = false, output_channels_last = false;
  int64_t x_block = 1, y_block = 1;
  Activation activation;

 private:
  std::vector<DeformAxis> axes(const ImageShape& input, const Shape& weights) const;
  void require_channels(int64_t channels, const Shape& weights) const;
};

struct DeformAttributes {
  explicit DeformAttributes(const Attributes& attributes);

  Shape output_shape(const Inputs& inputs) const;
  DeformProblem problem(const Inputs& inputs) const;

  ConvAttributes conv;
  int64_t offset_group;
  float offset_scale;
  bool xy_order;
  int64_t offset_block;
  bool mask_in_offset;
};

}  // namespace onnxshift
