#include "deform_conv/problem.h"

#include <cmath>
#include <limits>

namespace onnxshift {

ConvAttributes ConvAttributes::read(const Attributes& attributes) {
  ConvAttributes conv;
  conv.channels_last = attributes.flag("channels_last");
  conv.output_channels_last = conv.channels_last != attributes.flag("transpose_output");
  conv.x_block = attributes.block("session_x_block");
  conv.y_block = attributes.block("session_y_block");
  conv.activation = Activation::read(attributes);
  return conv;
}

std::vector<DeformAxis> ConvAttributes::axes(const ImageShape& input, const Shape& weights) const {
  const size_t rank = input.spatial.size();
  require(weights.size() == rank + 2, "input 'W' must have ", rank + 2, " axes like 'X', got shape ",
          weights);
  const auto stride = sized(strides, "strides", rank, 1), pad = sized(pads, "pads", 2 * rank, 0),
             dilation = sized(dilations, "dilations", rank, 1);
  std::vector<DeformAxis> axes;
  for (size_t a = 0; a < rank; ++a) {
    const int64_t size = input.spatial[a], kernel = weights[2 + a];
    require(kernel != 0 && kernel <= kMaxKernel, "input 'W' must have kernel sizes from 1 to ", kMaxKernel,
            ", got shape ", weights);
    int64_t output = kUnknown;
    if (size != kUnknown && kernel != kUnknown) {
      const int64_t slack = size + pad[a] + pad[rank + a] - dilation[a] * (kernel - 1) - 1;
      require(slack >= 0, "input 'X' must have at least ", size - slack, " pixels on spatial axis ", a,
              " to fill the kernel with these pads, got ", size);
      output = slack / stride[a] + 1;
    }
    axes.push_back({int(size), int(kernel), int(stride[a]), int(pad[a]), int(dilation[a]), int(output)});
  }
  return axes;
}

ImageShape ConvAttributes::output(const Tensor& x, const Tensor& weights) const {
  const ImageShape input = ImageShape::of(x, "X", channels_last);
  Shape spatial;
  for (const DeformAxis& axis : axes(input, weights.shape)) spatial.push_back(axis.output);
  return {input.batch, weights.shape[0], spatial};
}

// The weights are part of the model, so it is the image that is wrong where the two disagree.
void ConvAttributes::require_channels(int64_t channels, const Shape& weights) const {
  require(weights[1] >= 1, "input 'W' must have at least 1 channel, got shape ", weights);
  const int64_t expected = checked_product({weights[1], group});
  if (channels == expected) return;
  require(x_block == 1, "input 'X' must have as many channels as 'W' has");  // both may be padded
  fail("input 'X' must have ", expected, " channels, as 'W' has",
       group > 1 ? " with group = " + to_text(group) : "", ", got ", channels);
}

DeformProblem ConvAttributes::problem(const Tensor& x, const Tensor& weights, const Tensor& bias) const {
  const ImageShape input = ImageShape::of(x, "X", channels_last), result = output(x, weights);
  require_channels(input.channels, weights.shape);
  require(result.channels >= 1 && result.channels <= kMaxExtent && result.channels % group == 0,
          "input 'W' must have a positive multiple of group = ", group, " filters, got shape ",
          weights.shape);

  DeformProblem problem{};
  problem.dtype = x.dtype;
  problem.rank = input.rank();
  problem.taps = 1;
  double bordered_pixels = 1;
  int index = kMaxRank - problem.rank;
  for (const DeformAxis& axis : axes(input, weights.shape)) {
    problem.axes[index++] = axis;
    problem.taps *= axis.kernel;
    bordered_pixels *= axis.size + 4;
  }
  require(bordered_pixels <= std::numeric_limits<int>::max(),
          "input 'X' must have fewer than 2^31 pixels in an image, with 4 more on each axis, got ",
          input.spatial);
  problem.batch = input.batch;
  problem.channels = input.channels;
  problem.filters = result.channels;
  problem.group = group;
  problem.offset_group = 1;
  problem.offset_scale = 1;
  problem.activation = activation;
  problem.x_layout = input.layout(channels_last, x_block);
  problem.y_layout = result.layout(output_channels_last, y_block);
  problem.x = x.data;
  problem.weights = weights.data;
  problem.bias = optional_data(bias, "B", {problem.filters});
  problem.constant_weights = weights.constant;
  return problem;
}

DeformAttributes::DeformAttributes(const Attributes& attributes)
    : conv(ConvAttributes::read(attributes)),
      offset_group(attributes.integer("offset_group", 1, 1, kMaxExtent)),
      offset_scale(attributes.real("offset_scale", 1)),
      xy_order(attributes.choice("offset_order", {"yx", "xy"}) == 1),
      offset_block(attributes.block("session_offset_block")),
      mask_in_offset(attributes.flag("mask_in_offset")) {
  require(std::isfinite(offset_scale), "attribute 'offset_scale' must be finite, got ", offset_scale);
  conv.strides = attributes.integers("strides", 1, kMaxStep);
  conv.pads = attributes.integers("pads", 0, kMaxStep);
  conv.dilations = attributes.integers("dilations", 1, kMaxStep);
  conv.group = attributes.integer("group", 1, 1, kMaxExtent);
}

Shape DeformAttributes::output_shape(const Inputs& inputs) const {
  return conv.output(inputs[0], inputs[1]).dims(conv.output_channels_last);
}

DeformProblem DeformAttributes::problem(const Inputs& inputs) const {
  DeformProblem problem = conv.problem(inputs[0], inputs[1], inputs[3]);
  require(problem.channels % offset_group == 0, "attribute 'offset_group' must divide the ", problem.channels,
          " channels of 'X', got ", offset_group);
  problem.offset_group = offset_group;
  problem.offset_scale = offset_scale;
  problem.xy_order = xy_order;

  ImageShape mask = conv.output(inputs[0], inputs[1]);
  mask.channels = offset_group * problem.taps;
  ImageShape offset = mask;
  offset.channels = round_up(mask.channels * (problem.rank + mask_in_offset), offset_block);
  const Shape shape = offset.dims(conv.channels_last);
  problem.offset = offset_block > 1 || mask_in_offset
                       ? padded_data(inputs[2], "offset", shape, conv.channels_last ? shape.size() - 1 : 1)
                       : required_data(inputs[2], "offset", shape);
  problem.offset_layout = offset.layout(conv.channels_last, offset_block);
  if (mask_in_offset) {
    require(inputs[4].absent(), "input 'mask' must be absent with mask_in_offset = 1, got shape ",
            inputs[4].shape);
    problem.mask = problem.offset;
    problem.mask_layout = problem.offset_layout;
    problem.mask_logits_at = mask.channels * problem.rank;
  } else {
    problem.mask = optional_data(inputs[4], "mask", mask.dims(conv.channels_last));
    problem.mask_layout = mask.layout(conv.channels_last);
  }
  return problem;
}

}  // namespace onnxshift
