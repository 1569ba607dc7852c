#include "quantized/sampler.h"

#include <algorithm>

#include "quantized/bytes.h"
#include "simd/shuffle.h"

ONNXSHIFT_TARGET_BEGIN
namespace {

constexpr int L = kLanes<int>, V = kVectorBytes;
constexpr int64_t kCopiedBytes = 4 << 20;  // of small images at a time, so that they are still in cache
constexpr int64_t kLocatedSamples = 288;   // at a time

// Each of the first lanes, `Times` times over.
template <int Times>
struct Repeat {
  static constexpr int source(int lane) { return lane / Times; }
};

// Both halves of each lane become its low half, which is all that it has.
ONNXSHIFT_INLINE Vec<unsigned> twice(Vec<int> low) { return Vec<unsigned>(low) | Vec<unsigned>(low) << 16; }

// It may write up to a vector past the end.
ONNXSHIFT_INLINE void copy_floats(float* to, const float* from, int64_t count) {
  for (int64_t i = 0; i < count; i += L) store(to + i, load_up_to(from + i, count - i));
}

}  // namespace

void copy_windows(const QuantizedConvProblem& problem, int64_t width, int64_t first_pixel, int pixels,
                  uint8_t* panel) {
  const DeformProblem& geometry = problem.geometry;
  const DeformAxis down = geometry.axes[1], across = geometry.axes[2];
  const int64_t channels = geometry.channels, line = across.size * channels;
  const uint8_t flip = problem.flip;
  const int zero_point = problem.x_zero_point;
  const uint8_t* image =
      static_cast<const uint8_t*>(geometry.x) + first_pixel / geometry.y_layout.pixels * down.size * line;
  int row = int(first_pixel / across.output % down.output), column = int(first_pixel % across.output);
  const bool packed = width == channels && across.dilation == 1;
  for (int p = 0; p < pixels; ++p) {
    const int top = row * down.stride - down.pad, left = column * across.stride - across.pad;
    // A row of the window that lies inside the image is one run of bytes.
    const int taps = packed && left >= 0 && left + across.kernel <= across.size ? across.kernel : 1;
    for (int i = 0; i < down.kernel; ++i) {
      const int y = top + i * down.dilation;
      for (int j = 0; j < across.kernel; j += taps, panel += taps * width) {
        const int x = left + j * across.dilation;
        if (unsigned(y) < unsigned(down.size) && unsigned(x) < unsigned(across.size)) {
          copy_unsigned(panel, image + y * line + x * channels, taps * channels, flip);
        } else {
          __builtin_memset(panel, zero_point, taps * width);
        }
      }
    }
    if (++column == across.output) column = 0, ++row;
    if (row == down.output) row = 0, image += down.size * line;
  }
}

ByteSampler::ByteSampler(const QuantizedConvProblem& problem, int64_t width, Scratch& scratch)
    : problem_(problem),
      width_(width),
      pitch_(width > V / 2 ? round_up(width, V) : width),
      // A row's left border is also the right border of the row before.
      row_step_(problem.geometry.axes[2].size + 1),
      image_step_((problem.geometry.axes[1].size + 2) * row_step_),
      most_images_(
          std::clamp<int64_t>(kCopiedBytes / (2 * pitch_ * problem.geometry.offset_group) / image_step_, 1,
                              problem.geometry.batch)),
      longest_run_(
          std::clamp<int64_t>(kLocatedSamples / problem.samples(), 1, problem.geometry.axes[2].output)) {
  const DeformProblem& geometry = problem.geometry;
  cells_ = scratch.take<uint8_t>(
      checked_product({geometry.offset_group * most_images_ * image_step_ + 2, 2 * pitch_}));
  const int64_t vectors = ceil_div(longest_run_ * problem.samples(), L);
  steps_ = scratch.take<Steps>(vectors);
  steps_[vectors - 1] = {};
  const DeformAxis &down = geometry.axes[1], &across = geometry.axes[2];
  for (int t = 0; t < geometry.taps; ++t) {
    const int tap = describe_tap(geometry, t).in_weights;
    const float lead_down = lead_of(down, tap / across.kernel),
                lead_across = lead_of(across, tap % across.kernel);
    uint64_t s = t;
    for (int pixel = 0; pixel < longest_run_; ++pixel) {
      for (int64_t g = 0; g < geometry.offset_group; ++g, s += geometry.taps) {
        Steps& steps = steps_[s / L];
        steps.lead_down[s % L] = lead_down;
        steps.lead_across[s % L] = lead_across;
        steps.centre[s % L] = pixel * across.stride * kPixel;
        steps.first_cell[s % L] = int(g * most_images_ * image_step_);
      }
    }
  }
}

