// A band of input rows is widened into the first-level cache, and each output row is a sum of a few of those.
// No zeros are inserted: each phase of the output has its own taps.
#include "resample/cpu.h"
#include "resample/rows.h"
#include "simd/shuffle.h"

ONNXSHIFT_TARGET_BEGIN
namespace {

constexpr int kTileElements = 1024, kBandElements = 5 * 1024;
constexpr int kLeastTilePixels = 16, kLeastBandRows = 4;  // so that few pixels are widened twice

// The low (0) or high (1) halves of two vectors, lane by lane.
template <class T, int High>
struct Interleave {
  static constexpr int source(int lane) { return High * kLanes<T> / 2 + lane / 2 + lane % 2 * kLanes<T>; }
};

// From a vector for each phase to the order in memory. `Stride` is 2 or 4.
template <class Real, int Stride>
ONNXSHIFT_INLINE void interleave(Vec<Real> (&phases)[Stride]) {
  unroll<Stride / 2>([&](auto) ONNXSHIFT_LAMBDA {
    Vec<Real> mixed[Stride];
    unroll<Stride>([&](auto n) ONNXSHIFT_LAMBDA {
      mixed[n] = shuffle<Interleave<Real, n % 2>, Real>(phases[n / 2], phases[n / 2 + Stride / 2]);
    });
    unroll<Stride>([&](auto n) ONNXSHIFT_LAMBDA { phases[n] = mixed[n]; });
  });
}

template <int Stride, class Real>
void widen_in_registers(const Real* from, int64_t count, const UpAxis& axis, Real* to) {
  constexpr int L = kLanes<Real>, kVectors = 8 / Stride;
  for (int64_t i = 0; i < count; i += kVectors * L) {
    Vec<Real> sums[Stride][kVectors] = {};
    unroll<Stride>([&](auto phase)
                       ONNXSHIFT_LAMBDA { Comb::of_phase(axis, phase, 1).add_to(sums[phase], from + i); });
    unroll<kVectors>([&](auto n) ONNXSHIFT_LAMBDA {
      Vec<Real> phases[Stride];
      unroll<Stride>([&](auto phase) ONNXSHIFT_LAMBDA { phases[phase] = sums[phase][n]; });
      interleave<Real>(phases);
      unroll<Stride>([&](auto part)
                         ONNXSHIFT_LAMBDA { store(to + Stride * (i + n * L) + part * L, phases[part]); });
    });
  }
}

// Upsamples `count` pixels of `block` elements along a row. The taps also read the pixels before `from`.
template <class Real>
void widen_pixels(const Real* from, int64_t count, int64_t block, const UpAxis& axis, Real* spare, Real* to) {
  constexpr int L = kLanes<Real>;
  if (block == 1 && axis.stride == 2) return widen_in_registers<2>(from, count, axis, to);
  if (block == 1 && axis.stride == 4) return widen_in_registers<4>(from, count, axis, to);
  const int64_t step = axis.stride * block;
  for (int phase = 0; phase < axis.stride; ++phase) {
    const Comb comb = Comb::of_phase(axis, phase, block);
    if (block % L == 0) {  // Each vector can go straight to its place.
      Real* place = to + phase * block;
      int64_t within = 0;
      in_vectors<Real, 8, 1>(count * block, [&](auto vectors, int64_t i) ONNXSHIFT_LAMBDA {
        Vec<Real> sums[vectors] = {};
        comb.add_to(sums, from + i);
        unroll<vectors>([&](auto n) ONNXSHIFT_LAMBDA {
          store(place + within, sums[n]);
          if ((within += L) == block) within = 0, place += step;
        });
      });
      continue;
    }
    Real* filtered = axis.stride == 1 ? to : spare;
    in_vectors<Real, 4, 4>(count * block, [&](auto vectors, int64_t i) ONNXSHIFT_LAMBDA {
      Vec<Real> sums[vectors] = {};
      comb.add_to(sums, from + i);
      unroll<vectors>([&](auto n) ONNXSHIFT_LAMBDA { store(filtered + i + n * L, sums[n]); });
    });
    if (axis.stride == 1) return;
    if (block == 1) {
      for (int64_t pixel = 0; pixel < count; ++pixel) to[pixel * step + phase] = spare[pixel];
      continue;
    }
    for (int64_t i = 0; i < block; i += L) {
      for (int64_t pixel = 0; pixel < count; ++pixel) {
        store_up_to(to + pixel * step + phase * block + i, load(spare + pixel * block + i), block - i);
      }
    }
  }
}

// What follows the filter. `scale` and `bias` have a value for each element of a tile's row, or are null.
template <class Real>
struct Finish {
  const Real *scale, *bias;
  Activation activation;

