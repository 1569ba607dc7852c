#include "deform_conv/sampler.h"

#include <algorithm>

#include "deform_conv/corners.h"
#include "simd/tile.h"

ONNXSHIFT_TARGET_BEGIN
namespace {

// Bilinear blends of `Count` vectors of `Bytes` each, from the cells that a tile's taps landed in.
template <class Real, int Corners, int Bytes, int Count>
struct Blender {
  using V = Vec<Real, Bytes>;
  static constexpr int kCount = Count, kWidth = Bytes / sizeof(Real), kPitch = Count * kWidth;

  const Real* image;
  int64_t row, plane;  // the steps to the next row and the next depth
  const IntOf<Real>* cells;
  const Real* weights;

  ONNXSHIFT_INLINE static V read(const Real* from) { return load<Bytes>(from); }

  // Calls use(vector index, blended vector).
  template <class Use>
  ONNXSHIFT_INLINE void sample(int tap, int pixel, Use&& use) const {
    const Real* cell = image + int64_t{cells[tap * kTilePixels + pixel]} * kPitch;
    V blended[Count];
    unroll<Corners>([&](auto corner) ONNXSHIFT_LAMBDA {
      const Real weight = weights[(tap * Corners + corner) * kTilePixels + pixel];
      const Real* from = cell + (corner & 1 ? kPitch : 0) + (corner & 2 ? row : 0) + (corner & 4 ? plane : 0);
      unroll<Count>([&](auto v) ONNXSHIFT_LAMBDA {
        blended[v] =
            corner ? blended[v] + weight * read(from + v * kWidth) : weight * read(from + v * kWidth);
      });
    });
    unroll<Count>([&](auto v) ONNXSHIFT_LAMBDA { use(v, blended[v]); });
  }
};

}  // namespace

template <class Real>
Sampler<Real>::Sampler(const DeformProblem& problem, const Grid& grid, const Tap* taps, int64_t image,
                       int64_t first_pixel, int pixels, Scratch& scratch)
    : problem_(problem), grid_(grid), taps_(taps), image_(image), first_pixel_(first_pixel), pixels_(pixels) {
  const int64_t table = std::min(problem.taps, kStepTaps) * kTilePixels;
  anchors_ = scratch.take<Int>((kMaxRank + 1) * kTilePixels + table);
  cells_ = anchors_ + (kMaxRank + 1) * kTilePixels;

  offsets_ = scratch.take<Real>(table * (problem.rank + 1 + (1 << problem.rank)));
  masks_ = offsets_ + table * problem.rank;
  weights_ = masks_ + table;
  // Lanes past the last pixel are located too, from zeros.
  if (pixels % kLanes<Real> || !problem.offset) std::fill(offsets_, weights_, Real{});
  if (!problem.mask) std::fill(masks_, weights_, Real{1});

  const DeformAxis* axes = problem.axes;
  int x = first_pixel % axes[2].output, y = first_pixel / axes[2].output % axes[1].output,
      z = first_pixel / axes[2].output / axes[1].output;
  Int origin = grid.origin;
  for (int p = 0, run; p < pixels; p += run, x = 0) {
    run = std::min(pixels - p, axes[2].output - x);
    const int depth = z * axes[0].stride - axes[0].pad, top = y * axes[1].stride - axes[1].pad;
    const int first = x * axes[2].stride - axes[2].pad, stride = axes[2].stride;
    for (int i = 0; i < run; ++i) {
      anchors_[p + i] = depth;
      anchors_[kTilePixels + p + i] = top;
      anchors_[2 * kTilePixels + p + i] = first + i * stride;
      anchors_[3 * kTilePixels + p + i] = origin;
    }
    if (++y == axes[1].output) y = 0, ++z;
    if (z == axes[0].output && p + run < pixels) z = 0, origin += grid.cells;
  }
  for (int a = 0; a <= kMaxRank; ++a)
    std::fill_n(anchors_ + a * kTilePixels + pixels, kTilePixels - pixels, a < kMaxRank ? 0 : origin);
}

