#include "blur_pool/problem.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace onnxshift {

std::vector<float> binomial_taps(const std::vector<int64_t>& kernel_shape) {
  std::vector<float> taps;
  for (int64_t size : kernel_shape) {
    double tap = std::ldexp(1.0, static_cast<int>(1 - size));
    for (int64_t i = 0; i < size; ++i) {
      taps.push_back(static_cast<float>(tap));
      tap = tap * static_cast<double>(size - 1 - i) / static_cast<double>(i + 1);
    }
  }
  return taps;
}

Border read_border(const Attributes& attributes, const char* name) {
  return Border(attributes.choice(name, {"reflect", "edge", "zero", "wrap"}));
}

BlurAttributes::BlurAttributes(const Attributes& attributes, bool with_max)
    : kernel_shape(attributes.integers("kernel_shape", 1, kMaxKernel)),
      pads(attributes.integers("pads", -kMaxStep, kMaxStep)),
      taps(attributes.reals("taps")),
      auto_pad(AutoPad(attributes.choice("auto_pad", {"NOTSET", "SAME_UPPER", "SAME_LOWER"}))),
      border(read_border(attributes, "border")),
      channels_last(attributes.flag("channels_last")),
      block(attributes.block("session_block")),
      activation(Activation::read(attributes)) {
  const size_t rank = kernel_shape.size();
  require(rank >= 1 && rank <= kMaxRank, "attribute 'kernel_shape' must have 1 to 3 values, got ",
          kernel_shape);
  strides = sized(attributes.integers("strides", 1, kMaxStep), "strides", rank, 2);

  const size_t tap_count = std::accumulate(kernel_shape.begin(), kernel_shape.end(), size_t{0});
  if (taps.empty()) taps = binomial_taps(kernel_shape);
  require(taps.size() == tap_count, "attribute 'taps' must have ", tap_count, " values for kernel_shape ",
          kernel_shape, ", got ", taps.size());

  if (pads.empty()) {
    for (int64_t size : kernel_shape) pads.push_back((size - 1) / 2);
    for (int64_t size : kernel_shape) pads.push_back(size / 2);
  }
  pads = sized(pads, "pads", 2 * rank, 0);

  if (with_max) {
    max_kernel_shape = attributes.integers("max_kernel_shape", 1, kMaxKernel);
    max_pads = attributes.integers("max_pads", 0, kMaxKernel);
  }
  max_kernel_shape = sized(max_kernel_shape, "max_kernel_shape", rank, with_max ? 2 : 1);
  max_pads = sized(max_pads, "max_pads", 2 * rank, 0);
  for (size_t i = 0; i < 2 * rank; ++i) {
    require(max_pads[i] < max_kernel_shape[i % rank], "attribute 'max_pads' must be less than the window ",
            max_kernel_shape, ", got ", max_pads);
  }
}

BlurAxis BlurAttributes::axis(size_t index, int64_t size) const {
  const size_t end = index + kernel_shape.size();
  const int64_t window = max_kernel_shape[index], kernel = kernel_shape[index], stride = strides[index];
  const int64_t dense = size + max_pads[index] + max_pads[end] - window + 1;
  require(dense >= 1, "input 'X' must have at least ", size - dense + 1, " pixels on spatial axis ", index,
          " to fill the max window, got ", size);

  int64_t before = pads[index], total = before + pads[end];
  if (auto_pad != AutoPad::kNotSet) {
    total = std::max<int64_t>((ceil_div(dense, stride) - 1) * stride + kernel - dense, 0);
    before = auto_pad == AutoPad::kSameUpper ? total / 2 : total - total / 2;
  }
  const int64_t slack = dense + total - kernel;
  require(slack >= 0, "input 'X' must have at least ", size - slack, " pixels on spatial axis ", index,
          " to fill the filter with these pads, got ", size);

  BlurAxis axis;
  axis.max = {int(size), int(window), 1, int(max_pads[index]), int(dense)};
  axis.blur = {int(dense), int(kernel), int(stride), int(before), int(slack / stride + 1)};
  const int64_t first_tap = std::accumulate(kernel_shape.begin(), kernel_shape.begin() + index, int64_t{0});
  std::copy_n(taps.begin() + first_tap, kernel, axis.taps);
  return axis;
}

ImageShape BlurAttributes::output(const ImageShape& input) const {
  require(input.spatial.size() == kernel_shape.size(), "input 'X' must have ", kernel_shape.size(),
          " spatial axes to match kernel_shape ", kernel_shape, ", got ", input.spatial.size(), ": ",
          input.spatial);
  ImageShape output = input;
  for (size_t index = 0; index < kernel_shape.size(); ++index) {
    int64_t& size = output.spatial[index];
    if (size != kUnknown) size = axis(index, size).blur.output;
  }
  return output;
}

Shape BlurAttributes::output_shape(const Inputs& inputs) const {
  return output(ImageShape::of(inputs[0], "X", channels_last)).dims(channels_last);
}

BlurProblem BlurAttributes::geometry(const ImageShape& input, DType dtype, int64_t channel_block) const {
  BlurProblem problem{};
  problem.dtype = dtype;
  problem.batch = input.batch;
  problem.x_layout = input.layout(false, channel_block);
  problem.y_layout = output(input).layout(false, channel_block);
  for (int index = 0; index < input.rank(); ++index) {
    problem.axes[kMaxRank - input.rank() + index] = axis(index, input.spatial[index]);
    problem.has_max |= max_kernel_shape[index] > 1;
  }
  problem.border = border;
  return problem;
}

BlurProblem BlurAttributes::problem(const Inputs& inputs) const {
  const ImageShape input = ImageShape::of(inputs[0], "X", channels_last);
  BlurProblem problem = geometry(input, inputs[0].dtype, channels_last ? input.channels : block);
  problem.activation = activation;
  problem.x = inputs[0].data;
  problem.scale = optional_data(inputs[1], "scale", {input.channels});
  problem.bias = optional_data(inputs[2], "bias", {input.channels});
  return problem;
}

}  // namespace onnxshift
