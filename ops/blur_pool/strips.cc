// A strip is the outputs of a row whose inputs fit in two vectors. The kernel walks down a strip with the
// last rows in registers, sums them, and picks each tap's columns out of the sum with one permute, whose
// indices also apply the border rule. Two vectors of four lanes would hold too few outputs.
#include "blur_pool/setup.h"
#include "simd/shuffle.h"

ONNXSHIFT_TARGET_BEGIN

#if defined(ONNXSHIFT_AVX512) || defined(ONNXSHIFT_AVX2) || defined(ONNXSHIFT_WIDE)
namespace {

using V = Vec<float>;
constexpr int L = kLanes<float>, kMostTaps = 7, kMostWindow = 3, kFewestOutputs = L == 16 ? 6 : 4;
constexpr int kZeroLane = 2 * L - 1;  // a strip with a zero border leaves this one unloaded
constexpr int64_t kBandElements = 2048, kFewestBandRows = 8, kWidest = 8192;

struct Strip {
  Vec<int> taps[kMostTaps];
  // A column's others in the max window, for each of the two vectors.
  Vec<int> neighbours[kMostWindow - 1][2];
  Range outputs, columns;
};

// Takes as many outputs from `first` on as fit, which is none for a border that wraps around a long row.
Strip plan_strip(const BlurAxis& axis, Border border, int first, int most_columns) {
  Strip strip{};
  int low = axis.max.size, high = -1, count = 0;
  bool has_zero = false;
  for (; count < L && first + count < axis.blur.output; ++count) {
    int new_low = low, new_high = high;
    for (int tap = 0; tap < axis.blur.kernel; ++tap) {
      const int column = strip.taps[tap][count] = source_of(axis.blur, border, first + count, tap);
      has_zero |= column < 0;
      if (column < 0) continue;
      new_low = std::min(new_low, std::max(column - axis.max.pad, 0));
      new_high = std::max(new_high, std::min(column - axis.max.pad + axis.max.kernel, axis.max.size) - 1);
    }
    if (new_high - new_low >= std::min(most_columns, 2 * L - has_zero)) break;
    low = new_low, high = new_high;
  }
  if (high < 0) low = high = 0;
  strip.outputs = {first, count};
  strip.columns = {low, high - low + 1};
  for (Vec<int>& lanes : strip.taps) lanes = lanes < 0 ? splat(kZeroLane) : lanes - low;
  for (int j = 0; j < axis.max.kernel - 1; ++j) {
    for (int lane = 0; lane < 2 * L; ++lane) {
      const int column = source_of(axis.max, Border::kEdge, low + lane, j + (j >= axis.max.pad));
      strip.neighbours[j][lane / L][lane % L] = lane >= strip.columns.count ? lane : column - low;
    }
  }
  return strip;
}

struct Pair {
  V low, high;
};

template <class T>
struct Job {
  const BlurProblem& problem;
  T* y;
  const Strip* strips;
  int64_t strip_count;
  const int64_t* row_offsets;
  const float *scale, *bias;
};

// K taps and a max window of M on both axes. Each output loads `Fresh` rows, and keeps the rest from the
// last. Unless `Wide`, a strip fits in one vector.
template <int K, int M, int Fresh, bool Wide, class T>
void blur_rows(const Job<T>& job, int64_t first_plane, int64_t end_plane, Range rows) {
  const BlurProblem& problem = job.problem;
  const Activation activation = problem.activation;
  const int64_t x_pitch = problem.axes[2].max.size, y_pitch = problem.axes[2].blur.output;
  const int64_t stride = Fresh < K ? Fresh : problem.axes[1].blur.stride;
  const int64_t x_size = problem.x_layout.pixels, y_size = problem.y_layout.pixels;
  const int64_t bands = rows.count / std::max<int64_t>(kBandElements / (stride * x_pitch), kFewestBandRows);
  const int band = ceil_div(rows.count, std::max<int64_t>(bands, 1));
  // Where a plane is one band, the same strip of the next few planes follows, and shares the strip's setup.
  const int64_t run = band == rows.count ? std::max<int64_t>(kBandElements / x_size, 1) : 1;
  const int64_t x_step = ceil_div(stride * x_pitch * sizeof(T), job.strip_count);
  const int64_t y_step = ceil_div(y_pitch * sizeof(T), job.strip_count);
  V down[K];
  unroll<K>([&](auto j) ONNXSHIFT_LAMBDA { down[j] = splat(problem.axes[1].taps[j]); });

  const auto walk = [&](const Strip& strip, int64_t plane, int64_t planes, int64_t channel, int row,
                        int count, uintptr_t& x_ahead, uintptr_t& y_ahead) ONNXSHIFT_LAMBDA {
    const int low_count = std::min(strip.columns.count, L), high_count = strip.columns.count - low_count;
    const int outputs = strip.outputs.count;
    const bool spills = strip.outputs.first + L <= y_pitch;  // into outputs that the next strip writes
    Vec<int> taps[K];
    unroll<K>([&](auto j) ONNXSHIFT_LAMBDA { taps[j] = strip.taps[j]; });
    const T* source = static_cast<const T*>(problem.x) + plane * x_size + strip.columns.first;
    T* first_target = job.y + plane * y_size + row * y_pitch + strip.outputs.first;
    const int64_t* const first_offset = job.row_offsets + row * stride * M;

    for (; planes > 0; --planes, source += x_size, first_target += y_size) {
      const V bias = splat(job.bias[channel]);
      V along[K];
      unroll<K>([&](auto j)
                    ONNXSHIFT_LAMBDA { along[j] = splat(problem.axes[2].taps[j]) * job.scale[channel]; });
      channel = channel + 1 == problem.x_layout.channels ? 0 : channel + 1;

      const int64_t* offsets = first_offset;
      const auto next_row = [&]() ONNXSHIFT_LAMBDA {
        const int64_t* const these = std::exchange(offsets, offsets + M);
        Pair tall{};
        if (__builtin_expect(these[0] < 0, 0)) return tall;
        unroll<M>([&](auto j) ONNXSHIFT_LAMBDA {
          const T* from = source + these[j];
          const Pair read{load_first(from, low_count), Wide ? load_first(from + L, high_count) : V{}};
          tall =
              j == 0 ? read : Pair{maximum(tall.low, read.low), Wide ? maximum(tall.high, read.high) : V{}};
        });
        Pair dense = tall;
        unroll<M - 1>([&](auto j) ONNXSHIFT_LAMBDA {
          dense.low = maximum(dense.low, permute(tall.low, tall.high, strip.neighbours[j][0]));
          if (Wide) dense.high = maximum(dense.high, permute(tall.low, tall.high, strip.neighbours[j][1]));
        });
        return dense;
      };

      Pair window[K];
      unroll<K - Fresh>([&](auto j) ONNXSHIFT_LAMBDA { window[j + Fresh] = next_row(); });
      for (T *target = first_target, *end = target + count * y_pitch; target != end; target += y_pitch) {
        unroll<(sizeof(T) * L + 15) / (Wide ? 16 : 32)>(
            [&](auto line) ONNXSHIFT_LAMBDA { prefetch(x_ahead + 64 * line); });
        if (Wide || Fresh == 1) prefetch(y_ahead);
        x_ahead += x_step, y_ahead += y_step;
        unroll<K - Fresh>([&](auto j) ONNXSHIFT_LAMBDA { window[j] = window[j + Fresh]; });
        unroll<Fresh>([&](auto j) ONNXSHIFT_LAMBDA { window[K - Fresh + j] = next_row(); });
        offsets += (stride - Fresh) * M;
        Pair sum{down[0] * window[0].low, Wide ? down[0] * window[0].high : V{}};
        unroll<K - 1>([&](auto j) ONNXSHIFT_LAMBDA {
          sum.low += down[j + 1] * window[j + 1].low;
          if (Wide) sum.high += down[j + 1] * window[j + 1].high;
        });
        V result = bias;
        unroll<K>([&](auto j) ONNXSHIFT_LAMBDA { result += along[j] * permute(sum.low, sum.high, taps[j]); });
        result = activate(result, activation);
        L < 16 && spills ? store(target, result) : store_first(target, result, outputs);
      }
    }
  };

  for (int64_t plane = first_plane; plane < end_plane; plane += run) {
    const int64_t planes = std::min(run, end_plane - plane), channel = plane % problem.x_layout.channels;
    for (int row = rows.first; row < rows.first + rows.count; row += band) {
      const int count = std::min(band, rows.first + rows.count - row);
      // The walk is across the memory order, so it fetches what comes next itself, in order.
      const int64_t last = plane + planes - 1;
      uintptr_t x_ahead = uintptr_t(problem.x) +
                          (last * x_size + (stride * (row + count) + K / 2) * x_pitch) * sizeof(T) + 512;
      uintptr_t y_ahead = uintptr_t(job.y) + (last * y_size + (row + count) * y_pitch) * sizeof(T) + 256;
      for (int64_t strip = 0; strip < job.strip_count; ++strip) {
        walk(job.strips[strip], plane, planes, channel, row, count, x_ahead, y_ahead);
      }
    }
  }
}

template <class T>
bool run(const BlurProblem& problem, T* y, Runtime& runtime) {
  const BlurAxis &height = problem.axes[1], &width = problem.axes[2];
  const bool dense = height.blur.stride == 1 && width.blur.stride == 1;  // one vector of columns is enough
  Scratch shared(runtime);
  Strip* strips = shared.take<Strip>(ceil_div(width.blur.output, kFewestOutputs) + 1);
  int64_t strip_count = 0;
  for (int first = 0; first < width.blur.output; first += strips[strip_count++].outputs.count) {
    strips[strip_count] = plan_strip(width, problem.border, first, dense ? L : 2 * L);
    if (strips[strip_count].outputs.count < std::min(kFewestOutputs, width.blur.output - first)) return false;
  }
  const Job<T> job{problem,
                   y,
                   strips,
                   strip_count,
                   input_rows(problem, 0, {0, height.blur.output}, shared),
                   per_channel(problem, problem.scale, 1.0f, shared),
                   per_channel(problem, problem.bias, 0.0f, shared)};

  const int64_t planes = problem.batch * problem.x_layout.channels, rows = height.blur.output;
  const int64_t rows_in_task = ceil_div(kBlurTaskElements, strip_count * 4 * L),
                row_tiles = ceil_div(rows, rows_in_task);
  decltype(&blur_rows<2, 1, 2, true, T>) blur = nullptr;
  with_constant<2, 3, 4, 5, 6, 7>(height.blur.kernel, [&](auto k) {
    constexpr int K = k;
    with_constant<1, 2, 3>(height.max.kernel, [&](auto m) { blur = blur_rows<K, m, 2, true, T>; });
    if (!problem.has_max && width.max.size <= L) blur = blur_rows<K, 1, 2, false, T>;
    if (height.blur.stride != 2) blur = dense ? blur_rows<K, 1, 1, false, T> : blur_rows<K, 1, K, true, T>;
  });
  parallel_ranges(runtime, planes * row_tiles, rows_in_task / rows,
                  [&](int64_t begin, int64_t end, Scratch&) {
                    const int64_t tile = begin % row_tiles, first = rows * tile / row_tiles;
                    const Range range{int(first), int(rows * (tile + 1) / row_tiles - first)};
                    blur(job, begin / row_tiles, (end - 1) / row_tiles + 1, range);
                  });
  return true;
}

}  // namespace

