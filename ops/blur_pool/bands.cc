// The input is a stack of planes, [depth][height][width][block] each. A task takes a rectangle of outputs
// from some planes, and works through it in bands of rows that stay in the first-level cache: the dense max
// if there is one, the filter down the rows for the kept rows only, the border columns, then the filter
// along. Depth taps count as more rows. The input is read from memory once.
#include <algorithm>

#include "blur_pool/passes.h"

ONNXSHIFT_TARGET_BEGIN
namespace {

constexpr int64_t kRowElements = 4096, kBandBytes = 8 * 1024;

template <class T>
T* take_zeros(Scratch& scratch, int64_t count) {
  T* data = scratch.take<T>(count);
  std::fill_n(data, count, T{});
  return data;
}

// Working rows for a window that slides along them. A vertical pass fills in the real columns, and
// `fill_border` copies the others from those, or from the zeros that each row begins with.
template <class Real>
class BorderedRows {
 public:
  BorderedRows(const Window& window, Border border, Range outputs, int64_t block, int64_t rows,
               Scratch& scratch)
      : block_(block) {
    constexpr int L = kLanes<Real>;
    const int begin = outputs.first * window.stride - window.pad,
              end = begin + positions_read(window, outputs.count);
    const auto for_each_outside = [&](auto&& visit) {
      for (int at = begin; at < std::min(end, 0); ++at) visit(at, border_index(at, window.size, border));
      for (int at = std::max(begin, window.size); at < end; ++at)
        visit(at, border_index(at, window.size, border));
    };
    int low = std::clamp(begin, 0, window.size - 1), high = std::clamp(end - 1, 0, window.size - 1);
    for_each_outside([&](int, int source) {
      ++copy_count_;
      if (source >= 0) low = std::min(low, source), high = std::max(high, source);
    });
    columns = {low, high - low + 1};
    real_at_ = round_up((std::max(low - begin, 0) + 1) * block, L);
    const auto place = [&](int column) { return real_at_ + (column - low) * block; };
    window_at_ = place(begin);
    pitch_ = round_up(place(std::max(end, high + 1)), L) + 2 * L;
    data_ = take_zeros<Real>(scratch, rows * pitch_);
    Copy* copy = copies_ = scratch.take<Copy>(copy_count_);
    for_each_outside([&](int at, int source) { *copy++ = {place(at), source < 0 ? 0 : place(source)}; });
  }

  Rows<Real> real(int64_t rows) const { return {data_ + real_at_, pitch_, rows}; }

  // Returns the rows from the window's first position on.
  Rows<Real> fill_border(int64_t rows) const {
    const int64_t pitch = pitch_, block = block_;
    for (const Copy* copy = copies_; copy != copies_ + copy_count_; ++copy) {
      Real *const to = data_ + copy->to, *const from = data_ + copy->from;
      if (block == 1) {
        for (int64_t at = 0; at < rows * pitch; at += pitch) to[at] = from[at];
        continue;
      }
      for (int64_t at = 0; at < rows * pitch; at += pitch) {
        for (int64_t c = 0; c < block; c += kLanes<Real>)
          store_up_to(to + at + c, load(from + at + c), block - c);
      }
    }
    return {data_ + window_at_, pitch, rows};
  }

  Range columns;  // the real ones

 private:
  struct Copy {
    int64_t to, from;
  };
  int64_t block_, real_at_, window_at_, pitch_, copy_count_ = 0;
  Real* data_;
  Copy* copies_;
};

template <class T>
class Blur {
  using Real = RealOf<T>;

 public:
  Blur(const BlurProblem& problem, T* y, Scratch& shared)
      : problem_(problem),
        depth_(problem.axes[0]),
        height_(problem.axes[1]),
        width_(problem.axes[2]),
        block_(problem.x_layout.block),
        y_(y) {
    const auto vectors = [&](int count, auto&& tap) {
      Real* taps = shared.take<Real>(count * kLanes<Real>);
      for (int j = 0; j < count; ++j) store(taps + j * kLanes<Real>, Vec<Real>(tap(j)));
      return WeightedSum<Real>{taps, count};
    };
    const int deep = depth_.blur.kernel, wide = width_.blur.kernel;
    down_ = vectors(deep * height_.blur.kernel,
                    [&](int j) { return splat(Real{height_.taps[j / deep]} * depth_.taps[j % deep]); });
    in_pairs_ = block_ == 1 && width_.blur.stride == 2 && wide > 1;
    along_ = vectors(in_pairs_ ? (wide + 1) / 2 : wide, [&](int j) {
      const int even = j << in_pairs_, odd = std::min(even + in_pairs_, wide - 1);
      return shuffle<EvenThenOdd<Real>, Real>(splat<Real>(width_.taps[even]), splat<Real>(width_.taps[odd]));
    });
    scale_ = per_channel<Real>(problem, problem.scale, 1, shared);
    bias_ = per_channel<Real>(problem, problem.bias, 0, shared);
  }

