#include "conv/cpu.h"

#include <algorithm>

#include "blur_pool/cpu.h"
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

float* copy_to_vectors(const void* tensor, int64_t batch, const Layout& layout, Scratch& scratch,
                       Runtime& runtime) {
  float* blocked = take_images(scratch, batch, in_vectors(layout));
  for_each_piece(batch, layout, blocked, runtime, [&](const Region& region, const Tile<float>& tile) {
    if (region.channels < L) std::fill_n(tile.data, region.pixels * L, 0.0f);
    read_tile(tensor, DType::kFloat32, layout, region, tile);
  });
  return blocked;
}

void copy_from_vectors(float* blocked, void* tensor, int64_t batch, const Layout& layout, Runtime& runtime) {
  for_each_piece(batch, layout, blocked, runtime, [&](const Region& region, const Tile<float>& tile) {
    write_tile(tensor, DType::kFloat32, layout, region, tile, {});
  });
}

}  // namespace

bool Conv3x3Runner::run_winograd(DeformProblem problem, const float* addend, float* y, Runtime& runtime) {
  const auto winograd =
      winograd_.get(problem.constant_weights, [&] { return std::make_shared<Winograd>(problem, runtime); });
  Scratch scratch(runtime);
  if (!holds_vectors(problem.x_layout)) {
    problem.x = copy_to_vectors(problem.x, problem.batch, problem.x_layout, scratch, runtime);
    problem.x_layout = in_vectors(problem.x_layout);
  }
  const Layout layout = problem.y_layout;
  if (holds_vectors(layout)) return winograd->run(problem, addend, y, runtime);
  problem.y_layout = in_vectors(layout);
  float* blocked = addend ? copy_to_vectors(addend, problem.batch, layout, scratch, runtime)
                          : take_images(scratch, problem.batch, problem.y_layout);
  if (!winograd->run(problem, addend ? blocked : nullptr, blocked, runtime)) return false;
  copy_from_vectors(blocked, y, problem.batch, layout, runtime);
  return true;
}

void Conv3x3Runner::run(const DeformProblem& problem, const float* addend, void* y, Runtime& runtime) {
  float* const output = static_cast<float*>(y);
  if (Winograd::pays(problem) && run_winograd(problem, addend, output, runtime)) return;
  if (!addend) return direct_.run(problem, y, runtime);
  DeformProblem linear = problem;
  linear.activation = {};
  direct_.run(linear, y, runtime);
  const int64_t count = problem.batch * problem.y_layout.channels * problem.y_layout.pixels;
  parallel_ranges(runtime, count, kTaskElements, [&](int64_t begin, int64_t end, Scratch&) {
    for (int64_t i = begin; i < end; i += L) {
      const Vec<float> sum = load_up_to(output + i, end - i) + load_up_to(addend + i, end - i);
      store_up_to(output + i, activate(sum, problem.activation), end - i);
    }
  });
}

void Conv3x3Kernel::run(const Inputs& inputs, Runtime& runtime) {
  const DeformProblem problem = attributes_.problem(inputs);
  require(problem.dtype == DType::kFloat32, "input 'X' must be float32");
  const Shape shape = attributes_.output_shape(inputs);
  const void* addend = optional_data(inputs[3], "addend", shape);
  runner_.run(problem, static_cast<const float*>(addend), runtime.allocate_output(shape), runtime);
}

void ConvBlurKernel::run(const Inputs& inputs, Runtime& runtime) {
  DeformProblem conv = attributes_.first.problem(inputs);
  const Shape shape = attributes_.output_shape(inputs);
  void* y = runtime.allocate_output(shape);
  const Layout y_layout =
      ImageShape::of({y, conv.dtype, shape}, "Y", false).layout(false, conv.y_layout.block);

  // Winograd writes vectors of channels. Blurring those first leaves a quarter as much to transpose.
  const bool reorder = Winograd::pays(conv) && !holds_vectors(y_layout);
  if (reorder) conv.y_layout = in_vectors(conv.y_layout);
  ImageShape middle = attributes_.middle(inputs);
  middle.channels = conv.y_layout.channels;
  Scratch scratch(runtime);
  void* convolved = scratch.take_bytes(checked_product(middle.dims(false)), size_of(conv.dtype));
  runner_.run(conv, nullptr, convolved, runtime);

  BlurProblem blur = attributes_.blur.geometry(middle, conv.dtype, conv.y_layout.block);
  blur.x = convolved;
  if (!reorder) return run_blur(blur, y, runtime);
  float* blocked = take_images(scratch, conv.batch, blur.y_layout);
  run_blur(blur, blocked, runtime);
  copy_from_vectors(blocked, y, conv.batch, y_layout, runtime);
}

ONNXSHIFT_TARGET_END
