// Chooses a blur's method, and the view of the tensors that fills its vectors.
#include "blur_pool/cpu.h"

ONNXSHIFT_TARGET_BEGIN
namespace {

// Rows up to these widths leave too much of a vector unused, in strips and in bands.
constexpr int kNarrowStrip = 4, kNarrowBand = 32;
constexpr int64_t kCopyTaskElements = 16 * 1024;

// Calls move(region, tile) in parallel, for pieces that cover `copy`, which has its channels last.
template <class Real, class Move>
void for_each_piece(int64_t batch, const Layout& layout, Real* copy, Runtime& runtime, Move&& move) {
  const int64_t piece = std::min(layout.pixels, round_up(ceil_div(kCopyTaskElements, layout.channels), 16));
  const int64_t pieces = ceil_div(layout.pixels, piece), work = round_up(piece, 16) * layout.channels;
  parallel_ranges(runtime, batch * pieces, 2 * kCopyTaskElements / work,
                  [&](int64_t begin, int64_t end, Scratch&) {
                    for (int64_t index = begin; index < end; ++index) {
                      const int64_t image = index / pieces, pixel = index % pieces * piece;
                      move(Region{image, 0, layout.channels, pixel, std::min(piece, layout.pixels - pixel)},
                           Tile<Real>{copy + (image * layout.pixels + pixel) * layout.channels,
                                      layout.channels, Order::kPixelMajor});
                    }
                  });
}

template <class Real>
void blur_with_channels_last(const BlurProblem& problem, void* y, Runtime& runtime) {
  const int64_t batch = problem.batch, channels = problem.x_layout.channels;
  Scratch scratch(runtime);
  // An image of one pixel has its channels last already.
  const auto take_copy = [&](const Layout& layout) {
    const bool same = layout.pixels == 1 && problem.dtype == kDTypeOf<Real>;
    return same ? nullptr : scratch.take<Real>(checked_product({batch, channels, layout.pixels}));
  };
  Real *const x_copy = take_copy(problem.x_layout), *const y_copy = take_copy(problem.y_layout);
  BlurProblem last = problem;
  last.dtype = kDTypeOf<Real>;
  last.x_layout.block = last.y_layout.block = channels;
  if (problem.scale) last.scale = per_channel<Real>(problem, problem.scale, 1, scratch);
  if (problem.bias) last.bias = per_channel<Real>(problem, problem.bias, 0, scratch);
  if (x_copy) {
    last.x = x_copy;
    for_each_piece(batch, problem.x_layout, x_copy, runtime,
                   [&](const Region& region, const Tile<Real>& tile) {
                     read_tile(problem.x, problem.dtype, problem.x_layout, region, tile);
                   });
  }
  blur_in_bands(last, y_copy ? y_copy : y, runtime);
  if (!y_copy) return;
  for_each_piece(batch, problem.y_layout, y_copy, runtime, [&](const Region& region, const Tile<Real>& tile) {
    write_tile(y, problem.dtype, problem.y_layout, region, tile, {});
  });
}

}  // namespace

void run_blur(BlurProblem problem, void* y, Runtime& runtime) {
  if (problem.batch == 0) return;
  BlurAxis &height = problem.axes[1], &width = problem.axes[2];
  // In memory, one column is the same as one row.
  if (width.max.size == 1 && width.blur.output == 1) std::swap(height, width);
  const bool has_planes = problem.x_layout.block == 1 && problem.x_layout.channels >= 8;
  if ((!has_planes || width.max.size > kNarrowStrip) && blur_in_strips(problem, y, runtime)) return;
  if (!has_planes || width.max.size > kNarrowBand) return blur_in_bands(problem, y, runtime);
  if (problem.dtype == DType::kFloat64) return blur_with_channels_last<double>(problem, y, runtime);
  blur_with_channels_last<float>(problem, y, runtime);
}

ONNXSHIFT_TARGET_END
