#include "deform_conv/sampler.h"

#include <algorithm>
#include <cmath>

#include "simd/shuffle.h"
#include "simd/tile.h"

ONNXSHIFT_TARGET_BEGIN
namespace {

// To float32 accuracy, in either type.
template <class Real>
ONNXSHIFT_INLINE Vec<Real> sigmoid(Vec<Real> x) {
  if constexpr (sizeof(Real) == 8) {  // the series below has only the accuracy of float32
    for (int lane = 0; lane < kLanes<Real>; ++lane) x[lane] = 1 / (1 + std::exp(-x[lane]));
    return x;
  }
  using Int = IntOf<Real>;
  constexpr int kMantissa = sizeof(Real) == 4 ? 23 : 52;
  constexpr Real kLimit = 30, kRounder = Int{3} << (kMantissa - 1);
  Vec<Real> t = x > kLimit ? splat(-kLimit) : -x;
  t = t > kLimit ? splat(kLimit) : t;
  // exp(t) = 2^n exp(r). Adding kRounder leaves n, rounded, in the low bits.
  const Vec<Real> shifted = t * Real(1.4426950408889634) + kRounder, n = shifted - kRounder;
  const Vec<Real> r = t - n * Real(0.693359375) + n * Real(2.1219444005469057e-4);
  Vec<Real> series = splat(Real(1.0 / 720));
  for (Real term : {Real(1.0 / 120), Real(1.0 / 24), Real(1.0 / 6), Real(0.5), Real(1), Real(1)}) {
    series = series * r + term;
  }
  using Bits = Vec<std::make_unsigned_t<Int>>;
  const Vec<Real> power = Vec<Real>((Bits(shifted) << kMantissa) + Bits(splat(Real(1))));
  return x < -kLimit ? Vec<Real>{} : 1 / (1 + series * power);
}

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
  anchors_ = scratch.take<Int>((kMaxRank + 1) * kTilePixels + 2 * table);
  cells_ = anchors_ + (kMaxRank + 1) * kTilePixels;
  kept_ = cells_ + table;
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
  const auto read = [&](const void* tensor, const Layout& layout, int64_t channel, int count, Real* to) {
    if (!tensor) return;
    for_each_image<Real>(layout, {image_, channel, count, first_pixel_, pixels_},
                         {to, kTilePixels, Order::kChannelMajor},
                         [&](const Region& region, const Tile<Real>& tile) {
                           read_tile(tensor, problem_.dtype, layout, region, tile);
                         });
  };
  read(problem_.offset, problem_.offset_layout, first * problem_.rank, step.taps * problem_.rank, offsets_);
  read(problem_.mask, problem_.mask_layout, problem_.mask_logits_at + first, step.taps, masks_);
  with_constant<2, 1, 3>(problem_.rank, [&](auto rank) {
    grid_.bordered ? locate_in<rank, true>(step) : locate_in<rank, false>(step);
  });
}

