#include "resample/problem.h"

#include <algorithm>
#include <numeric>

namespace onnxshift {

Upsampling::Upsampling(const Attributes& attributes, const std::string& prefix, size_t most_axes)
    : kernel_shape(attributes.integers((prefix + "kernel_shape").c_str(), 1, kMaxKernel)),
      taps(attributes.reals((prefix + "taps").c_str())),
      border(read_border(attributes, (prefix + "border").c_str())) {
  const size_t rank = kernel_shape.size();
  require(rank >= 1 && rank <= most_axes, "attribute '", prefix, "kernel_shape' must have ",
          most_axes == 1 ? "1 value" : "1 or 2 values", ", got ", kernel_shape);
  const auto list = [&](const char* name, int64_t low, size_t count, auto fallback) {
    const std::string full = prefix + name;
    std::vector<int64_t> values = attributes.integers(full.c_str(), low, kMaxStep);
    if (!values.empty()) return sized(values, full.c_str(), count, 0);
    for (size_t i = 0; i < count; ++i) values.push_back(fallback(i, i % rank));
    require(*std::max_element(values.begin(), values.end()) <= kMaxStep, "attribute '", full,
            "' must be at most ", kMaxStep, ", but its default is ", values);
    return values;
  };
  strides = list("strides", 1, rank, [](size_t, size_t) { return 2; });
  pads = list("pads", 0, 2 * rank, [&](size_t, size_t a) { return (kernel_shape[a] - 1) / strides[a]; });
  crops = list("crops", -kMaxStep, 2 * rank, [&](size_t i, size_t a) {
    return pads[i] * strides[a] + Place::of(int(kernel_shape[a] - strides[a] + (i < rank)), 2).pixel;
  });

  if (taps.empty()) {
    for (size_t a = 0; a < rank; ++a) {
      for (float tap : binomial_taps({kernel_shape[a]})) taps.push_back(tap * float(strides[a]));
    }
  }
  const size_t tap_count = std::accumulate(kernel_shape.begin(), kernel_shape.end(), size_t{0});
  require(taps.size() == tap_count, "attribute '", prefix, "taps' must have ", tap_count,
          " values for the kernel ", kernel_shape, ", got ", taps.size());
}

UpAxis Upsampling::axis(size_t index, int64_t size) const {
  const size_t end = index + kernel_shape.size();
  const int64_t kernel = kernel_shape[index], stride = strides[index];
  const int64_t output = (size + pads[index] + pads[end] - 1) * stride + kernel - crops[index] - crops[end];
  require(output >= 1 && output <= kMaxExtent, "input 'X' must be from 1 to ", kMaxExtent,
          " wide on spatial axis ", index, " once upsampled, got ", output);
  UpAxis axis{int(size),
              int(kernel),
              int(stride),
              int(pads[index]),
              int(pads[end]),
              int(output),
              int(crops[index] - pads[index] * stride)};
  std::copy_n(taps.begin() + (index ? kernel_shape[0] : 0), kernel, axis.taps);
  return axis;
}

ImageShape Upsampling::output(const ImageShape& input) const {
  require(input.spatial.size() == kernel_shape.size(), "input 'X' must have ", kernel_shape.size(),
          " spatial axes to match the kernel ", kernel_shape, ", got ", input.spatial.size(), ": ",
          input.spatial);
  ImageShape output = input;
  for (size_t index = 0; index < kernel_shape.size(); ++index) {
    int64_t& size = output.spatial[index];
    if (size != kUnknown) size = axis(index, size).output;
  }
  return output;
}

UpsampleAttributes::UpsampleAttributes(const Attributes& attributes)
    : up(attributes, "", 2),
      channels_last(attributes.flag("channels_last")),
      block(attributes.block("session_block")),
      activation(Activation::read(attributes)) {}

Shape UpsampleAttributes::output_shape(const Inputs& inputs) const {
  return up.output(ImageShape::of(inputs[0], "X", channels_last)).dims(channels_last);
}

UpsampleProblem UpsampleAttributes::problem(const Inputs& inputs) const {
  const ImageShape input = ImageShape::of(inputs[0], "X", channels_last), output = up.output(input);
  const int64_t channel_block = channels_last ? input.channels : block;
  return {inputs[0].dtype,
          input.batch,
          input.layout(false, channel_block),
          output.layout(false, channel_block),
          input.rank() == 2 ? up.axis(0, input.spatial[0]) : UpAxis{},
          up.axis(input.rank() - 1, input.spatial.back()),
          up.border,
          activation,
          inputs[0].data,
          optional_data(inputs[1], "scale", {input.channels}),
          optional_data(inputs[2], "bias", {input.channels})};
}

AliasFreeAttributes::AliasFreeAttributes(const Attributes& attributes)
    : up(attributes, "up_", 1), down(attributes, false) {
  require(down.kernel_shape.size() == 1, "attribute 'kernel_shape' must have 1 value, got ",
          down.kernel_shape);
}

Shape AliasFreeAttributes::output_shape(const Inputs& inputs) const {
  return down.output(up.output(ImageShape::of(inputs[0], "X", false))).dims(false);
}

AliasFreeProblem AliasFreeAttributes::problem(const Inputs& inputs) const {
  const ImageShape input = ImageShape::of(inputs[0], "X", false), upsampled = up.output(input);
  return {inputs[0].dtype,
          input.batch,
          input.channels,
          up.axis(0, input.spatial[0]),
          down.geometry(upsampled, inputs[0].dtype, 1).axes[kMaxRank - 1],
          up.border,
          down.border,
          down.activation,
          inputs[0].data,
          optional_data(inputs[1], "frequency", {input.channels}),
          optional_data(inputs[2], "amplitude", {input.channels})};
}

}  // namespace onnxshift
