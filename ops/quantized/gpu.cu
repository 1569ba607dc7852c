// Every kernel here has one thread for each element that it writes.
#include <algorithm>

#include "gpu/launch.cuh"
#include "quantized/arithmetic.h"
#include "quantized/gpu.h"

namespace onnxshift::gpu {
namespace {

constexpr int64_t kExactDepth = 512;        // float32 holds any sum of this many products of bytes
constexpr int64_t kMostColumns = 16 << 20;  // elements of scratch at a time

// A group's depth, cut into parts whose sums are exact. The float product takes each part for a group.
struct Parts {
  Parts(int64_t filter_count, int64_t group_count, int64_t filter_depth)
      : groups(group_count),
        filters(filter_count / groups),
        depth(filter_depth),
        count(ceil_div(depth, kExactDepth)),
        length(round_up(ceil_div(depth, count), 4)) {}

  ONNXSHIFT_SHARED int64_t columns() const { return groups * count * length; }
  ONNXSHIFT_SHARED int64_t sums() const { return groups * count * filters; }
  ConvAttributes conv() const {
    ConvAttributes conv;
    conv.group = groups * count;
    conv.channels_last = conv.output_channels_last = true;
    return conv;
  }

  int64_t groups, filters, depth;  // the last two of each group
  int64_t count, length;
};

struct Widening {
  Parts parts;
  const int8_t* from;
  float* to;  // [group][part][filter][length]
};

ONNXSHIFT_KERNEL(kThreads, 1) widen_weights(const __grid_constant__ Widening p) {
  const Parts& parts = p.parts;
  const int64_t item = item_index(), row = item / parts.length, part = row / parts.filters;
  if (row >= parts.sums()) return;
  const int64_t filter = part / parts.count * parts.filters + row % parts.filters;
  const int64_t depth = part % parts.count * parts.length + item % parts.length;
  p.to[item] = depth < parts.depth ? p.from[filter * parts.depth + depth] : 0;
}

Tensor widened(const Parts& parts, const void* weights, Scratch& scratch, const Queue& queue) {
  const Shape shape = {parts.sums(), parts.length, 1, 1};
  float* to = scratch.take<float>(checked_product(shape));
  launch(widen_weights, Grid::of_items(checked_product(shape)), queue,
         Widening{parts, static_cast<const int8_t*>(weights), to});
  return {to, DType::kFloat32, shape};
}

// Some output pixels, counted through the images.
struct Stretch {
  QuantizedConvProblem problem;
  Parts parts;
  int64_t first_pixel, pixels;
  float *columns, *sums;
  void* y;
};

// Less the zero point, and so 0 outside the image.
ONNXSHIFT_DEVICE int pixel_at(const QuantizedConvProblem& problem, int64_t image, int y, int x,
                              int64_t channel) {
  const DeformProblem& geometry = problem.geometry;
  const int height = geometry.axes[1].size, width = geometry.axes[2].size;
  if (y < 0 || y >= height || x < 0 || x >= width) return 0;
  const int64_t index = ((image * height + y) * width + x) * geometry.channels + channel;
  return (static_cast<const uint8_t*>(geometry.x)[index] ^ problem.flip) - problem.x_zero_point;
}

// The tap is counted in W's order.
ONNXSHIFT_DEVICE int sample_at(const QuantizedConvProblem& problem, int64_t pixel, int64_t channel, int tap) {
  const DeformProblem& geometry = problem.geometry;
  const DeformAxis &down = geometry.axes[1], &across = geometry.axes[2];
  const int64_t image = pixel / geometry.y_layout.pixels;
  const int row = int(pixel / across.output % down.output), column = int(pixel % across.output);
  const int i = tap / across.kernel, j = tap % across.kernel;
  if (!geometry.offset) {
    return pixel_at(problem, image, row * down.stride - down.pad + i * down.dilation,
                    column * across.stride - across.pad + j * across.dilation, channel);
  }
  const int64_t sample = channel / (geometry.channels / geometry.offset_group) * geometry.taps +
                         (geometry.xy_order ? j * down.kernel + i : tap);
  const float* offset =
      static_cast<const float*>(geometry.offset) + pixel * geometry.offset_layout.channels + 2 * sample;
  const auto position = [&](const DeformAxis& axis, int output, int index, int component) {
    return position_of(offset[component] + lead_of(axis, index), geometry.offset_scale,
                       centre_of(axis, output), axis.size);
  };
  const int y = position(down, row, i, geometry.xy_order),
            x = position(across, column, j, !geometry.xy_order);
  const int top = (y >> kPixelBits) - 1, left = (x >> kPixelBits) - 1;
  const Corners<int> weights(y, x);
  const int blend = weights.top_left * pixel_at(problem, image, top, left, channel) +
                    weights.top_right * pixel_at(problem, image, top, left + 1, channel) +
                    weights.bottom_left * pixel_at(problem, image, top + 1, left, channel) +
                    weights.bottom_right * pixel_at(problem, image, top + 1, left + 1, channel);
  float mask = 1;
  if (geometry.mask)
    mask = static_cast<const float*>(
        geometry.mask)[pixel * geometry.mask_layout.channels + geometry.mask_logits_at + sample];
  if (geometry.mask_logits_at) mask = rational_sigmoid(mask);
  const int steps = (blend * gain_of(mask, problem.gain) + (1 << 14)) >> 15;
  return min(max(steps, -problem.sample_zero_point), 255 - problem.sample_zero_point);
}

ONNXSHIFT_KERNEL(kThreads, 1) write_columns(const __grid_constant__ Stretch p) {
  const Parts& parts = p.parts;
  const int64_t item = item_index(), pixel = item / parts.columns(), padded = parts.count * parts.length;
  if (pixel >= p.pixels) return;
  const int64_t depth = item % padded, place = item / padded % parts.groups * parts.depth + depth;
  const int taps = p.problem.geometry.taps;
  p.columns[item] = depth < parts.depth
                        ? float(sample_at(p.problem, p.first_pixel + pixel, place / taps, int(place % taps)))
                        : 0;
}

ONNXSHIFT_DEVICE float steps_of(int sum, int64_t channel, const Rescaling& rescaling) {
  return float(sum) * rescaling.factor(channel) + rescaling.addend(channel);
}

ONNXSHIFT_KERNEL(kThreads, 1) write_outputs(const __grid_constant__ Stretch p) {
  const Parts& parts = p.parts;
  const int64_t filters = p.problem.geometry.filters, pixel = item_index() / filters,
                filter = item_index() % filters;
  if (pixel >= p.pixels) return;
  const float* from = p.sums + pixel * parts.sums() + filter / parts.filters * parts.count * parts.filters +
                      filter % parts.filters;
  int sum = 0;
  for (int64_t part = 0; part < parts.count; ++part) sum += int(from[part * parts.filters]);
  const Rescaling& rescaling = p.problem.rescaling;
  const float steps = steps_of(sum, filter, rescaling);
  const int64_t index = p.first_pixel * filters + item_index();
  if (p.problem.geometry.offset) {
    static_cast<uint8_t*>(p.y)[index] = uint8_t(round_output(steps, rescaling) ^ p.problem.flip);
  } else {
    static_cast<float*>(p.y)[index] = activate(steps, rescaling.activation);
  }
}

struct Blur {
  QuantizedBlurProblem problem;
  uint8_t* y;
};

ONNXSHIFT_KERNEL(kThreads, 1) blur_bytes(const __grid_constant__ Blur p) {
  const QuantizedBlurProblem& problem = p.problem;
  const BlurProblem& geometry = problem.geometry;
  const BlurAxis &down = geometry.axes[1], &across = geometry.axes[2];
  const int64_t channels = geometry.x_layout.channels, channel = item_index() % channels,
                pixel = item_index() / channels, image = pixel / geometry.y_layout.pixels;
  if (image >= geometry.batch) return;
  const uint8_t* x =
      static_cast<const uint8_t*>(geometry.x) + image * geometry.x_layout.pixels * channels + channel;
  const int top = int(pixel / across.blur.output % down.blur.output) * down.blur.stride - down.blur.pad;
  const int left = int(pixel % across.blur.output) * across.blur.stride - across.blur.pad;
  int sum = 0;
  for (int tap = 0; tap < down.blur.kernel * across.blur.kernel; ++tap) {
    const int row = border_index(top + tap / across.blur.kernel, down.blur.size, geometry.border);
    const int column = border_index(left + tap % across.blur.kernel, across.blur.size, geometry.border);
    if (row < 0 || column < 0) continue;
    const int first_row = row - down.max.pad, first_column = column - across.max.pad;
    int most = 0;
    for (int i = max(first_row, 0); i < min(first_row + down.max.kernel, down.max.size); ++i) {
      for (int j = max(first_column, 0); j < min(first_column + across.max.kernel, across.max.size); ++j)
        most = max(most, x[(int64_t{i} * across.max.size + j) * channels] ^ problem.flip);
    }
    sum += (most - problem.x_zero_point) * problem.weight(channel, tap);
  }
  p.y[item_index()] =
      uint8_t(round_output(steps_of(sum, channel, problem.rescaling), problem.rescaling) ^ problem.flip);
}

}  // namespace

void QuantizedConvKernel::load(const Inputs& constants, Runtime& runtime) {
  const std::optional<DeformProblem> layer = problem_of_weights(attributes_.geometry.conv, constants[1]);
  if (!layer) return;
  const Parts parts(layer->filters, layer->group, layer->channels / layer->group * layer->taps);
  weights_ = widened(parts, layer->weights, memory_.emplace(runtime), runtime.queue());
  runner_.load(problem_of_weights(parts.conv(), *weights_), runtime);
}

void QuantizedConvKernel::run(const Inputs& inputs, Runtime& runtime) {
  const QuantizedConvProblem problem = attributes_.problem(inputs);
  const DeformProblem& layer = problem.geometry;
  void* y = runtime.allocate_output(attributes_.output_shape(inputs));
  if (layer.batch == 0) return;
  Scratch scratch(runtime);
  const Queue queue = runtime.queue();
  const Parts parts(layer.filters, layer.group, layer.channels / layer.group * layer.taps);
  const Tensor weights = weights_ ? *weights_ : widened(parts, layer.weights, scratch, queue);
  const int64_t pixels = layer.batch * layer.y_layout.pixels;
  const int64_t most = std::clamp<int64_t>(kMostColumns / (parts.columns() + parts.sums()), 1, pixels);
  float *columns = scratch.take<float>(most * parts.columns()),
        *sums = scratch.take<float>(most * parts.sums());
  for (int64_t first = 0; first < pixels; first += most) {
    const Stretch stretch{problem, parts, first, std::min(most, pixels - first), columns, sums, y};
    launch(write_columns, Grid::of_items(stretch.pixels * parts.columns()), queue, stretch);
    const Tensor image{columns, DType::kFloat32, {1, 1, stretch.pixels, parts.columns()}};
    runner_.run(parts.conv().problem(image, weights, {}), sums, runtime);
    launch(write_outputs, Grid::of_items(stretch.pixels * layer.filters), queue, stretch);
  }
}

void QuantizedBlurKernel::run(const Inputs& inputs, Runtime& runtime) {
  const QuantizedBlurProblem problem = attributes_.problem(inputs);
  const Shape shape = attributes_.output_shape(inputs);
  const Blur blur{problem, static_cast<uint8_t*>(runtime.allocate_output(shape))};
  launch(blur_bytes, Grid::of_items(checked_product(shape)), runtime.queue(), blur);
}

}  // namespace onnxshift::gpu
