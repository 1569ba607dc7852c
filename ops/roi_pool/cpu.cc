// A bin's mean is separable: its samples merge into one weight for each row and one for each column, so a
// pixel is read once however many samples share it. Vectors then run along the rows of X, or, where many
// boxes repay a channels-last copy, along the channels.
#include "roi_pool/cpu.h"

#include <algorithm>

#include "core/scratch.h"
#include "roi_pool/sampling.h"
#include "simd/shuffle.h"
#include "simd/tile.h"

ONNXSHIFT_TARGET_BEGIN
namespace {

template <class Real>
struct Bin {
  Samples<Real> y, x;
  bool empty() const { return y.first >= y.end || x.first >= x.end; }
};

template <class Stored, class Real = RealOf<Stored>>
Box<Real> read_box(const RoiProblem& problem, int64_t index) {
  Real roi[5];
  for (int n = 0; n < 5; ++n) roi[n] = widen(static_cast<const Stored*>(problem.rois)[5 * index + n]);
  return locate_box(problem, roi);
}

// `offset_at` is the index of the bin's x offset. A box that gives zeros has no samples.
template <class Stored, class Real>
ONNXSHIFT_INLINE Bin<Real> read_bin(const RoiProblem& problem, const Box<Real>& box, int i, int j,
                                    int64_t offset_at) {
  Real y = 0, x = 0;
  if (const auto* offset = static_cast<const Stored*>(problem.offset)) {
    x = widen(offset[offset_at]);
    y = widen(offset[offset_at + problem.axes[0].parts * problem.axes[1].parts]);
  }
  return {locate_bin(problem, box, 0, i, y), locate_bin(problem, box, 1, j, x)};
}

// The rows or the columns that a bin reads.
template <class Real>
class Lines {
 public:
  struct Line {
    int64_t at;
    Real weight;
  };

  Lines(const RoiProblem& problem, int axis, int64_t pitch, Scratch& scratch)
      : pitch_(pitch),
        lines_(scratch.take<Line>(problem.sampling_ratio ? 2 * problem.sampling_ratio
                                                         : problem.axes[axis].size)) {}

  ONNXSHIFT_INLINE void merge(const Samples<Real>& samples) {
    count_ = 0;
    for (int k = samples.first; k < samples.end; ++k) {
      const Neighbours<Real> pixels = samples.at(k);
      add(pixels.low * pitch_, pixels.low_weight * samples.weight);
      add(pixels.high * pitch_, pixels.high_weight * samples.weight);
    }
  }
  const Line* begin() const { return lines_; }
  const Line* end() const { return lines_ + count_; }

 private:
  // Where samples ascend, as they do unless their number is fixed, this finds every repeat.
  ONNXSHIFT_INLINE void add(int64_t at, Real weight) {
    if (count_ > 0 && lines_[count_ - 1].at == at) {
      lines_[count_ - 1].weight += weight;
    } else if (count_ > 1 && lines_[count_ - 2].at == at) {
      lines_[count_ - 2].weight += weight;
    } else {
      lines_[count_++] = {at, weight};
    }
  }

  int64_t pitch_;
  Line* lines_;
  int count_ = 0;
};

// The columns that a bin reads, as whole vectors of a row. A lane that it does not read has weight zero.
template <class Real>
class Spans {
 public:
  struct Span {
    Vec<Real> weights;
    int at;
  };

  Spans(const RoiProblem& problem, Scratch& scratch)
      : last_start_(std::max(problem.axes[1].size - L, 0)),
        spans_(scratch.take<Span>(std::max(problem.sampling_ratio, problem.axes[1].size / (L - 1) + 2))) {}

  ONNXSHIFT_INLINE void merge(const Samples<Real>& samples) {
    Vec<Real> lanes{};
    unroll<L>([&](auto lane) ONNXSHIFT_LAMBDA { lanes[int(lane)] = lane; });
    count_ = 0;
    for (int k = samples.first; k < samples.end;) {
      Real p = samples.clamped(k);
      const int start = std::min(int(p), last_start_);
      const Vec<Real> columns = lanes + Real(start);
      Vec<Real> weights{};
      do {
        const Vec<Real> rising = p - (columns - 1), falling = (columns + 1) - p;
        const Vec<Real> tent = rising < falling ? rising : falling;
        weights += tent > 0 ? tent : Vec<Real>{};
      } while (++k < samples.end && (p = samples.clamped(k)) <= start + L - 1 && p >= start);
      spans_[count_++] = {weights * samples.weight, start};
    }
  }
  const Span* begin() const { return spans_; }
  const Span* end() const { return spans_ + count_; }