  void run(Runtime& runtime) const {
    const int64_t planes = problem_.batch * (problem_.x_layout.channels / block_);
    const Window &down = height_.blur, &along = width_.blur;
    // A wrapped border needs both ends of its row.
    const int64_t most_columns =
        problem_.border == Border::kWrap
            ? along.output
            : std::max<int64_t>(
                  (problem_.has_max ? kRowElements / 4 : kRowElements) / (along.stride * block_), 8);
    const int64_t column_tiles = ceil_div(along.output, most_columns);
    const int64_t row_work = ceil_div(along.output, column_tiles) * along.stride * block_ + 2 * kLanes<Real>;
    const int64_t rows_in_task = ceil_div(kBlurTaskElements, row_work * down.stride * depth_.blur.kernel);
    const int64_t row_tiles = ceil_div(down.output, std::max<int64_t>(rows_in_task, 4));
    const int64_t plane_tiles = ceil_div(planes, std::max<int64_t>(rows_in_task / down.output, 1));

    const int64_t tasks = checked_product({plane_tiles, depth_.blur.output, row_tiles, column_tiles});
    parallel_for(runtime, tasks, [&](int64_t task, Scratch& scratch) {
      const auto next = [&](int64_t total, int64_t tiles) {
        const int64_t index = task % tiles, first = total * index / tiles;
        task /= tiles;
        return Range{int(first), int(total * (index + 1) / tiles - first)};
      };
      const Range columns = next(along.output, column_tiles), rows = next(down.output, row_tiles);
      const int slice = next(depth_.blur.output, depth_.blur.output).first;
      const int64_t share = ceil_div(planes, plane_tiles);
      run_tile(task * share, std::min(planes, (task + 1) * share), slice, rows, columns, scratch);
    });
  }

 private:
  void run_tile(int64_t first_plane, int64_t end_plane, int slice, Range rows, Range columns,
                Scratch& scratch) const {
    const int64_t depth_taps = depth_.blur.kernel, advance = height_.blur.stride * depth_taps;
    const int64_t row_bytes =
        (positions_read(width_.blur, columns.count) * block_ + kLanes<Real>)*sizeof(Real);
    const int64_t rows_per_output = problem_.has_max ? advance : 1;
    const int band = std::clamp<int64_t>(kBandBytes / (row_bytes * rows_per_output), 1, rows.count);
    const int64_t* offsets = input_rows(problem_, slice, rows, scratch);
    const BorderedRows<Real> blurred(width_.blur, problem_.border, columns, block_, band, scratch);
    const int64_t width = blurred.columns.count * block_;
    const bool picks_columns = block_ == 1 && width_.blur.stride > 1 && !in_pairs_;
    Real* const spare = picks_columns ? take_zeros<Real>(scratch, band * blurred.real(band).pitch) : nullptr;

    const int64_t ahead = int64_t{band} * height_.blur.stride * width_.max.size * block_ * sizeof(T);

    // Runs filter_band(plane's data, first row, row count) to fill `blurred`, and finishes those rows.
    const auto for_each_band = [&](auto&& filter_band) {
      const int64_t blocks = problem_.x_layout.channels / block_, y_pitch = width_.blur.output * block_;
      int64_t channel = first_plane % blocks * block_;
      for (int64_t plane = first_plane; plane < end_plane; ++plane) {
        const T* x = static_cast<const T*>(problem_.x) + plane * problem_.x_layout.pixels * block_;
        T* y = y_ + plane * problem_.y_layout.pixels * block_ + columns.first * block_ +
               (int64_t{slice} * height_.blur.output + rows.first) * y_pitch;
        for (int row = 0; row < rows.count; row += band) {
          const int count = std::min(band, rows.count - row);
          filter_band(x, row, count);
          blur_along(blurred.fill_border(count), {y + row * y_pitch, y_pitch, count}, columns.count, channel,
                     spare);
        }
        channel = channel + block_ == problem_.x_layout.channels ? 0 : channel + block_;
      }
    };

    if (!problem_.has_max) {
      const T* zeros = take_zeros<T>(scratch, width);
      return for_each_band([&](const T* x, int row, int count) {
        blur_down<T>(
            {x + blurred.columns.first * block_, zeros, offsets + row * advance, advance, width, ahead},
            blurred.real(count));
      });
    }

    // The max's rows live in a ring, so that those which two bands share are computed once.
    const int64_t ring = positions_read(height_.blur, band) * depth_taps,
                  pitch = round_up(width, kLanes<Real>);
    const Maximum<Real> max_down{depth_.max.kernel * height_.max.kernel}, max_across{width_.max.kernel};
    const BorderedRows<Real> tall(width_.max, Border::kEdge, blurred.columns, block_, ring, scratch);
    const int64_t tall_width = tall.columns.count * block_;
    const T* zeros = take_zeros<T>(scratch, tall_width);
    Real* dense = scratch.take<Real>(ring * pitch);
    int64_t* ring_offsets = scratch.take<int64_t>(2 * ring);
    for (int64_t i = 0; i < ring; ++i) ring_offsets[i] = ring_offsets[ring + i] = i * pitch;
    int64_t ready = 0;
    for_each_band([&](const T* x, int row, int count) {
      const int64_t begin = row * advance, end = begin + positions_read(height_.blur, count) * depth_taps;
      const int64_t first = row ? std::max(ready, begin) : 0, fresh = end - first;
      ready = end;
      with_taps<Real, 2, 3>(max_down.count, [&](auto k) {
        filter_down<k>(max_down,
                       SourceRows<T>{x + tall.columns.first * block_, zeros, offsets + first * max_down.count,
                                     max_down.count, tall_width, ahead},
                       tall.real(fresh));
      });
      const Rows<Real> from = tall.fill_border(fresh);
      const int64_t slot = first % ring, before_turn = std::min(fresh, ring - slot);
      with_taps<Real, 2, 3>(max_across.count, [&](auto k) {
        filter_along<k>(max_across, from, {dense + slot * pitch, pitch, before_turn}, width, block_);
        filter_along<k>(max_across,
                        Rows<Real>{from.data + before_turn * from.pitch, from.pitch, fresh - before_turn},
                        {dense, pitch, fresh - before_turn}, width, block_);
      });
      blur_down<Real>({dense, nullptr, ring_offsets + begin % ring, advance, pitch, 0}, blurred.real(count));
    });
  }

