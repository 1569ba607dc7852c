#include "conv/cpu.h"

#include <algorithm>
#include <utility>

#include "blur_pool/cpu.h"
#include "simd/reorder.h"

ONNXSHIFT_TARGET_BEGIN
namespace {

constexpr int L = kLanes<float>;
constexpr DType kFloat32 = DType::kFloat32;

bool holds_vectors(const Layout& layout) { return layout.block % L == 0; }

void copy_input_to_blocks(Convolution3x3& conv, int64_t block, Scratch& scratch, Runtime& runtime) {
  conv.x = copy_to_blocks<float>(conv.x, kFloat32, conv.batch, conv.x_layout, block, scratch, runtime);
  conv.x_layout = in_blocks(conv.x_layout, block);
}

const float* bias_in_vectors(const DeformProblem& problem, Scratch& scratch) {
  if (problem.bias && problem.filters % L == 0) return static_cast<const float*>(problem.bias);
  float* bias = scratch.take<float>(round_up(problem.filters, L));
  std::fill_n(bias, round_up(problem.filters, L), 0.0f);
  if (problem.bias) std::copy_n(static_cast<const float*>(problem.bias), problem.filters, bias);
  return bias;
}

template <class Real>
void add_and_activate(void* y, const void* addend, DType dtype, int64_t count, const Activation& activation,
                      Runtime& runtime) {
  constexpr int64_t kRun = 1024;
  parallel_ranges(runtime, ceil_div(count, kRun), 32, [&](int64_t begin, int64_t end, Scratch&) {
    alignas(kVectorBytes) Real sums[kRun] = {}, more[kRun];
    for (int64_t at = begin * kRun; at < std::min(end * kRun, count); at += kRun) {
      const int64_t length = std::min(kRun, count - at);
      read_values(y, dtype, at, length, sums);
      read_values(addend, dtype, at, length, more);
      for (int64_t i = 0; i < length; ++i) sums[i] += more[i];
      write_tile<Real>(y, dtype, {1, count, 1}, {0, 0, 1, at, length}, {sums, kRun, Order::kChannelMajor},
                       activation);
    }
  });
}

}  // namespace

bool Conv3x3Runner::run_winograd(Convolution3x3 conv, Runtime& runtime) {
  const auto winograd =
      winograd_.get(conv.filters.source(), [&] { return std::make_shared<Winograd>(conv.filters, runtime); });
  if (!winograd->suits_filters()) return false;
  Scratch scratch(runtime);
  if (!holds_vectors(conv.x_layout)) copy_input_to_blocks(conv, L, scratch, runtime);
  return winograd->run(conv, runtime);
}

void Conv3x3Runner::run_directly(Convolution3x3 conv, Runtime& runtime) {
  Scratch scratch(runtime);
  // A few channels make one block, which needs no padding. Pixels that lie far apart compete for the same
  // lines of the first-level cache.
  constexpr int64_t kWidestBlock = 128;
  const int64_t channels = conv.filters.channels;
  if (conv.x_layout.block == 1 || conv.x_layout.block > kWidestBlock)
    copy_input_to_blocks(conv, channels <= 2 * L ? channels : L, scratch, runtime);
  const int64_t block = conv.x_layout.block;
  if (conv.filters.block % L == 0 && conv.filters.channel_block == block)
    return convolve_directly(conv, runtime);
  const auto packed = blocked_.get(conv.filters.source(block), [&] {
    return std::make_shared<BlockedFilters>(conv.filters, block, runtime);
  });
  conv.filters = packed->filters;
  convolve_directly(conv, runtime);
}

void Conv3x3Runner::run(const DeformProblem& problem, const float* addend, float* y, Runtime& runtime) {
  if (problem.batch == 0) return;
  Scratch scratch(runtime);
  const Layout &from = problem.x_layout, &to = problem.y_layout;
  const Filters filters{static_cast<const float*>(problem.weights),
                        problem.filters,
                        problem.channels,
                        arrives_blocked_ ? to.block : 1,
                        arrives_blocked_ ? from.block : 1,
                        problem.constant_weights};
  Convolution3x3 conv{problem.batch,
                      problem.axes[1],
                      problem.axes[2],
                      from,
                      to,
                      static_cast<const float*>(problem.x),
                      filters,
                      bias_in_vectors(problem, scratch),
                      addend,
                      problem.activation,
                      y};
  if (!holds_vectors(to)) {
    conv.y_layout = in_blocks(to, L);
    conv.y = take_images<float>(scratch, conv.batch, conv.y_layout);
    if (addend) conv.addend = copy_to_blocks<float>(addend, kFloat32, conv.batch, to, L, scratch, runtime);
  }
  if (!Winograd::pays(conv) || !run_winograd(conv, runtime)) run_directly(conv, runtime);
  if (!holds_vectors(to)) copy_from_blocks(conv.y, L, y, kFloat32, conv.batch, to, runtime);
}

void Conv3x3Kernel::run(const Inputs& inputs, Runtime& runtime) {
  DeformProblem problem = attributes_.problem(inputs);
  const Shape shape = attributes_.output_shape(inputs);
  void* y = runtime.allocate_output(shape);
  if (problem.dtype == kFloat32)
    return runner_.run(problem, static_cast<const float*>(problem.addend), static_cast<float*>(y), runtime);
  if (!problem.addend) return other_types_.run(problem, y, runtime);
  const Activation activation = std::exchange(problem.activation, {});
  other_types_.run(problem, y, runtime);
  const auto finish = problem.dtype == DType::kFloat64 ? add_and_activate<double> : add_and_activate<float>;
  finish(y, problem.addend, problem.dtype, checked_product(shape), activation, runtime);
}

void ConvBlurKernel::run(const Inputs& inputs, Runtime& runtime) {
  DeformProblem conv = attributes_.first.problem(inputs);
  const Shape shape = attributes_.output_shape(inputs);
  void* y = runtime.allocate_output(shape);
  const Layout y_layout = attributes_.output(inputs).layout(false, conv.y_layout.block);

  // The convolution writes vectors of channels. Blurring those first leaves a quarter as much to transpose.
  const bool is_float32 = conv.dtype == kFloat32, reorder = is_float32 && !holds_vectors(y_layout);
  if (reorder) conv.y_layout = in_blocks(conv.y_layout, L);
  ImageShape middle = attributes_.middle(inputs);
  middle.channels = conv.y_layout.channels;
  Scratch scratch(runtime);
  void* convolved = scratch.take_bytes(checked_product(middle.dims(false)), size_of(conv.dtype));
  if (is_float32) {
    runner_.run(conv, nullptr, static_cast<float*>(convolved), runtime);
  } else {
    other_types_.run(conv, convolved, runtime);
  }

  BlurProblem blur = attributes_.blur.geometry(middle, conv.dtype, conv.y_layout.block);
  blur.x = convolved;
  if (!reorder) return run_blur(blur, y, runtime);
  float* blocked = take_images<float>(scratch, conv.batch, blur.y_layout);
  run_blur(blur, blocked, runtime);
  copy_from_blocks(blocked, L, y, kFloat32, conv.batch, y_layout, runtime);
}

ONNXSHIFT_TARGET_END