  ONNXSHIFT_INLINE Vec<Real> operator()(Vec<Real> sum, int64_t at) const {
    return activate(scale ? sum * load(scale + at) + load(bias + at) : sum, activation);
  }
};

// Writes `rows` of `count` elements. `from` is the widened row at the first one's place.
template <class Stored, class Real>
void blend_rows(const Real* from, int64_t pitch, const UpAxis& axis, int phase, int rows, int64_t count,
                const Finish<Real> finish, Stored* y, int64_t y_pitch) {
  constexpr int L = kLanes<Real>;
  const bool is_plain = !finish.scale && !finish.activation.enabled;
  Comb comb = Comb::of_phase(axis, phase, pitch);
  for (int row = 0; row < rows; ++row, y += y_pitch) {
    const uintptr_t ahead =
        reinterpret_cast<uintptr_t>(y) + rows * y_pitch * sizeof(Stored);  // the next band
    in_vectors<Real, 4, 1>(count, [&](auto vectors, int64_t i) ONNXSHIFT_LAMBDA {
      Vec<Real> sums[vectors] = {};
      comb.add_to(sums, from + i);
      if (!is_plain) unroll<vectors>([&](auto n) ONNXSHIFT_LAMBDA { sums[n] = finish(sums[n], i + n * L); });
      unroll<vectors>([&](auto n)
                          ONNXSHIFT_LAMBDA { prefetch<kSecondLevel>(ahead + (i + n * L) * sizeof(Stored)); });
      unroll<vectors - 1>([&](auto n) ONNXSHIFT_LAMBDA { store(y + i + n * L, sums[n]); });
      store_up_to(y + i + (vectors - 1) * L, sums[vectors - 1], count - i - (vectors - 1) * L);
    });
    if (++comb.first == comb.stride) comb.first = 0, from += pitch;
  }
}

// The most pixels that so many outputs read.
int64_t most_pixels(const UpAxis& axis, int outputs) {
  return ceil_div(outputs - 1, axis.stride) + axis.terms(0);
}

template <class Stored>
void run(const UpsampleProblem& problem, Stored* y, Runtime& runtime) {
  using Real = RealOf<Stored>;
  const UpAxis &height = problem.height, &width = problem.width;
  const int64_t block = problem.x_layout.block, channels = problem.x_layout.channels;
  const int64_t planes = problem.batch * channels / block;
  const int columns = part_of(width, std::max<int64_t>(kTileElements / block, kLeastTilePixels),
                              block == 1 ? kLanes<Real> : 1);
  const int64_t most_padded = most_pixels(width, columns) * block;
  const int64_t band =
      std::max<int64_t>(kBandElements / (most_padded * width.stride), kLeastBandRows * height.terms(0));
  const int rows = part_of(height, (band - height.terms(0) + 1) * height.stride, 1);
  const int64_t tiles = ceil_div(width.output, columns), bands = ceil_div(height.output, rows);
  const int64_t most_rows = most_pixels(height, rows), items = planes * bands * tiles;

  Scratch shared(runtime);
  const bool is_affine = problem.scale || problem.bias;
  const Real* scales =
      is_affine ? channel_values<Real>(problem.scale, problem.dtype, channels, 1, shared) : nullptr;
  const Real* biases =
      is_affine ? channel_values<Real>(problem.bias, problem.dtype, channels, 0, shared) : nullptr;
  const int64_t tasks = tasks_for(double(planes) * height.output * (width.output * block / 4 + 10));
  parallel_ranges(runtime, items, ceil_div(items, tasks), [&](int64_t begin, int64_t end, Scratch& scratch) {
    const Stored** sources = scratch.take<const Stored*>(most_rows);
    Real* padded = take_zeros<Real>(scratch, checked_product({most_rows, most_padded}));
    Real* spare = scratch.take<Real>(most_rows * most_padded + kSlack<Real>);
    Real* widened = take_zeros<Real>(scratch, checked_product({most_rows, most_padded, width.stride}));
    Real* scale = is_affine ? take_zeros<Real>(scratch, columns * block) : nullptr;
    Real* bias = is_affine ? take_zeros<Real>(scratch, columns * block) : nullptr;
    for (int64_t item = begin, last_channel = -1; item < end; ++item) {
      const int64_t plane = item / (bands * tiles), channel = plane * block % channels;
      const int top = int(item / tiles % bands) * rows, left = int(item % tiles) * columns;
      const Span down = {top, std::min(top + rows, height.output)},
                 across = {left, std::min(left + columns, width.output)};
      const Span read_rows = pixels_under(height, down), pixels = pixels_under(width, across);
      if (is_affine && std::exchange(last_channel, channel) != channel) {
        for (int64_t i = 0; i < block; ++i) {
          for (int64_t at = i; at < columns * block; at += block)
            scale[at] = scales[channel + i], bias[at] = biases[channel + i];
        }
      }
      const Stored* x = static_cast<const Stored*>(problem.x) + plane * problem.x_layout.pixels * block;
      for (int row = 0; row < read_rows.count(); ++row) {
        const int64_t source = height.source(read_rows.first + row, problem.border);
        sources[row] = source < 0 ? nullptr : x + source * width.size * block;
      }
      copy_with_border(sources, read_rows.count(), width, problem.border, pixels, block, padded);
      // The band is widened as one long row. What comes of the joints is never read.
      const int lead = width.terms(0) - 1;
      widen_pixels(padded + lead * block, int64_t{read_rows.count()} * pixels.count() - lead, block, width,
                   spare, widened);
      const int64_t pitch = pixels.count() * block * width.stride, y_pitch = width.output * block;
      blend_rows(widened + (height.terms(0) - 1) * pitch + width.place(left).phase * block, pitch, height,
                 height.place(top).phase, down.count(), across.count() * block,
                 Finish<Real>{scale, bias, problem.activation},
                 y + (plane * height.output + top) * y_pitch + left * block, y_pitch);
    }
  });
}

}  // namespace

void run_upsample(const UpsampleProblem& problem, void* y, Runtime& runtime) {
  if (upsample_in_strips(problem, y, runtime)) return;
  with_stored_type(problem.dtype,
                   [&](auto stored) { run(problem, static_cast<decltype(stored)*>(y), runtime); });
}

ONNXSHIFT_TARGET_END
