#include "conv/cpu.h"

#include <algorithm>

#include "blur_pool/cpu.h"
#include "conv/direct.h"
#include "simd/tile.h"

ONNXSHIFT_TARGET_BEGIN
namespace {

constexpr int L = kLanes<float>;
constexpr int64_t kTaskElements = 16 * 1024;

bool holds_vectors(const Layout& layout) { return layout.block % L == 0; }

Layout in_vectors(const Layout& layout) { return {round_up(layout.channels, L), layout.pixels, L}; }

float* take_images(Scratch& scratch, int64_t batch, const Layout& layout) {
  return scratch.take<float>(checked_product({batch, layout.channels, layout.pixels}));
}

// Calls move(region, tile) in parallel, for pieces that cover `blocked`, a copy of `plain` in_vectors.
template <class Move>
void for_each_piece(int64_t batch, const Layout& plain, float* blocked, Runtime& runtime, Move&& move) {
  const int64_t piece = std::min(plain.pixels, kTaskElements / L), pieces = ceil_div(plain.pixels, piece);
  const int64_t vectors = ceil_div(plain.channels, L);
  parallel_ranges(
      runtime, batch * vectors * pieces, kTaskElements / (piece * L),
      [&](int64_t begin, int64_t end, Scratch&) {
        for (int64_t index = begin; index < end; ++index) {
          const int64_t pixel = index % pieces * piece, channel = index / pieces % vectors * L,
                        image = index / pieces / vectors;
          move(Region{image, channel, std::min<int64_t>(L, plain.channels - channel), pixel,
                      std::min(piece, plain.pixels - pixel)},
               Tile<float>{blocked + in_vectors(plain).at(image, channel, pixel), L, Order::kPixelMajor});
        }
      });
}

float* copy_to_vectors(const void* tensor, int64_t batch, const Layout& layout, float* blocked,
                       Runtime& runtime) {
  for_each_piece(batch, layout, blocked, runtime, [&](const Region& region, const Tile<float>& tile) {
    if (region.channels < L) std::fill_n(tile.data, region.pixels * L, 0.0f);
    read_tile(tensor, DType::kFloat32, layout, region, tile);
  });
  return blocked;
}

float* copy_to_vectors(const void* tensor, int64_t batch, const Layout& layout, Scratch& scratch,
                       Runtime& runtime) {
  return copy_to_vectors(tensor, batch, layout, take_images(scratch, batch, in_vectors(layout)), runtime);
}

void copy_from_vectors(float* blocked, void* tensor, int64_t batch, const Layout& layout, Runtime& runtime) {
  for_each_piece(batch, layout, blocked, runtime, [&](const Region& region, const Tile<float>& tile) {
    write_tile(tensor, DType::kFloat32, layout, region, tile, {});
  });
}

const float* bias_in_vectors(const DeformProblem& problem, Scratch& scratch) {
  if (problem.bias && problem.filters % L == 0) return static_cast<const float*>(problem.bias);
  float* bias = scratch.take<float>(round_up(problem.filters, L));
  std::fill_n(bias, round_up(problem.filters, L), 0.0f);
  if (problem.bias) std::copy_n(static_cast<const float*>(problem.bias), problem.filters, bias);
  return bias;
}

}  // namespace

bool Conv3x3Runner::run_winograd(Convolution3x3 conv, Runtime& runtime) {
  const auto winograd =
      winograd_.get(conv.filters.source(), [&] { return std::make_shared<Winograd>(conv.filters, runtime); });
  if (!winograd->suits_filters()) return false;
  Scratch scratch(runtime);
  if (!holds_vectors(conv.x_layout)) {
    conv.x = copy_to_vectors(conv.x, conv.batch, conv.x_layout, scratch, runtime);
    conv.x_layout = in_vectors(conv.x_layout);
  }
  return winograd->run(conv, runtime);
}

void Conv3x3Runner::run_directly(Convolution3x3 conv, Runtime& runtime) {
  const Layout layout = conv.filters.layout();
  if (holds_vectors(layout)) return convolve_directly(conv, runtime);
  const auto packed = filters_in_vectors_.get(conv.filters.source(), [&] {
    auto copy = std::make_shared<AlignedArray<float>>(in_vectors(layout).channels * layout.pixels);
    copy_to_vectors(conv.filters.data, 1, layout, copy->data(), runtime);
    return copy;
  });
  conv.filters.data = packed->data();
  conv.filters.block = L;
  convolve_directly(conv, runtime);
}

void Conv3x3Runner::run(const DeformProblem& problem, const float* addend, float* y, Runtime& runtime) {
  if (problem.batch == 0) return;
  Scratch scratch(runtime);
  const Layout &from = problem.x_layout, &to = problem.y_layout;
  const Filters filters{static_cast<const float*>(problem.weights),
                        problem.filters,
                        problem.channels,
                        blocked_filters_ ? to.block : 1,
                        blocked_filters_ ? from.block : 1,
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
    conv.y_layout = in_vectors(to);
    conv.y = take_images(scratch, conv.batch, conv.y_layout);
    if (addend) conv.addend = copy_to_vectors(addend, conv.batch, to, scratch, runtime);
  }
  if (!Winograd::pays(conv) || !run_winograd(conv, runtime)) run_directly(conv, runtime);
  if (!holds_vectors(to)) copy_from_vectors(conv.y, y, conv.batch, to, runtime);
}

void Conv3x3Kernel::run(const Inputs& inputs, Runtime& runtime) {
  const DeformProblem problem = attributes_.problem(inputs);
  const Shape shape = attributes_.output_shape(inputs);
  const void* addend = attributes_.addend(inputs);
  runner_.run(problem, static_cast<const float*>(addend), static_cast<float*>(runtime.allocate_output(shape)),
              runtime);
}

void ConvBlurKernel::run(const Inputs& inputs, Runtime& runtime) {
  DeformProblem conv = attributes_.first.problem(inputs);
  const Shape shape = attributes_.output_shape(inputs);
  void* y = runtime.allocate_output(shape);
  const Layout y_layout =
      ImageShape::of({y, conv.dtype, shape}, "Y", false).layout(false, conv.y_layout.block);

  // The convolution writes vectors of channels. Blurring those first leaves a quarter as much to transpose.
  const bool is_float32 = conv.dtype == DType::kFloat32, reorder = is_float32 && !holds_vectors(y_layout);
  if (reorder) conv.y_layout = in_vectors(conv.y_layout);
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
  float* blocked = take_images(scratch, conv.batch, blur.y_layout);
  run_blur(blur, blocked, runtime);
  copy_from_vectors(blocked, y, conv.batch, y_layout, runtime);
}

ONNXSHIFT_TARGET_END
