#include "deform_conv/image.h"

#include <algorithm>

#include "simd/tile.h"

ONNXSHIFT_TARGET_BEGIN

Grid::Grid(const DeformProblem& problem) : step{}, origin(1), cells(1) {
  int64_t pitch = 1;
  for (int a = kMaxRank - 1; a >= kMaxRank - problem.rank; --a) {
    step[a] = pitch;
    origin += pitch;
    cells += pitch * problem.axes[a].size;
    pitch *= problem.axes[a].size + 1;
  }
  cells = round_up(cells + origin, 16);  // keeps every slice aligned
}

template <class Real>
BorderedImages<Real>::BorderedImages(const DeformProblem& problem, const Plan& plan, int64_t count,
                                     Scratch& scratch)
    : grid(problem),
      problem_(problem),
      plan_(plan),
      image_elements_(elements_per_image(problem, plan)),
      data_(scratch.take<Real>(checked_product({count, image_elements_}))) {}

template <class Real>
void BorderedImages<Real>::fill(int64_t first, int64_t count, Runtime& runtime) {
  first_ = first;
  constexpr int64_t kPiece = 512, kTaskElements = 32 * 1024;
  const int64_t height = problem_.axes[1].size, width = problem_.axes[2].size;
  const int64_t rows = problem_.axes[0].size * height, pieces = ceil_div(width, kPiece),
                slices = plan_.slices.size();
  const auto row_start = [&](int64_t row) {
    return row == rows ? grid.cells : grid.origin + row / height * grid.step[0] + row % height * grid.step[1];
  };
  const int64_t grain = kTaskElements / (std::min(width, kPiece) * plan_.slices.front().pitch + 64);
  parallel_ranges(runtime, count * slices * rows * pieces, grain, [&](int64_t begin, int64_t end, Scratch&) {
    int64_t x = begin % pieces * kPiece, row = begin / pieces % rows, plane = begin / pieces / rows;
    for (int64_t remaining = end - begin; remaining > 0; ++plane, row = 0) {
      const int64_t image = first + plane / slices;
      const Slice& slice = plan_.slices[plane % slices];
      Real* const target = data(image, slice);
      const auto zero = [&](int64_t from, int64_t to) {
        std::fill(target + from * slice.pitch, target + to * slice.pitch, Real{});
      };
      if (row == 0 && x == 0) zero(0, grid.origin);
      for (int64_t start = row_start(row); remaining > 0 && row < rows; --remaining) {
        const int64_t pixels = std::min(kPiece, width - x);
        if (slice.pitch > slice.width) zero(start + x, start + x + pixels);
        // With one channel the two orders are the same in memory, and the channel-major one is a plain copy.
        read_tile<Real>(problem_.x, problem_.dtype, problem_.x_layout,
                        {image, slice.channel, slice.width, row * width + x, pixels},
                        {target + (start + x) * slice.pitch, slice.pitch,
                         slice.pitch == 1 ? Order::kChannelMajor : Order::kPixelMajor});
        x += pixels;
        if (x < width) continue;
        const int64_t next = row_start(++row);
        zero(start + width, next);
        start = next;
        x = 0;
      }
    }
  });
}

template class BorderedImages<float>;
template class BorderedImages<double>;

ONNXSHIFT_TARGET_END