bool blur_in_strips(const BlurProblem& problem, void* y, Runtime& runtime) {
  const BlurAxis &depth = problem.axes[0], &height = problem.axes[1], &width = problem.axes[2];
  const bool flat = depth.max.size == 1 && depth.max.kernel == 1 && depth.blur.kernel == 1 &&
                    depth.blur.pad == 0 && depth.blur.output == 1 && depth.taps[0] == 1;
  const bool square = height.blur.kernel == width.blur.kernel && height.max.kernel == width.max.kernel;
  const bool in_range = width.blur.kernel >= 2 && width.blur.kernel <= kMostTaps &&
                        width.max.kernel <= kMostWindow && width.max.output <= width.max.size &&
                        width.max.size <= kWidest;
  if (problem.x_layout.block != 1 || (problem.has_max && height.blur.stride != 2) || !flat || !square ||
      !in_range)
    return false;
  // Where a strip leaves much of its vectors unused, long rows do better in bands.
  const bool sparse = L < 16 && (height.blur.stride == 1 || width.blur.kernel + width.max.kernel > 5);
  // So do a few long rows, which do not repay planning the strips.
  const int64_t rows = height.blur.output;
  const bool few_rows = rows < 3 || problem.batch * problem.x_layout.channels * rows < 128;
  if ((sparse || few_rows) && width.max.size > 48) return false;
  if (problem.dtype == DType::kFloat16) return run(problem, static_cast<Half*>(y), runtime);
  return problem.dtype == DType::kFloat32 && run(problem, static_cast<float*>(y), runtime);
}
#else
bool blur_in_strips(const BlurProblem&, void*, Runtime&) { return false; }
#endif

ONNXSHIFT_TARGET_END
