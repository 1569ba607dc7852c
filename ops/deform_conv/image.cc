#include "deform_conv/image.h"

#include <algorithm>

#include "simd/shuffle.h"
#include "simd/tile.h"

ONNXSHIFT_TARGET_BEGIN
namespace {

constexpr int64_t kPiece = 512, kBandPixels = 96, kTaskElements = 32 * 1024;

// With one channel the two orders are the same in memory, and the channel-major one is a plain copy.
Order order_of(const Slice& slice) { return slice.pitch == 1 ? Order::kChannelMajor : Order::kPixelMajor; }

// The lanes of two vectors in turn, from their first (0) or second (1) halves.
template <int Half>
struct Interleave {
  static constexpr int source(int lane) { return lane / 2 + (Half + lane % 2 * 2) * kLanes<float> / 2; }
};

// Makes pixels of `Pitch` channels, fewer than a vector has lanes, from `channels` planes. A whole transpose
// would mostly move padding.
template <int Pitch>
void interleave_planes(const float* from, int64_t plane, int channels, int64_t pixels, float* to) {
  constexpr int L = kLanes<float>;
  for (int64_t p = 0; p < pixels; p += L) {
    Vec<float> rows[Pitch], mixed[Pitch];
    unroll<Pitch>([&](auto c) ONNXSHIFT_LAMBDA {
      prefetch(uintptr_t(from) + (c * plane + p) * sizeof(float) + 512);
      rows[c] = c < channels ? load_up_to(from + c * plane + p, pixels - p) : Vec<float>{};
    });
    unroll<Pitch == 4 ? 2 : 3>([&](auto) ONNXSHIFT_LAMBDA {
      unroll<Pitch>([&](auto i) ONNXSHIFT_LAMBDA {
        mixed[i] = shuffle<Interleave<i % 2>, float>(rows[i / 2], rows[i / 2 + Pitch / 2]);
      });
      unroll<Pitch>([&](auto i) ONNXSHIFT_LAMBDA { rows[i] = mixed[i]; });
    });
    unroll<Pitch>([&](auto i) ONNXSHIFT_LAMBDA {
      const int64_t at = p * Pitch + i * L, rest = opaque(pixels * Pitch - at);
      prefetch(uintptr_t(to + at) + 2048);
      if (rest > 0) store_up_to(to + at, rows[i], rest);
    });
  }
}

// Writes [pixel][the slice's pitch], with zeros past its channels.
template <class Real>
void copy_pixels(const DeformProblem& problem, int64_t image, const Slice& slice, int64_t first,
                 int64_t pixels, Real* to) {
  const Layout& layout = problem.x_layout;
  if constexpr (std::is_same_v<Real, float> && kLanes<Real> > 4) {
    if (problem.dtype == DType::kFloat32 && layout.block == 1 && slice.pitch > 1 &&
        slice.pitch < kLanes<Real>) {
      const float* const from = static_cast<const float*>(problem.x) +
                                (image * layout.channels + slice.channel) * layout.pixels + first;
      const auto interleave = slice.pitch == 4 ? interleave_planes<4> : interleave_planes<kLanes<Real> / 2>;
      return interleave(from, layout.pixels, slice.width, pixels, to);
    }
  }
  if (slice.pitch > slice.width) std::fill_n(to, pixels * slice.pitch, Real{});
  read_tile<Real>(problem.x, problem.dtype, layout, {image, slice.channel, slice.width, first, pixels},
                  {to, slice.pitch, order_of(slice)});
}

}  // namespace

Grid::Grid(const DeformProblem& problem) : step{}, origin(1), cells(1) {
  int64_t pitch = 1;
  for (int a = kMaxRank - 1; a >= kMaxRank - problem.rank; --a) {
    step[a] = pitch;
    origin += pitch;
    cells += pitch * problem.axes[a].size;
    pitch *= problem.axes[a].size + 1;
  }
  cells += origin;
  if (cells > 64) cells = round_up(cells, 16);  // keeps every slice aligned
}