template <class Real>
void Sampler<Real>::locate_taps(const Step& step, const Slice& slice) {
  if (slice.offset_group == located_group_ && step.tap == located_tap_) return;
  located_group_ = slice.offset_group;
  located_tap_ = step.tap;
  tap_count_ = step.taps;
  const int64_t first = slice.offset_group * problem_.taps + step.tap;
  // Whole vectors of a channels-first tensor are used where they lie.
  const auto read = [&](const void* tensor, const Layout& layout, int64_t channel, int count, Real* copy) {
    if (!tensor) return Field{copy, kTilePixels};
    if (layout.block == 1 && problem_.dtype == kDTypeOf<Real> &&
        first_pixel_ + round_up(pixels_, kLanes<Real>) <= layout.pixels) {
      return Field{static_cast<const Real*>(tensor) + (image_ * layout.channels + channel) * layout.pixels +
                       first_pixel_,
                   layout.pixels};
    }
    for_each_image<Real>(layout, {image_, channel, count, first_pixel_, pixels_},
                         {copy, kTilePixels, Order::kChannelMajor},
                         [&](const Region& region, const Tile<Real>& tile) {
                           read_tile(tensor, problem_.dtype, layout, region, tile);
                         });
    return Field{copy, kTilePixels};
  };
  const Field offsets = read(problem_.offset, problem_.offset_layout, first * problem_.rank,
                             step.taps * problem_.rank, offsets_);
  const Field masks =
      read(problem_.mask, problem_.mask_layout, problem_.mask_logits_at + first, step.taps, masks_);
  with_constant<2, 1, 3>(problem_.rank, [&](auto rank) { locate_in<rank>(step, offsets, masks); });
}

template <class Real>
template <int Rank>
void Sampler<Real>::locate_in(const Step& step, const Field all_offsets, const Field all_masks) {
  using Cells = Vec<std::make_unsigned_t<Int>>;  // an outside sample's index may wrap before it is dropped
  const Real scale = problem_.offset_scale;
  const bool logits = problem_.mask_logits_at > 0, plain = !problem_.offset;
  const int corners = plain ? 1 : 1 << Rank, pixels = pixels_;
  const Grid grid = grid_;
  const int sizes[] = {problem_.axes[0].size, problem_.axes[1].size, problem_.axes[2].size};
  const Int* anchors = anchors_;
  for (int t = 0; t < step.taps; ++t) {
    const Tap tap = taps_[step.tap + t];
    const Real *offsets = all_offsets.data + t * Rank * all_offsets.pitch,
               *masks = all_masks.data + t * all_masks.pitch;
    Real* weights = weights_ + t * corners * kTilePixels;
    Int* cells = cells_ + t * kTilePixels;
    for (int p = 0; p < pixels; p += kLanes<Real>) {
      Vec<Real> weight[1 << Rank];
      weight[0] = logits ? sigmoid<Real>(load(masks + p)) : load(masks + p);
      Cells cell = Cells(load(anchors + kMaxRank * kTilePixels + p));
      Vec<Int> outside{};
      unroll<Rank>([&](auto bit) ONNXSHIFT_LAMBDA {
        constexpr int a = kMaxRank - 1 - bit;
        const Vec<Real> delta =
            (load(offsets + tap.component[a] * all_offsets.pitch + p) + Real(tap.lead[a])) * scale;
        const auto position =
            locate_lanes<Real>(load(anchors + a * kTilePixels + p) + tap.shift[a], delta, sizes[a]);
        const Vec<Int> first = position.cell;
        const Vec<Real> low = 1 - position.fraction, high = position.fraction;
        cell += bit ? Cells(first) * std::make_unsigned_t<Int>(grid.step[a]) : Cells(first);
        outside |= position.outside;
        unroll<(1 << bit)>([&](auto corner) ONNXSHIFT_LAMBDA {
          weight[corner + (1 << bit)] = weight[corner] * high;
          weight[corner] *= low;
        });
      });
      store(cells + p, Vec<Int>(cell) & ~(outside >> (8 * sizeof(Int) - 1)));
      unroll<(1 << Rank)>([&](auto corner) ONNXSHIFT_LAMBDA {
        if (corner == 0 || !plain) store(weights + corner * kTilePixels + p, weight[corner]);
      });
    }
  }
}

// Calls `body` with the Blender for this rank and this slice's pitch.
template <class Real>
template <class Body>
void Sampler<Real>::with_shape(const Slice& slice, Body&& body) const {
  constexpr int B = kVectorBytes;
  with_constant<4, 2, 8, 1>(problem_.offset ? 1 << problem_.rank : 1, [&](auto corners) {
    with_constant<2 * B, B, 4 * B, 3 * B, 32, 16>(slice.pitch * sizeof(Real), [&](auto bytes) {
      constexpr int kBytes = std::min<int>(bytes, B);
      body(Blender<Real, decltype(corners)::value, kBytes, bytes / kBytes>{
          nullptr, grid_.step[1] * slice.pitch, grid_.step[0] * slice.pitch, cells_, weights_});
    });
  });
}

