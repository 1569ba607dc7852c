// Channels-first planes are walked in strips one vector wide, wholly in registers. A permute spreads each
// input row over the strip's columns, and applies the border on the way.
#include "resample/cpu.h"
#include "resample/rows.h"
#include "simd/select.h"

ONNXSHIFT_TARGET_BEGIN
namespace {

constexpr int L = kLanes<float>;
constexpr int kBandBytes = 32 * 1024;  // of the output: the strips of a band share its cache lines
constexpr int kLeastRows = 16;         // in the whole problem, to repay the tables

// For each column of a strip, one of the terms of its sum.
struct Term {
  float weights[L];
  int lanes[L];  // of the vector that starts at `first`; L is a zero
  int first;
};

// False if a term's pixels lie further apart than a vector is long.
bool tabulate(const UpAxis& axis, Border border, int left, Term* terms) {
  for (int j = 0; j < axis.terms(0); ++j) {
    Term& term = terms[j];
    term.first = std::max(axis.size - L, 0);
    Place place = axis.place(left);
    for (int lane = 0; lane < L; ++lane) {
      const int tap = place.phase + j * axis.stride;
      const bool exists = tap < axis.kernel && left + lane < axis.output;
      term.weights[lane] = exists ? axis.taps[tap] : 0;
      term.lanes[lane] = exists ? axis.source(place.pixel - j, border) : -1;
      if (term.lanes[lane] >= 0) term.first = std::min(term.first, term.lanes[lane]);
      if (++place.phase == axis.stride) place = {place.pixel + 1, 0};
    }
    for (int& lane : term.lanes) {
      if (lane - term.first >= L) return false;
      lane = lane < 0 ? L : lane - term.first;
    }
  }
  return true;
}

// Some rows of one plane.
template <class Stored>
struct Band {
  const Stored *x, *next_x;  // the plane, and about where the next band starts
  const int64_t* offsets;    // of the input rows from the first that is read, or -1 for zeros
  Stored* y;
  int phase, rows;
  float scale, bias;
};

template <int Terms, int Stride, class Stored>
void upsample_band(const UpsampleProblem& problem, const Term* terms, const Band<Stored>& band) {
  const int64_t width = problem.width.output;
  const int size = problem.width.size, full_phases = problem.height.kernel - (Terms - 1) * Stride;
  const uint64_t elements = band.rows * width;
  const Activation activation = problem.activation;
  const bool is_plain = !problem.scale && !problem.bias && !activation.enabled;
  Vec<float> taps[Terms * Stride];
  unroll<Terms * Stride>([&](auto tap) ONNXSHIFT_LAMBDA { taps[tap] = splat(problem.height.taps[tap]); });
  // Strips defeat the processor's own prefetching, so each step asks for a part of the next band.
  uintptr_t ahead = reinterpret_cast<uintptr_t>(band.y + elements),
            input_ahead = reinterpret_cast<uintptr_t>(band.next_x);
  for (int64_t left = 0; left < width; left += L, terms += Terms) {
    Vec<float> weights[Terms], widened[Terms];
    Vec<int> lanes[Terms];
    const Stored* columns[Terms];
    unroll<Terms>([&](auto j) ONNXSHIFT_LAMBDA {
      weights[j] = load(terms[j].weights), lanes[j] = load(terms[j].lanes),
      columns[j] = band.x + terms[j].first;
    });
    const int64_t* offset = band.offsets;
    const auto widen_next = [&]() ONNXSHIFT_LAMBDA {
      Vec<float> sum{};
      if (const int64_t row = *offset++; __builtin_expect(row >= 0, 1)) {
        unroll<Terms>([&](auto j) ONNXSHIFT_LAMBDA {
          sum += weights[j] * permute_or_zero(load_up_to(columns[j] + row, size), lanes[j]);
        });
      }
      return sum;
    };
    unroll<Terms - 1>([&](auto j) ONNXSHIFT_LAMBDA { widened[Terms - 2 - j] = widen_next(); });
    Stored* const y = band.y + left;
    for (int64_t at = -band.phase * width; at < int64_t(elements);) {
      unroll<Terms - 1>([&](auto j) ONNXSHIFT_LAMBDA { widened[Terms - 1 - j] = widened[Terms - 2 - j]; });
      widened[0] = widen_next();
      unroll<Stride>([&](auto phase) ONNXSHIFT_LAMBDA {
        Vec<float> sum{};
        unroll<Terms>([&](auto j) ONNXSHIFT_LAMBDA {
          if (j < Terms - 1 || phase == 0 || phase < full_phases)
            sum += taps[phase + j * Stride] * widened[j];
        });
        if (__builtin_expect(!is_plain, 0)) sum = activate(sum * band.scale + band.bias, activation);
        if (__builtin_expect(uint64_t(at) < elements, 1)) store_up_to(y + at, sum, width - left);
        prefetch<kSecondLevel>(ahead + phase * L * sizeof(Stored));
        at += width;
      });
      prefetch(input_ahead += L * sizeof(Stored) / Stride);
      ahead += Stride * L * sizeof(Stored);
    }
  }
}

template <class Stored>
using BandFunction = void (*)(const UpsampleProblem&, const Term*, const Band<Stored>&);

// Null for a filter that has no form here.
template <class Stored>
BandFunction<Stored> band_function(const UpAxis& height) {
  const int terms = height.terms(0);
  if (height.stride == 2 && terms == 2) return upsample_band<2, 2, Stored>;
  if (height.stride == 2 && terms == 3) return upsample_band<3, 2, Stored>;
  if constexpr (std::is_same_v<Stored, float>) {
    if (height.stride == 2 && terms == 1) return upsample_band<1, 2, Stored>;
    if (height.stride == 2 && terms == 4) return upsample_band<4, 2, Stored>;
    if (height.stride == 2 && terms == 6) return upsample_band<6, 2, Stored>;
    if (height.stride == 3 && terms == 2) return upsample_band<2, 3, Stored>;
    if (height.stride == 4 && terms == 2) return upsample_band<2, 4, Stored>;
  }
  return nullptr;
}

template <class Stored>
bool run(const UpsampleProblem& problem, Stored* y, Runtime& runtime) {
  const UpAxis& height = problem.height;
  const BandFunction<Stored> upsample = band_function<Stored>(height);
  if (!upsample || problem.width.terms(0) != height.terms(0)) return false;
  Scratch scratch(runtime);
  Term* terms = scratch.take<Term>(ceil_div(problem.width.output, L) * height.terms(0));
  for (int left = 0; left < problem.width.output; left += L) {
    if (!tabulate(problem.width, problem.border, left, terms + left / L * height.terms(0))) return false;
  }
  const Span read = pixels_under(height, {0, height.output});
  int64_t* offsets = scratch.take<int64_t>(read.count());
  for (int row = 0; row < read.count(); ++row) {
    const int64_t source = height.source(read.first + row, problem.border);
    offsets[row] = source < 0 ? -1 : source * problem.width.size;
  }
  const int64_t channels = problem.x_layout.channels, width = problem.width.output;
  const float* scales = channel_values<float>(problem.scale, problem.dtype, channels, 1, scratch);
  const float* biases = channel_values<float>(problem.bias, problem.dtype, channels, 0, scratch);
  const int rows = part_of(
      height, std::max<int64_t>(kBandBytes / (width * sizeof(Stored)), 4 * height.kernel), height.stride);
  const int64_t bands = ceil_div(height.output, rows), items = problem.batch * channels * bands;
  const int64_t tasks = tasks_for(double(items) * rows * ceil_div(width, L) * (2 + height.terms(0)));
  parallel_ranges(runtime, items, ceil_div(items, tasks), [&](int64_t begin, int64_t end, Scratch&) {
    // A band is a whole number of strides, so all begin at the same phase.
    const int phase = height.place(0).phase, pixels = rows / height.stride;
    int64_t plane = begin / bands, index = begin % bands, channel = plane % channels;
    for (int64_t item = begin; item < end; ++item) {
      const Stored* x = static_cast<const Stored*>(problem.x) + plane * problem.x_layout.pixels;
      upsample(problem, terms,
               {x, x + std::min<int64_t>((index + 1) * pixels, height.size) * problem.width.size,
                offsets + index * pixels, y + plane * problem.y_layout.pixels + index * rows * width, phase,
                std::min(rows, int(height.output - index * rows)), scales[channel], biases[channel]});
      if (++index < bands) continue;
      index = 0, ++plane;
      if (++channel == channels) channel = 0;
    }
  });
  return true;
}

}  // namespace

bool upsample_in_strips(const UpsampleProblem& problem, void* y, Runtime& runtime) {
  const double rows = double(problem.batch) * problem.x_layout.channels * problem.height.output;
  if (problem.x_layout.block != 1 || rows < kLeastRows) return false;
  if (L >= 8) {  // Shorter vectors have no permute instruction.
    if (problem.dtype == DType::kFloat16) return run(problem, static_cast<Half*>(y), runtime);
    if (problem.dtype == DType::kFloat32) return run(problem, static_cast<float*>(y), runtime);
  }
  return false;
}

ONNXSHIFT_TARGET_END