void ByteSampler::fill(int64_t first_image, int64_t images, Runtime& runtime) {
  first_image_ = first_image;
  const DeformProblem& geometry = problem_.geometry;
  const int height = geometry.axes[1].size;
  const int64_t line = geometry.axes[2].size * geometry.channels, rows = images * (height + 2),
                cell = 2 * pitch_;
  // The last row of each offset group needs a right border too.
  for (int64_t g = 0; g < geometry.offset_group; ++g)
    __builtin_memset(cells_ + (g * most_images_ + images) * image_step_ * cell, problem_.x_zero_point,
                     2 * cell);
  const int64_t tasks = tasks_for(double(rows) * row_step_ * geometry.offset_group * (2 + cell / 16));
  parallel_ranges(runtime, rows, ceil_div(rows, tasks), [&](int64_t begin, int64_t end, Scratch& scratch) {
    uint8_t *top = scratch.take<uint8_t>(line + 2 * V), *bottom = scratch.take<uint8_t>(line + 2 * V);
    const auto read = [&](uint8_t* to, int64_t image, int64_t y) {
      if (y < 0 || y >= height) return void(__builtin_memset(to, problem_.x_zero_point, line));
      const int64_t index = (first_image + image) * height + y;
      copy_unsigned(to, static_cast<const uint8_t*>(geometry.x) + index * line, line, problem_.flip);
    };
    read(bottom, begin / (height + 2), begin % (height + 2) - 1);
    for (int64_t row = begin; row < end; ++row) {
      std::swap(top, bottom);
      read(bottom, row / (height + 2), row % (height + 2));
      fill_row(cells_ + row * row_step_ * cell, top, bottom);
    }
  });
}

// It reads up to a vector past each row.
void ByteSampler::fill_row(uint8_t* to, const uint8_t* top, const uint8_t* bottom) const {
  const DeformProblem& geometry = problem_.geometry;
  const int64_t channels = geometry.channels, field = channels / geometry.offset_group, pitch = pitch_;
  const int columns = geometry.axes[2].size;
  for (int64_t g = 0; g < geometry.offset_group; ++g) {
    uint8_t* cell = to + g * most_images_ * image_step_ * 2 * pitch;
    __builtin_memset(cell, problem_.x_zero_point, 2 * pitch);
    const uint8_t *upper = top + g * field, *lower = bottom + g * field;
    with_constant<4, 8, 16, 32, 0>(pitch > V / 2 ? 0 : pitch, [&](auto narrow) ONNXSHIFT_LAMBDA {
      for (int x = 0; x < columns; ++x, upper += channels, lower += channels) {
        cell += 2 * pitch;
        if constexpr (narrow == 0) {
          // `saturate` puts the channels back in order.
          for (int64_t c = 0; c < pitch; c += V) {
            const Vec<uint8_t> a = load(upper + c), b = load(lower + c);
            store(cell + 2 * c, zip<0>(a, b));
            store(cell + 2 * c + V, zip<1>(a, b));
          }
        } else {
          constexpr int kRun = std::min<int>(narrow, 8);
          unroll<narrow / kRun>([&](auto run) ONNXSHIFT_LAMBDA {
            const Vec<uint8_t, 16> pairs = load_zipped(upper + 8 * run, lower + 8 * run);
            __builtin_memcpy(cell + 16 * run, &pairs, 2 * kRun);
          });
        }
      }
    });
  }
}

ByteSampler::Cursor ByteSampler::cursor_at(int64_t pixel) const {
  const DeformProblem& geometry = problem_.geometry;
  const int64_t pixels = geometry.y_layout.pixels, columns = geometry.axes[2].output;
  return {int((pixel / pixels - first_image_) * image_step_), int(pixel % pixels / columns),
          int(pixel % columns)};
}