template <class Real>
template <int Rank, bool Bordered>
void Sampler<Real>::locate_in(const Step& step) {
  using Cells = Vec<std::make_unsigned_t<Int>>;  // an outside sample's index may wrap before it is dropped
  const Real scale = problem_.offset_scale;
  const bool logits = problem_.mask_logits_at > 0, plain = !problem_.offset;
  const int corners = plain ? 1 : 1 << Rank, pixels = pixels_;
  const Grid grid = grid_;
  const int sizes[] = {problem_.axes[0].size, problem_.axes[1].size, problem_.axes[2].size};
  const Int* anchors = anchors_;
  for (int t = 0; t < step.taps; ++t) {
    const Tap tap = taps_[step.tap + t];
    const Real *offsets = offsets_ + t * Rank * kTilePixels, *masks = masks_ + t * kTilePixels;
    Real* weights = weights_ + t * corners * kTilePixels;
    Int* cells = cells_ + t * kTilePixels;
    for (int p = 0; p < pixels; p += kLanes<Real>) {
      Vec<Real> weight[1 << Rank];
      weight[0] = logits ? sigmoid<Real>(load(masks + p)) : load(masks + p);
      Cells cell = Cells(load(anchors + kMaxRank * kTilePixels + p));
      Vec<Int> lowest{}, kept = splat(Int{1});
      unroll<Rank>([&](auto bit) ONNXSHIFT_LAMBDA {
        constexpr int a = kMaxRank - 1 - bit;
        const Vec<Real> delta =
            (load(offsets + tap.component[a] * kTilePixels + p) + Real(tap.lead[a])) * scale;
        const auto position = locate(load(anchors + a * kTilePixels + p) + tap.shift[a], delta, sizes[a]);
        Vec<Int> first = position.cell;
        Vec<Real> low = 1 - position.fraction, high = position.fraction;
        if constexpr (!Bordered) {
          // A cell that overhangs the image moves in by one pixel, and so its two corners change places.
          // On an axis of one pixel, the second corner never counts.
          const Vec<Int> pair = splat(Int{sizes[a] > 1 ? -1 : 0});
          const Vec<Int> before = first < 0, after = (first == sizes[a] - 1) & pair;
          kept = (kept & ~after) | (kept & ~before & pair) << (1 << bit);
          first += after - before;
          high = before | after ? low : high;
          low = before | after ? position.fraction : low;
        }
        cell += bit ? Cells(first) * std::make_unsigned_t<Int>(grid.step[a]) : Cells(first);
        lowest = position.cell < lowest ? position.cell : lowest;
        unroll<(1 << bit)>([&](auto corner) ONNXSHIFT_LAMBDA {
          weight[corner + (1 << bit)] = weight[corner] * high;
          weight[corner] *= low;
        });
      });
      store(cells + p, lowest == kOutside ? Vec<Int>{} : Vec<Int>(cell));
      if (!Bordered) store(kept_ + t * kTilePixels + p, lowest == kOutside ? Vec<Int>{} : kept);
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

// Two corners that are neighbours in a row move as one scalar, which beats the processors' own gathers.
template <class Real>
void Sampler<Real>::gather(const Real* plane, Real* to, int64_t tap_pitch) const {
  constexpr int L = kLanes<Real>;
  with_constant<2, 1, 4>(1 << (problem_.rank - 1), [&](auto rows) {
    constexpr int kRows = rows;
    const int pixels = round_up(pixels_, L);
    const bool bordered = grid_.bordered;
    const Real* const starts[] = {plane, plane + grid_.step[1], plane + grid_.step[0],
                                  plane + grid_.step[0] + grid_.step[1]};
    alignas(kVectorBytes) Real pairs[kRows][2 * kTilePixels];
    for (int tap = 0; tap < tap_count_; ++tap) {
      const Int* cells = cells_ + tap * kTilePixels;
      const Real* weights = weights_ + tap * 2 * kRows * kTilePixels;
      with_constant<2, 1>(bordered || problem_.axes[2].size > 1 ? 2 : 1, [&](auto count) ONNXSHIFT_LAMBDA {
        constexpr size_t kBytes = count * sizeof(Real);
        if (count == 1) __builtin_memset(pairs, 0, sizeof pairs);
#pragma GCC unroll 4
        for (int p = 0; p < pixels; ++p) {
          const int64_t cell = cells[p];
          unroll<kRows>(
              [&](auto r) ONNXSHIFT_LAMBDA { __builtin_memcpy(pairs[r] + 2 * p, starts[r] + cell, kBytes); });
        }
      });
      with_constant<1, 0>(bordered, [&](auto keeps_all) ONNXSHIFT_LAMBDA {
        for (int p = 0; p < pixels; p += L) {
          const Vec<Int> kept = keeps_all ? splat(Int{-1}) : load(kept_ + tap * kTilePixels + p);
          Vec<Real> sum{};
          unroll<2 * kRows>([&](auto corner) ONNXSHIFT_LAMBDA {
            const Real* pair = pairs[corner / 2] + 2 * p;
            const Vec<Real> value = shuffle<Alternate<corner % 2>, Real>(load(pair), load(pair + L));
            sum +=
                load(weights + corner * kTilePixels + p) * ((kept & 1 << corner) != 0 ? value : Vec<Real>{});
          });
          store(to + tap * tap_pitch + p, sum);
        }
      });
    }
  });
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