  template <class From>
  void blur_down(const SourceRows<From>& from, const Rows<Real>& to) const {
    with_taps<Real, 3, 4>(down_.count, [&](auto k) { filter_down<k>(down_, from, to); });
  }

  // `spare` has room for the rows, if they are planes at a stride that has no loop of its own.
  void blur_along(const Rows<Real>& from, const Rows<T>& to, int64_t outputs, int64_t channel,
                  Real* spare) const {
    const Finish<Real> finish{scale_ + channel, bias_ + channel, problem_.activation};
    const int stride = width_.blur.stride, taps = width_.blur.kernel;
    if (block_ > 1) {
      return with_taps<Real, 3, 4>(
          taps, [&](auto k) { blur_along_blocks<k>(along_, from, to, outputs, stride, block_, finish); });
    }
    if (in_pairs_) {
      return with_taps<Real, 1, 2>(taps / 2, [&](auto k) {
        blur_along_plane<k, 2>({along_.taps, taps / 2}, taps % 2, from, to, outputs, finish);
      });
    }
    if (stride == 1) {
      return with_taps<Real, 3, 4>(
          taps, [&](auto k) { blur_along_plane<k, 1>(along_, false, from, to, outputs, finish); });
    }
    // Filter every position, then keep each stride-th: far cheaper than a gather for each tap.
    const Rows<Real> filtered{spare, from.pitch, from.count};
    filter_along<0>(along_, from, filtered, (outputs - 1) * stride + 1, 1);
    for (Real* row = spare; row != spare + from.count * from.pitch; row += from.pitch) {
      for (int64_t x = 0; x < outputs; ++x) row[x] = row[x * stride];
    }
    const Vec<Real> one = splat(Real{1});
    blur_along_plane<0, 1>({reinterpret_cast<const Real*>(&one), 1}, false, filtered, to, outputs, finish);
  }

  const BlurProblem& problem_;
  const BlurAxis &depth_, &height_, &width_;
  const int64_t block_;
  T* y_;
  WeightedSum<Real> down_, along_;
  bool in_pairs_;  // of taps, along the rows
  const Real *scale_, *bias_;
};

}  // namespace

void blur_in_bands(const BlurProblem& problem, void* y, Runtime& runtime) {
  with_stored_type(problem.dtype, [&](auto stored) {
    using T = decltype(stored);
    Scratch shared(runtime);
    Blur<T>(problem, static_cast<T*>(y), shared).run(runtime);
  });
}

ONNXSHIFT_TARGET_END