// The samples of a run of pixels. A vector's spare lanes find some cell too.
template <bool Logits>
void ByteSampler::locate(const Cursor& at, int64_t count, const float* offsets, const float* masks,
                         const Located& located) const {
  const DeformProblem& geometry = problem_.geometry;
  const int height = geometry.axes[1].size, width = geometry.axes[2].size;
  const Vec<int> down = splat(centre_of(geometry.axes[1], at.row)),
                 across = splat(centre_of(geometry.axes[2], at.column));
  const float scale = geometry.offset_scale, gain = problem_.gain;
  const bool xy_order = geometry.xy_order;
  const int row_step = row_step_, first_cell = at.first_cell;
  const Located to = located;
  const Steps* steps = steps_;
  for (int64_t s = 0; s < count; s += L, ++steps) {
    const int64_t left = 2 * (count - s);
    const Vec<float> a = load_up_to(offsets + 2 * s, left),
                     b = left > L ? load_up_to(offsets + 2 * s + L, left - L) : a;
    Vec<float> dy = shuffle<Alternate<0>, float>(a, b), dx = shuffle<Alternate<1>, float>(a, b);
    if (__builtin_expect(xy_order, 0)) std::swap(dy, dx);
    const Vec<int> y = position_of(dy + load(steps->lead_down), scale, down, height);
    const Vec<int> x = position_of(dx + load(steps->lead_across), scale, across + load(steps->centre), width);
    store(to.cells + s,
          (y >> kPixelBits) * row_step + (x >> kPixelBits) + (load(steps->first_cell) + first_cell));
    // A signed byte holds -128 but not 128. So the weights are negated, and the gain too.
    const Corners<Vec<int>> weights(y, x);
    store(to.left + s, Vec<int>(-Vec<uint8_t>(twice(weights.top_left | weights.bottom_left << 8))));
    store(to.right + s, Vec<int>(-Vec<uint8_t>(twice(weights.top_right | weights.bottom_right << 8))));
  }
  for (int64_t s = 0; s < count; s += L) {
    Vec<float> mask = masks ? load_up_to(masks + s, count - s) : splat(1.f);
    if constexpr (Logits) mask = rational_sigmoid(mask);
    store(to.gains + s, Vec<int>(twice(gain_of(mask, -gain) & 0xffff)));
  }
}

// A Width of 0 is any that is more than half a vector.
template <int Width>
void ByteSampler::blend(const Located& located, int64_t count, uint8_t* to, Lookahead& lookahead) const {
  const uint8_t* const image = cells_;
  const Vec<int16_t> centre = splat(int16_t(problem_.x_zero_point * kPixel)),
                     zero_point = splat(int16_t(problem_.sample_zero_point));
  const auto mix = [&](Vec<uint8_t> a, Vec<uint8_t> b, Vec<int> of_a, Vec<int> of_b,
                       Vec<int> gain) ONNXSHIFT_LAMBDA {
    const Vec<int16_t> sum = pair_products(a, Vec<int8_t>(of_a)) + pair_products(b, Vec<int8_t>(of_b));
    return rounded_product(sum + centre, Vec<int16_t>(gain)) + zero_point;
  };
  if constexpr (Width == 0) {
    const int64_t width = width_;
    with_constant<V, 2 * V, 0>(pitch_, [&, located = located](auto known) ONNXSHIFT_LAMBDA {
      const int64_t pitch = known ? int64_t{known} : pitch_;
      for (int64_t s = 0; s < count; ++s, to += width) {
        const uint8_t *a = image + located.cells[s] * 2 * pitch, *b = a + 2 * pitch;
        const Vec<int> of_a = splat(located.left[s]), of_b = splat(located.right[s]),
                       gain = splat(located.gains[s]);
        for (int64_t c = 0; c < pitch; c += V) {
          store(to + c, saturate(mix(load(a + 2 * c), load(b + 2 * c), of_a, of_b, gain),
                                 mix(load(a + 2 * c + V), load(b + 2 * c + V), of_a, of_b, gain)));
        }
      }
    });
  } else if constexpr (Width <= V / 2) {
    constexpr int kCell = 2 * Width, kSamples = V / kCell;
    const auto half = [&, located = located](int64_t s) ONNXSHIFT_LAMBDA {
      const uint8_t* from[kSamples];
      unroll<kSamples>([&](auto i)
                           ONNXSHIFT_LAMBDA { from[i] = image + int64_t{located.cells[s + i]} * kCell; });
      const auto spread = [&](const int* words) ONNXSHIFT_LAMBDA {
        if constexpr (kSamples == 1) return splat(words[s]);
        return shuffle<Repeat<L / kSamples>, int>(load(words + s), Vec<int>{});
      };
      return mix(load_runs<kCell>([&](int i) ONNXSHIFT_LAMBDA { return from[i]; }),
                 load_runs<kCell>([&](int i) ONNXSHIFT_LAMBDA { return from[i] + kCell; }),
                 spread(located.left), spread(located.right), spread(located.gains));
    };
    // Narrow samples have so many offsets that the product alone is too short to fetch them all.
    constexpr int kSamplesPerFetch = 32;
    for (int64_t s = 0; s < count; s += 2 * kSamples) {
      if (s % kSamplesPerFetch == 0 && !lookahead.empty()) lookahead.fetch_next();
      const Vec<int64_t> runs = Vec<int64_t>(saturate(half(s), half(s + kSamples)));
      store(to + s * Width, Vec<uint8_t>(shuffle<Unpacked<2>, int64_t>(runs, runs)));
    }
  }
}