// Pixels are the outer loop: the taps of neighbouring pixels read the same few cache lines.
template <class Real>
void Sampler<Real>::blend(const Real* image, const Slice& slice, Real* to, int64_t pixel_pitch) const {
  with_shape(slice, [&](auto blender) __attribute__((noinline)) {
    blender.image = image;
    const int pixels = pixels_, taps = tap_count_;
    const int64_t width = slice.width, pitch = pixel_pitch;
    Real* row = to;
    for (int pixel = 0; pixel < pixels; ++pixel, row += pitch) {
      for (int tap = 0; tap < taps; ++tap) {
        blender.sample(tap, pixel, [&](int v, auto value) ONNXSHIFT_LAMBDA {
          store(row + tap * width + v * blender.kWidth, value);
        });
      }
    }
  });
}

template <class Real>
void Sampler<Real>::blend_weighted(const Real* image, const Slice& slice, const Real* weights,
                                   const Real* start, int64_t start_pitch, Real* sums) const {
  with_shape(slice, [&](auto blender) __attribute__((noinline)) {
    using B = decltype(blender);
    blender.image = image;
    for (int pixel = 0, pixels = pixels_, taps = tap_count_; pixel < pixels; ++pixel) {
      typename B::V sum[B::kCount];
      unroll<B::kCount>(
          [&](auto v) ONNXSHIFT_LAMBDA { sum[v] = B::read(start + pixel * start_pitch + v * B::kWidth); });
      for (int tap = 0; tap < taps; ++tap) {
        blender.sample(tap, pixel, [&](int v, auto value) ONNXSHIFT_LAMBDA {
          sum[v] += value * B::read(weights + tap * B::kPitch + v * B::kWidth);
        });
      }
      unroll<B::kCount>([&](auto v)
                            ONNXSHIFT_LAMBDA { store(sums + pixel * B::kPitch + v * B::kWidth, sum[v]); });
    }
  });
}

template <class Real>
void Sampler<Real>::gather(const Real* plane, Real* to, int64_t tap_pitch) const {
  const int rows = 1 << (problem_.rank - 1), pixels = pixels_;
  const Real* const starts[] = {plane, plane + grid_.step[1], plane + grid_.step[0],
                                plane + grid_.step[0] + grid_.step[1]};
  for (int tap = 0; tap < tap_count_; ++tap) {
    const Int* cells = cells_ + tap * kTilePixels;
    const Real* weights = weights_ + tap * 2 * rows * kTilePixels;
    for (int p = 0; p < pixels; p += kLanes<Real>) {
      Vec<Real> sum{};
#pragma GCC unroll 1
      for (int row = 0; row < rows; ++row) {
        Vec<Real> corners[2];
        gather_pairs(starts[row], cells + p, corners);
        sum += load(weights + 2 * row * kTilePixels + p) * corners[0];
        sum += load(weights + (2 * row + 1) * kTilePixels + p) * corners[1];
      }
      store(to + tap * tap_pitch + p, sum);
    }
  }
}

template <class Real>
void Sampler<Real>::queue(const Step& step, const Slice& slice, const Real* image, bool next_tile,
                          Lookahead& lookahead) const {
  const int64_t first = slice.offset_group * problem_.taps + step.tap,
                pixel = first_pixel_ + (next_tile ? pixels_ : 0);
  const auto queue_field = [&](const void* tensor, const Layout& layout, int64_t channel, int count) {
    // Only the first slice of an offset group reads them.
    if (!tensor || slice.channel != slice.offset_group * (problem_.channels / problem_.offset_group)) return;
    lookahead.add(tensor, problem_.dtype, layout, {image_, channel, count, pixel, pixels_});
  };
  queue_field(problem_.offset, problem_.offset_layout, first * problem_.rank, step.taps * problem_.rank);
  queue_field(problem_.mask, problem_.mask_layout, problem_.mask_logits_at + first, step.taps);
  if (step.tap > 0) return;

  // Earlier tiles have read the rows above. These are the ones that offsets of a few pixels reach first.
  constexpr int64_t kRows = 5, kMargin = 4;
  const auto cell = [&](int at) {
    int64_t index = grid_.origin;
    for (int a = 0; a < kMaxRank; ++a) index += anchors_[a * kTilePixels + at] * grid_.step[a];
    return index;
  };
  const int64_t row = grid_.step[1], length = cell(pixels_ - 1) - cell(0) + 1, run = length + 2 * kMargin;
  const int64_t below = (problem_.axes[1].kernel - 1) * problem_.axes[1].dilation + 2;
  const int64_t begin = cell(0) + (next_tile ? length : 0) + below * row - kMargin / 2,
                bytes = slice.pitch * sizeof(Real);
  if (run >= row) return lookahead.add(image, begin * bytes, (run + (kRows - 1) * row) * bytes);
  for (int r = 0; r < kRows; ++r) lookahead.add(image, (begin + r * row) * bytes, run * bytes);
}

template class Sampler<float>;
template class Sampler<double>;

ONNXSHIFT_TARGET_END
