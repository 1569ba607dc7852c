// Chooses a blur's method, and the view of the tensors that fills its vectors.
#include "blur_pool/cpu.h"

#include "simd/reorder.h"

ONNXSHIFT_TARGET_BEGIN
namespace {

// Rows up to these widths leave too much of a vector unused, in strips and in bands.
constexpr int kNarrowStrip = 2, kNarrowBand = 32;
// Planes of up to this many pixels do not repay the setup of a strip, or of a band.
constexpr int kTinyPlane = 16, kSmallPlane = 64;

// Along an axis of one pixel, the max changes nothing, and a zero border leaves a single tap.
void shorten_windows(BlurProblem& problem) {
  problem.has_max = false;
  for (BlurAxis& axis : problem.axes) {
    if (axis.max.size == 1 && axis.max.output == 1) {
      axis.max = {};
      const Window blur = axis.blur;
      if (problem.border == Border::kZero && blur.output == 1 && blur.pad >= 0 && blur.pad < blur.kernel) {
        axis.taps[0] = axis.taps[blur.pad];
        axis.blur = {};
      }
    }
    problem.has_max |= axis.max.kernel > 1;
  }
}

template <class Real>
void blur_with_channels_last(const BlurProblem& problem, void* y, Runtime& runtime) {
  const int64_t batch = problem.batch, channels = problem.x_layout.channels;
  Scratch scratch(runtime);
  BlurProblem last = problem;
  last.dtype = kDTypeOf<Real>;
  last.x_layout.block = last.y_layout.block = channels;
  if (problem.scale) last.scale = per_channel<Real>(problem, problem.scale, 1, scratch);
  if (problem.bias) last.bias = per_channel<Real>(problem, problem.bias, 0, scratch);
  // An image of one pixel has its channels last already.
  const auto is_ready = [&](const Layout& layout) {
    return layout.pixels == 1 && problem.dtype == last.dtype;
  };
  if (!is_ready(problem.x_layout))
    last.x =
        copy_to_blocks<Real>(problem.x, problem.dtype, batch, problem.x_layout, channels, scratch, runtime);
  if (is_ready(problem.y_layout)) return blur_in_bands(last, y, runtime);
  Real* blurred = take_images<Real>(scratch, batch, last.y_layout);
  blur_in_bands(last, blurred, runtime);
  copy_from_blocks(blurred, channels, y, problem.dtype, batch, problem.y_layout, runtime);
}

}  // namespace

void run_blur(BlurProblem problem, void* y, Runtime& runtime) {
  if (problem.batch == 0) return;
  shorten_windows(problem);
  BlurAxis &height = problem.axes[1], &width = problem.axes[2];
  // In memory, one column is the same as one row.
  if (width.max.size == 1 && width.blur.output == 1) std::swap(height, width);
  if (blur_in_blocks(problem, y, runtime)) return;
  const int64_t channels = problem.x_layout.channels;
  const bool has_planes = problem.x_layout.block == 1 && (channels >= 8 || channels > width.max.size);
  const bool narrow = has_planes && (width.max.size <= kNarrowStrip || problem.x_layout.pixels <= kTinyPlane);
  if (!narrow && blur_in_strips(problem, y, runtime)) return;
  if (!has_planes || (width.max.size > kNarrowBand && problem.x_layout.pixels > kSmallPlane))
    return blur_in_bands(problem, y, runtime);
  if (problem.dtype == DType::kFloat64) return blur_with_channels_last<double>(problem, y, runtime);
  blur_with_channels_last<float>(problem, y, runtime);
}

ONNXSHIFT_TARGET_END