void ByteSampler::sample(int64_t first_pixel, int pixels, uint8_t* panel, Scratch& scratch,
                         Lookahead& lookahead) const {
  const DeformProblem& geometry = problem_.geometry;
  const int64_t samples = problem_.samples(), pitch = round_up(longest_run_ * samples, L) + L;
  int* const words = scratch.take<int>(4 * pitch);
  const Located located{words, words + pitch, words + 2 * pitch, words + 3 * pitch};
  float* const parted = geometry.mask_logits_at ? scratch.take<float>(3 * pitch) : nullptr;
  Cursor at = cursor_at(first_pixel);
  for (int64_t pixel = first_pixel, end = pixel + pixels, run; pixel < end; pixel += run) {
    run = std::min({longest_run_, end - pixel, int64_t{geometry.axes[2].output - at.column}});
    const int64_t count = run * samples;
    const float* offsets =
        static_cast<const float*>(geometry.offset) + pixel * geometry.offset_layout.channels;
    if (parted) {
      for (int64_t p = 0; p < run; ++p, offsets += 3 * samples) {
        copy_floats(parted + 2 * p * samples, offsets, 2 * samples);
        copy_floats(parted + 2 * pitch + p * samples, offsets + 2 * samples, samples);
      }
      locate<true>(at, count, parted, parted + 2 * pitch, located);
    } else {
      const float* masks = static_cast<const float*>(geometry.mask);
      locate<false>(at, count, offsets, masks ? masks + pixel * samples : nullptr, located);
    }
    with_constant<4, 8, 16, 32, 0>(width_ > V / 2 ? 0 : width_,
                                   [&](auto width) { blend<width>(located, count, panel, lookahead); });
    panel += count * width_;
    if ((at.column += int(run)) == geometry.axes[2].output) at.column = 0, ++at.row;
    if (at.row == geometry.axes[1].output) at.row = 0, at.first_cell += image_step_;
  }
}

void ByteSampler::queue(int64_t first_pixel, int pixels, Lookahead& lookahead) const {
  const DeformProblem& geometry = problem_.geometry;
  const auto queue_field = [&](const void* tensor, const Layout& layout) {
    const int64_t bytes = layout.channels * sizeof(float);
    lookahead.add(tensor, first_pixel * bytes, pixels * bytes);
  };
  queue_field(geometry.offset, geometry.offset_layout);
  if (geometry.mask && !geometry.mask_logits_at) queue_field(geometry.mask, geometry.mask_layout);

  // Earlier tiles have read the rows above. This is the one that offsets of a few pixels reach first.
  constexpr int kReach = 7;
  const DeformAxis &down = geometry.axes[1], &across = geometry.axes[2];
  const Cursor at = cursor_at(first_pixel);
  const int64_t row = at.row * down.stride - down.pad + (down.kernel - 1) * down.dilation + kReach;
  const int64_t first = at.first_cell + row * row_step_ + at.column * across.stride, cell = 2 * pitch_;
  for (int64_t g = 0; g < geometry.offset_group && row < down.size + 2; ++g)
    lookahead.add(cells_, (g * most_images_ * image_step_ + first) * cell, pixels * across.stride * cell);
}

ONNXSHIFT_TARGET_END