 private:
  static constexpr int L = kLanes<Real>;
  int last_start_;
  Span* spans_;
  int count_ = 0;
};

// Stores the sum of each vector's lanes. A square of them at a time shares the shuffles.
template <class Stored, class Real = RealOf<Stored>>
class LaneSums {
 public:
  ONNXSHIFT_INLINE void add(Stored* to, Vec<Real> lanes) {
    targets_[count_] = to;
    vectors_[count_] = lanes;
    if (++count_ == L) flush();
  }

  void flush() {
    for (int left = L / 2; left > 0; left /= 2) {
      for (int n = 0; n < left; ++n) {
        const Vec<Real> a = vectors_[2 * n], b = vectors_[2 * n + 1];
        vectors_[n] = shuffle<Alternate<0>, Real>(a, b) + shuffle<Alternate<1>, Real>(a, b);
      }
    }
    Stored sums[L];
    store(sums, vectors_[0]);
    for (int n = 0; n < count_; ++n) *targets_[n] = sums[n];
    count_ = 0;
  }

 private:
  static constexpr int L = kLanes<Real>;
  Vec<Real> vectors_[L] = {};
  Stored* targets_[L];
  int count_ = 0;
};

struct Range {
  int64_t begin, end;
};

// Piece `index` of `pieces` nearly equal ones.
Range piece(int64_t count, int64_t pieces, int64_t index) {
  const int64_t size = ceil_div(count, pieces);
  return {std::min(count, index * size), std::min(count, (index + 1) * size)};
}

// Boxes read a plane at random. Where they touch much of it, fetching it in order first is far quicker.
template <class Stored>
ONNXSHIFT_INLINE void fetch_planes(const RoiProblem& problem, Range boxes, Range channels, int i, int j) {
  constexpr int64_t kLine = 64 / sizeof(Stored);
  const int64_t pixels = int64_t{problem.axes[0].size} * problem.axes[1].size;
  if (8 * kLine * (boxes.end - boxes.begin) < problem.batch * pixels) return;
  for (int64_t image = 0; image < problem.batch; ++image) {
    for (int64_t c = channels.begin; c < channels.end; ++c) {
      const Stored* plane = static_cast<const Stored*>(problem.x) + plane_index(problem, image, c, i, j);
      for (int64_t pixel = 0; pixel < pixels; pixel += kLine) __builtin_prefetch(plane + pixel, 0, 2);
    }
  }
}

// Bins are the outer loop: in DeformPSRoIPool, every box reads the same few planes for one bin.
template <class Stored, bool Narrow>
void pool_planes(const RoiProblem& problem, Range boxes, Range channels, Range some_bins, Stored* y,
                 Scratch& scratch) {
  using Real = RealOf<Stored>;
  const RoiAxis &down = problem.axes[0], &across = problem.axes[1];
  const int64_t bins = down.pooled * across.pooled, class_size = problem.channels / problem.classes;
  const int64_t channel_pitch = plane_index(problem, 0, 1, 0, 0), first_class = channels.begin / class_size;
  const int64_t class_pitch = offset_index(problem, 0, 1, 1, 0, 0);
  Box<Real>* located = scratch.take<Box<Real>>(boxes.end - boxes.begin);
  for (int64_t r = boxes.begin; r < boxes.end; ++r) located[r - boxes.begin] = read_box<Stored>(problem, r);
  Lines<Real> rows(problem, 0, across.size, scratch);
  Spans<Real> spans(problem, scratch);
  LaneSums<Stored> sums;

  for (int bin = some_bins.begin; bin < some_bins.end; ++bin) {
    const int i = bin / across.pooled, j = bin % across.pooled;
    const int64_t first_plane = plane_index(problem, 0, 0, i, j);
    if (bin == some_bins.begin || down.groups * across.groups > 1)
      fetch_planes<Stored>(problem, boxes, channels, i, j);
    const int64_t first_offset = offset_index(problem, 0, first_class, 1, i, j);
    for (int64_t r = boxes.begin; r < boxes.end; ++r) {
      const Box<Real>& box = located[r - boxes.begin];
      int64_t offset_at = first_offset + r * problem.classes * class_pitch,
              class_end = first_class * class_size;
      for (int64_t c = channels.begin; c < channels.end; offset_at += class_pitch) {
        const Bin<Real> samples = read_bin<Stored>(problem, box, i, j, offset_at);
        rows.merge(samples.y);
        spans.merge(samples.empty() ? Samples<Real>{} : samples.x);
        for (class_end += class_size; c < std::min(class_end, channels.end); ++c) {
          Vec<Real> total{};
          for (const auto& span : spans) {
            const int64_t plane = first_plane + (box.image * problem.channels + c) * channel_pitch;
            const Stored* top = static_cast<const Stored*>(problem.x) + plane + span.at;
            Vec<Real> columns{};
            for (const auto& row : rows) {
              columns += row.weight * (Narrow ? load_first(top + row.at, across.size) : load(top + row.at));
            }
            total += (span.weights > 0 ? columns : Vec<Real>{}) * span.weights;
          }
          sums.add(y + (r * problem.channels + c) * bins + bin, total);
        }
      }
    }
  }
  sums.flush();
}

template <class Stored>
void pool_in_place(const RoiProblem& problem, Stored* y, Runtime& runtime) {
  // A task's planes, offsets and outputs stay in cache. Only the channels of one class share any work.
  constexpr int64_t kBoxes = 1024, kChannels = 8;
  const int64_t shared =
      std::max(problem.channels / problem.classes, 64 / std::max<int64_t>(problem.boxes, 1));
  const int64_t box_pieces = ceil_div(problem.boxes, kBoxes);
  const int64_t channel_pieces = ceil_div(problem.channels, std::min(kChannels, shared));
  const auto pool =
      problem.axes[1].size < kLanes<RealOf<Stored>> ? pool_planes<Stored, true> : pool_planes<Stored, false>;
  // Tasks that split the bins write to the same cache lines, so they do only where there are too few others.
  const int64_t blocks = box_pieces * channel_pieces, bins = problem.axes[0].pooled * problem.axes[1].pooled;
  const int64_t bin_pieces = problem.boxes >= 32 ? std::min(bins, ceil_div(8, blocks)) : 1;
  parallel_for(runtime, blocks * bin_pieces, [&](int64_t task, Scratch& scratch) {
    pool(problem, piece(problem.boxes, box_pieces, task % box_pieces),
         piece(problem.channels, channel_pieces, task % blocks / box_pieces),
         piece(bins, bin_pieces, task / blocks), y, scratch);
  });
}

template <int Vectors, class Real>
ONNXSHIFT_INLINE void blend_channels(const Real* image, const Lines<Real>& rows, const Lines<Real>& columns,
                                     Real* to) {
  constexpr int L = kLanes<Real>;
  Vec<Real> totals[Vectors] = {};
  for (const auto& row : rows) {
    Vec<Real> sums[Vectors] = {};
    for (const auto& column : columns) {
      const Real* pixel = image + row.at + column.at;
      unroll<Vectors>([&](auto v) ONNXSHIFT_LAMBDA { sums[v] += column.weight * load(pixel + v * L); });
    }
    unroll<Vectors>([&](auto v) ONNXSHIFT_LAMBDA { totals[v] += row.weight * sums[v]; });
  }
  unroll<Vectors>([&](auto v) ONNXSHIFT_LAMBDA { store(to + v * L, totals[v]); });
}

// X in the order [image][pixel][channel], with zeros up to `pitch` channels.
template <class Real>
const Real* copy_channels_last(const RoiProblem& problem, int64_t pitch, Scratch& scratch, Runtime& runtime) {
  constexpr int64_t kPixels = 256;
  const int64_t pixels = int64_t{problem.axes[0].size} * problem.axes[1].size,
                pieces = ceil_div(pixels, kPixels);
  Real* copy = scratch.take<Real>(checked_product({problem.batch, pixels, pitch}));
  parallel_for(runtime, problem.batch * pieces, [&](int64_t task, Scratch&) {
    const int64_t image = task / pieces, first = task % pieces * kPixels,
                  count = std::min(kPixels, pixels - first);
    Real* to = copy + (image * pixels + first) * pitch;
    if (pitch != problem.channels) {
      for (int64_t pixel = 1; pixel <= count; ++pixel) store(to + pixel * pitch - kLanes<Real>, Vec<Real>{});
    }
    read_tile<Real>(problem.x, problem.dtype, {problem.channels, pixels, 1},
                    {image, 0, problem.channels, first, count}, {to, pitch, Order::kPixelMajor});
  });
  return copy;
}

// For one group and one class.
template <class Stored>
void pool_from_copy(const RoiProblem& problem, Stored* y, Runtime& runtime) {
  using Real = RealOf<Stored>;
  constexpr int64_t L = kLanes<Real>, kBins = 64, kChannels = 256, kVectors = kRegisters / 4;
  const RoiAxis &down = problem.axes[0], &across = problem.axes[1];
  const int64_t pitch = round_up(problem.channels, L), bins = down.pooled * across.pooled;
  const int64_t bin_pieces = ceil_div(bins, kBins), tiles = bin_pieces * ceil_div(pitch, kChannels);
  const int64_t tile_pitch = std::min(pitch, kChannels) + L;  // no power of two, for the transpose's sake
  Scratch shared(runtime);
  const Real* copy = copy_channels_last<Real>(problem, pitch, shared, runtime);

  const int64_t grain = 4 * kBins * kChannels / (std::min(bins, kBins) * tile_pitch);
  parallel_ranges(runtime, problem.boxes * tiles, grain, [&](int64_t begin, int64_t end, Scratch& scratch) {
    Lines<Real> rows(problem, 0, across.size * pitch, scratch), columns(problem, 1, pitch, scratch);
    Real* tile = scratch.take<Real>(kBins * tile_pitch);
    for (int64_t task = begin; task < end; ++task) {
      const int64_t r = task / tiles, first_bin = task % bin_pieces * kBins;
      const int64_t first = task % tiles / bin_pieces * kChannels, width = std::min(kChannels, pitch - first);
      const int64_t count = std::min(kBins, bins - first_bin);
      const Box<Real> box = read_box<Stored>(problem, r);
      const Real* image = copy + std::max<int64_t>(box.image, 0) * down.size * across.size * pitch + first;
      for (int n = 0; n < count; ++n) {
        const int i = int(first_bin + n) / across.pooled, j = int(first_bin + n) % across.pooled;
        const Bin<Real> samples = read_bin<Stored>(problem, box, i, j, offset_index(problem, r, 0, 1, i, j));
        rows.merge(samples.y);
        columns.merge(samples.x);
        Real* to = tile + n * tile_pitch;
        int64_t c = 0;
        for (; c + kVectors * L <= width; c += kVectors * L)
          blend_channels<kVectors>(image + c, rows, columns, to + c);
        for (; c + 2 * L <= width; c += 2 * L) blend_channels<2>(image + c, rows, columns, to + c);
        if (c < width) blend_channels<1>(image + c, rows, columns, to + c);
      }
      write_tile<Real>(y, problem.dtype, {problem.channels, bins, 1},
                       {r, first, std::min(width, problem.channels - first), first_bin, count},
                       {tile, tile_pitch, Order::kPixelMajor}, {});
    }
  });
}

// Copying a pixel costs a fraction of what pooling a bin in place does.
bool repays_copy(const RoiProblem& problem) {
  const RoiAxis &down = problem.axes[0], &across = problem.axes[1];
  const double bins = double(problem.boxes) * down.pooled * across.pooled;
  return down.groups * across.groups * problem.classes == 1 && problem.channels >= 8 && problem.batch > 0 &&
         8 * bins >= double(problem.batch) * down.size * across.size;
}

}  // namespace

void RoiKernel::run(const Inputs& inputs, Runtime& runtime) {
  const RoiProblem problem = attributes_.problem(inputs);
  void* y = runtime.allocate_output(attributes_.output_shape(inputs));
  with_stored_type(problem.dtype, [&](auto stored) {
    using Stored = decltype(stored);
    (repays_copy(problem) ? pool_from_copy<Stored> : pool_in_place<Stored>)(problem, static_cast<Stored*>(y),
                                                                            runtime);
  });
}

ONNXSHIFT_TARGET_END