template <class Real>
BorderedImages<Real>::BorderedImages(const DeformProblem& problem, const Plan& plan, int64_t count,
                                     Scratch& scratch)
    : grid(problem),
      problem_(problem),
      plan_(plan),
      count_(count),
      data_(scratch.take<Real>(checked_product({count, elements_per_image(problem, plan)}))) {}

template <class Real>
void BorderedImages<Real>::fill(int64_t first, int64_t count, Runtime& runtime) {
  first_ = first;
  problem_.axes[2].size < kLanes<Real> ? fill_narrow_rows(count, runtime) : fill_rows(count, runtime);
}

// Rows are numbered through all depths. The one past the last begins where the image ends.
template <class Real>
int64_t BorderedImages<Real>::row_start(int64_t row) const {
  const int64_t height = problem_.axes[1].size;
  if (row == problem_.axes[0].size * height) return grid.cells;
  return grid.origin + row / height * grid.step[0] + row % height * grid.step[1];
}

// A row would not fill a vector, so many are read at once, and then moved apart.
template <class Real>
void BorderedImages<Real>::fill_narrow_rows(int64_t count, Runtime& runtime) {
  const int64_t height = problem_.axes[1].size, width = problem_.axes[2].size,
                rows = problem_.axes[0].size * height;
  const int64_t band = std::min(rows, kBandPixels / width), bands = ceil_div(rows, band);
  const int64_t grain = kTaskElements / ((band + 1) * (width + 1) * plan_.slices.front().pitch + 256);
  parallel_ranges(
      runtime, plan_.slices.size() * count * bands, grain, [&](int64_t begin, int64_t end, Scratch&) {
        alignas(kVectorBytes) Real staging[kBandPixels * kWidestSlice * kLanes<Real>];
        for (int64_t index = begin; index < end; ++index) {
          const Slice& slice = plan_.slices[index / bands / count];
          const int64_t image = first_ + index / bands % count, pitch = slice.pitch;
          const int64_t first_row = index % bands * band, end_row = std::min(rows, first_row + band);
          const int64_t pixels = (end_row - first_row) * width;
          copy_pixels(problem_, image, slice, first_row * width, pixels, staging);
          Real* const target = data(image, slice);
          std::fill(target + (first_row ? row_start(first_row) : 0) * pitch,
                    target + row_start(end_row) * pitch, Real{});
          const Real* from = staging;
          const int64_t length = width * pitch, step = grid.step[1] * pitch;
          for (int64_t row = first_row; row < end_row;) {
            Real* to = target + row_start(row) * pitch;
            for (const int64_t last = std::min(end_row, round_up(row + 1, height)); row < last;
                 ++row, from += length, to += step) {
              for (int64_t at = 0; at < length; at += kLanes<Real>)
                store_up_to(to + at, load_up_to(from + at, length - at), length - at);
            }
          }
        }
      });
}

template <class Real>
void BorderedImages<Real>::fill_rows(int64_t count, Runtime& runtime) {
  const int64_t height = problem_.axes[1].size, width = problem_.axes[2].size;
  const int64_t rows = problem_.axes[0].size * height, pieces = ceil_div(width, kPiece),
                slices = plan_.slices.size();
  const int64_t grain = kTaskElements / (std::min(width, kPiece) * plan_.slices.front().pitch + 64);
  parallel_ranges(runtime, count * slices * rows * pieces, grain, [&](int64_t begin, int64_t end, Scratch&) {
    int64_t x = begin % pieces * kPiece, row = begin / pieces % rows, plane = begin / pieces / rows;
    for (int64_t remaining = end - begin; remaining > 0; ++plane, row = 0) {
      const int64_t image = first_ + plane / slices;
      const Slice& slice = plan_.slices[plane % slices];
      Real* const target = data(image, slice);
      const auto zero = [&](int64_t from, int64_t to) {
        std::fill(target + from * slice.pitch, target + to * slice.pitch, Real{});
      };
      if (row == 0 && x == 0) zero(0, grid.origin);
      for (int64_t start = row_start(row); remaining > 0 && row < rows; --remaining) {
        const int64_t pixels = std::min(kPiece, width - x);
        copy_pixels(problem_, image, slice, row * width + x, pixels, target + (start + x) * slice.pitch);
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
