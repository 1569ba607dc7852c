// Blurs channels-first planes wholly in registers. The kernel walks down a strip with the last rows in
// registers, sums them, and then filters the sum along the row. Two vectors of four lanes would hold too few
// outputs, so narrower targets leave every problem to the bands.
#include "blur_pool/strip_plan.h"
#include "simd/shuffle.h"

ONNXSHIFT_TARGET_BEGIN

#if defined(ONNXSHIFT_AVX512) || defined(ONNXSHIFT_AVX2) || defined(ONNXSHIFT_WIDE)
namespace {

using V = Vec<float>;
using Kind = StripKind;
constexpr int L = kLanes<float>;
constexpr int64_t kBandBytes = 16 * 1024, kFewestBandRows = 4, kWidest = 8192, kAheadBytes = 1024;

// The rows that each output loads. It keeps its others from the output above.
constexpr int fresh_rows(Kind kind, int taps) {
  return kind == Kind::kSparse ? taps : kind == Kind::kDense || kind == Kind::kLine ? 1 : 2;
}

// Two vectors of columns.
struct Pair {
  V low, high;
};

// If `quick`, it may drop a NaN. That makes the whole blur half as fast again.
ONNXSHIFT_INLINE Pair larger(Pair a, Pair b, bool quick) {
  if (quick) return {a.low > b.low ? a.low : b.low, a.high > b.high ? a.high : b.high};
  return {maximum(a.low, b.low), maximum(a.high, b.high)};
}

// AVX2's masked loads cost a third of the time. So it loads whole vectors where the tensor goes on, and
// clears the stray lanes once the rows are combined, if one of them stands for a zero border.
#if defined(ONNXSHIFT_AVX2)
constexpr bool kLoadsWhole = true;
ONNXSHIFT_INLINE Pair without_strays(Pair from, const StripLanes& lanes) {
  if (__builtin_expect(!lanes.reads_zero, 1)) return from;
  return {lanes.loads[0].keep(from.low), lanes.loads[1].keep(from.high)};
}
#else
constexpr bool kLoadsWhole = false;
ONNXSHIFT_INLINE Pair without_strays(Pair from, const StripLanes&) { return from; }
#endif

// The even (0) or odd (1) columns, in the order that one instruction gives.
template <int Parity>
struct Sorted {
  static constexpr int source(int lane) { return lane / 4 * 4 + lane % 2 * 2 + Parity + lane / 2 % 2 * L; }
};

[[maybe_unused]] ONNXSHIFT_INLINE Pair sort_columns(Pair columns) {
  return {shuffle<Sorted<0>, float>(columns.low, columns.high),
          shuffle<Sorted<1>, float>(columns.low, columns.high)};
}

// Unless `mixed`, all the lanes lie in one vector, which is the second if `odd`.
template <Kind kind>
ONNXSHIFT_INLINE V pick(Pair from, Vec<int> lanes, bool mixed, bool odd) {
  if (kind == Kind::kDense) return permute(from.low, lanes);
  return mixed ? permute(from.low, from.high, lanes) : permute(odd ? from.high : from.low, lanes);
}

// The dense max of `M` rows, which the loop for rows inside the borders reads if `inside`.
template <int M, Kind kind>
ONNXSHIFT_INLINE Pair dense_max(const Pair* rows, const StripLanes& lanes, bool inside) {
  if (M == 1) return rows[0];
  Pair tall = rows[0];
  ONNXSHIFT_UNROLL for (int j = 1; j < M; ++j) tall = larger(tall, rows[j], inside);
  if (inside) tall = without_strays(tall, lanes);
  if constexpr (is_sorted(kind)) tall = sort_columns(tall);
  const bool mixed = !inside || !is_sorted(kind);
  Pair dense = tall;
  ONNXSHIFT_UNROLL for (int j = 0; j < M - 1; ++j) {
    const Pair beside{pick<kind>(tall, lanes.neighbours[j][0], mixed, true),
                      pick<kind>(tall, lanes.neighbours[j][1], mixed, false)};
    dense = larger(dense, beside, inside);
  }
  return dense;
}

// The same rows of some planes that follow one another.
struct Band {
  const void* x;
  void* y;
  const int64_t* row_offsets;
  int64_t planes, rows;
  int64_t first_inside, end_inside;  // the outputs whose fresh rows meet no border
  const float *scale, *bias;
  // The walk is across the memory order, so it fetches what comes next itself, in order.
  uintptr_t x_ahead, y_ahead;
  int64_t x_step, y_step;
};

// `K` taps and a max window of `M`, on both axes. Returns false if the max may have dropped a NaN.
template <int K, int M, Kind kind, class T = float>
bool blur_band(const BlurProblem& problem, const Strips strips, const Band& band) {
  constexpr bool kPaired = kind == Kind::kPaired, kLine = kind == Kind::kLine, kSorted = is_sorted(kind);
  constexpr int kRows = kLine ? 1 : K, kFresh = fresh_rows(kind, K), kKept = kRows - kFresh;
  constexpr int kFetches = ceil_div(L * sizeof(T) * (kFresh > 1 ? 4 : kLine ? 2 : 1), 64);
  const int64_t x_size = problem.x_layout.pixels, x_pitch = problem.axes[2].max.size, x_step = band.x_step;
  const int64_t y_size = problem.y_layout.pixels, y_pitch = problem.axes[2].blur.output, y_step = band.y_step;
  const int64_t stride = kind == Kind::kSparse ? problem.axes[1].blur.stride : kFresh;
  const T* const x_end =
      static_cast<const T*>(problem.x) + problem.batch * problem.x_layout.channels * x_size;
  const bool activates = problem.activation.enabled;
  uintptr_t x_ahead = band.x_ahead, y_ahead = band.y_ahead;
  V witnesses[] = {splat(1.0f), splat(1.0f)};  // NaN once one has been loaded
  V down[kRows];
  ONNXSHIFT_UNROLL for (int j = 0; j < kRows; ++j) down[j] = splat(problem.axes[1].taps[j]);

  for (const Strip* strip = strips.begin; strip != strips.end; ++strip) {
    const StripLanes& lanes = *strip->lanes;
    const LaneRun copied[] = {lanes.loads[0], lanes.loads[1]}, *const loads =
                                                                   kLoadsWhole ? lanes.loads : copied;
    [[maybe_unused]] const LaneRun stored = lanes.stores[0], stored_high = lanes.stores[kPaired];
    Vec<int> taps[K];
    ONNXSHIFT_UNROLL for (int j = 0; j < K; ++j) taps[j] = lanes.taps[j];
    const T* source = static_cast<const T*>(band.x) + strip->column;
    T* first_target = static_cast<T*>(band.y) + strip->output;

    for (int64_t plane = 0; plane < band.planes;
         plane += 1 + kPaired, source += x_size << kPaired, first_target += y_size << kPaired) {
      const int64_t other = kPaired && plane + 1 < band.planes;  // an odd plane out is paired with itself
      const int64_t high_at = kPaired ? other * x_size : L;
      [[maybe_unused]] const int64_t half_at = kPaired ? other * y_size : lanes.outputs - L / 2;
      V scale = splat(band.scale[plane]), bias = splat(band.bias[plane]), along[K];
      if (kPaired) {
        scale = shuffle<SwapRuns<float, L / 2, 0>, float>(scale, splat(band.scale[plane + other]));
        bias = shuffle<SwapRuns<float, L / 2, 0>, float>(bias, splat(band.bias[plane + other]));
      }
      ONNXSHIFT_UNROLL for (int j = 0; j < K; ++j) along[j] = problem.axes[2].taps[j] * scale;

      const auto read = [&](const T* row, bool whole) ONNXSHIFT_LAMBDA {
        if (whole) return Pair{load(row), kind == Kind::kDense ? V{} : load(row + high_at)};
        return Pair{loads[0].load(row), kind == Kind::kDense ? V{} : loads[1].load(row + high_at)};
      };
      const auto witnessed = [&](const T* row, int j) ONNXSHIFT_LAMBDA {
        const Pair columns = read(row, kLoadsWhole);
        if (M > 1) witnesses[j % 2] += columns.low * (kind == Kind::kDense ? columns.low : columns.high);
        return columns;
      };
      const auto look_up = [&](const int64_t* offsets) ONNXSHIFT_LAMBDA {
        if (__builtin_expect(offsets[0] == kZeroRow, 0)) return Pair{};
        Pair window[M];
        ONNXSHIFT_UNROLL for (int j = 0; j < M; ++j) window[j] = read(source + offsets[j], false);
        return dense_max<M, kind>(window, lanes, false);
      };
      Pair rows[kRows];
      T* target = first_target;
      const auto write_output = [&](bool mixed) ONNXSHIFT_LAMBDA {
        ONNXSHIFT_UNROLL for (int line = 0; line < kFetches; ++line) prefetch(x_ahead + 64 * line);
        prefetch(y_ahead);
        x_ahead += x_step, y_ahead += y_step;
        Pair sum{down[0] * rows[0].low, down[0] * rows[0].high};
        ONNXSHIFT_UNROLL for (int j = 1; j < kRows; ++j)
            sum = {sum.low + down[j] * rows[j].low, sum.high + down[j] * rows[j].high};
        ONNXSHIFT_UNROLL for (int j = 0; j < kKept; ++j) rows[j] = rows[j + kFresh];
        if (M == 1 && !kLine) sum = without_strays(sum, lanes);
        if constexpr (kSorted && M == 1) sum = sort_columns(sum);
        V result = bias;
        ONNXSHIFT_UNROLL for (int j = 0; j < K; ++j) result +=
            along[j] * pick<kind>(sum, taps[j], mixed, j % 2);
        if (__builtin_expect(activates, 0)) result = activate(result, problem.activation);
#if defined(ONNXSHIFT_AVX2)
        store_halves(target, target + half_at, result);
#else
        stored.store(target, result);
        if (kPaired) stored_high.store(target + half_at - L / 2, result);
#endif
        target += y_pitch;
      };

      const int64_t* offsets = band.row_offsets;
      ONNXSHIFT_UNROLL for (int j = 0; j < kKept; ++j, offsets += M) rows[j] = look_up(offsets);
      if constexpr (kLine) {
        rows[0] = look_up(offsets);
        kSorted && !lanes.mixed ? write_output(false) : write_output(true);
        continue;
      }
      // Rows at a border are looked up. The others have a loop of their own, since every instruction counts.
      const bool has_room = source >= problem.x && source + high_at + x_size - x_pitch + L <= x_end;
      const bool has_inside =
          kind != Kind::kSparse && !(kSorted && lanes.mixed) && (has_room || !kLoadsWhole);
      for (int64_t row = 0; row < band.rows; ++row, offsets += stride * M) {
        if (has_inside && row == band.first_inside) {
          const T* from = source + offsets[0];
          Pair recent[M - 1 + kFresh];
          ONNXSHIFT_UNROLL for (int j = 0; j < M - 1; ++j, from += x_pitch) recent[j] = witnessed(from, j);
          T* const end = first_target + band.end_inside * y_pitch;
          do {
            ONNXSHIFT_UNROLL for (int j = 0; j < kFresh; ++j) {
              recent[M - 1 + j] = witnessed(from + j * x_pitch, j);
              rows[kKept + j] = dense_max<M, kind>(recent + j, lanes, true);
            }
            ONNXSHIFT_UNROLL for (int j = 0; j < M - 1; ++j) recent[j] = recent[j + kFresh];
            from += kFresh * x_pitch;
            write_output(!kSorted);
          } while (target != end);
          if (band.end_inside == band.rows) break;
          offsets += (band.end_inside - row) * stride * M;
          row = band.end_inside;
        }
        ONNXSHIFT_UNROLL for (int j = 0; j < kFresh; ++j) rows[kKept + j] = look_up(offsets + j * M);
        write_output(true);
      }
    }
  }
  return M == 1 || !has_nan(witnesses[0] + witnesses[1]);
}

using BandKernel = decltype(&blur_band<2, 1, Kind::kHalving>);

// Null for the rare filters, since each kernel adds to the time of a build.
BandKernel kernel_for(Kind kind, int taps, int window, DType dtype) {
#if !defined(ONNXSHIFT_AVX2)  // which has no masked access to halves
  if (dtype == DType::kFloat16 && kind == Kind::kHalving) {
    if (taps == 3 && window == 1) return blur_band<3, 1, Kind::kHalving, Half>;
    if (taps == 3 && window == 2) return blur_band<3, 2, Kind::kHalving, Half>;
    if (taps == 4 && window == 1) return blur_band<4, 1, Kind::kHalving, Half>;
    if (taps == 5 && window == 1) return blur_band<5, 1, Kind::kHalving, Half>;
  }
#endif
  if (dtype != DType::kFloat32) return nullptr;
  BandKernel kernel = nullptr;
  with_constant<2, 3, 4, 5, 6, 7>(taps, [&](auto k) {
    if (window == 1 && kind == Kind::kHalving) kernel = blur_band<k, 1, Kind::kHalving>;
    if constexpr (k <= 5 || L == 16) {  // with 8 lanes, the bands are as fast

      if (window == 1 && kind == Kind::kDense) kernel = blur_band<k, 1, Kind::kDense>;
      if (window == 1 && kind == Kind::kSparse) kernel = blur_band<k, 1, Kind::kSparse>;

      if (window == 2 && kind == Kind::kHalving) kernel = blur_band<k, 2, Kind::kHalving>;
      if (window == 3 && kind == Kind::kHalving) kernel = blur_band<k, 3, Kind::kHalving>;
    }
    if constexpr (k <= 5) {
      if (window == 1 && kind == Kind::kPaired) kernel = blur_band<k, 1, Kind::kPaired>;
      if (window == 1 && kind == Kind::kLine) kernel = blur_band<k, 1, Kind::kLine>;
      if (window == 2 && kind == Kind::kDense) kernel = blur_band<k, 2, Kind::kDense>;
    }
  });
  return kernel;
}

Kind kind_of(const BlurProblem& problem) {
  const BlurAxis &height = problem.axes[1], &width = problem.axes[2];
  if (height.blur.kernel == 1) return Kind::kLine;
  if (height.blur.stride == 1 && width.blur.stride == 1) return Kind::kDense;
  if (height.blur.stride != 2) return Kind::kSparse;
  const bool narrow = width.max.size + (problem.border == Border::kZero) <= L && width.blur.output <= L / 2;
  return narrow && kernel_for(Kind::kPaired, width.blur.kernel, width.max.kernel, problem.dtype)
             ? Kind::kPaired
             : Kind::kHalving;
}

void run(const BlurProblem& problem, Kind kind, BandKernel kernel, Strips strips, char* y, Runtime& runtime) {
  const BlurAxis &height = problem.axes[1], &width = problem.axes[2];
  const char* const x = static_cast<const char*>(problem.x);
  const int64_t size = size_of(problem.dtype);  // The sizes and pitches below are in bytes.
  const int64_t channels = problem.x_layout.channels, planes = problem.batch * channels;
  const int64_t rows = height.blur.output, stride = height.blur.stride,
                strip_count = strips.end - strips.begin;
  const int64_t x_size = problem.x_layout.pixels * size, y_size = problem.y_layout.pixels * size;
  const int64_t x_pitch = stride * width.max.size * size, y_pitch = width.blur.output * size;
  const int64_t band_rows = std::max(kBandBytes / x_pitch, kFewestBandRows);
  const int64_t walked = kind == Kind::kPaired ? 2 : 1;  // planes at once
  // Where a plane is one band, the same strip of the next few planes follows, and shares the strip's setup.
  const int64_t band_planes =
      rows <= band_rows ? round_up(std::max<int64_t>(kBandBytes / 2 / x_size, 1), walked) : 1;

  const int64_t x_step = ceil_div(x_pitch * walked, strip_count),
                y_step = ceil_div(y_pitch * walked, strip_count);

  const int64_t top = height.blur.pad + height.max.pad, taps = height.blur.kernel;
  const int64_t first_inside = ceil_div(std::max<int64_t>(top - taps + fresh_rows(kind, taps), 0), stride);
  const int64_t end_inside = (height.max.size + top - taps - height.max.kernel + 1 + stride) / stride;

  Scratch shared(runtime);
  const int64_t* const row_offsets = input_rows(problem, 0, {0, int(rows)}, shared);
  const float *const scale = per_channel(problem, problem.scale, 1.0f, shared, band_planes),
                     *const bias = per_channel(problem, problem.bias, 0.0f, shared, band_planes);
  const int64_t rows_in_task = ceil_div(kBlurTaskElements, strip_count * L),
                row_tiles = ceil_div(rows, rows_in_task);
  parallel_ranges(
      runtime, planes * row_tiles, rows_in_task / rows, [&](int64_t begin, int64_t end, Scratch&) {
        const int64_t tile = begin % row_tiles, first_row = rows * tile / row_tiles;
        const int64_t end_row = rows * (tile + 1) / row_tiles, end_plane = (end - 1) / row_tiles + 1;
        const int64_t share = ceil_div(end_row - first_row, ceil_div(end_row - first_row, band_rows));
        int64_t plane = begin / row_tiles, channel = plane % channels;
        for (; plane < end_plane; plane += band_planes, channel += band_planes) {
          if (channel >= channels) channel %= channels;
          const int64_t count = std::min(band_planes, end_plane - plane), last = plane + count - 1;
          for (int64_t row = first_row; row < end_row; row += share) {
            const int64_t next = std::min(row + share, end_row);
            const int64_t inside = std::max<int64_t>(first_inside - row, 0);
            Band band{x + plane * x_size,
                      y + plane * y_size + row * y_pitch,
                      row_offsets + row * stride * height.max.kernel,
                      count,
                      next - row,
                      inside < end_inside - row ? inside : -1,
                      std::min(end_inside, next) - row,
                      scale + channel,
                      bias + channel,
                      uintptr_t(x) + last * x_size + next * x_pitch + kAheadBytes,
                      uintptr_t(y + last * y_size + next * y_pitch) + kAheadBytes / 4,
                      x_step,
                      y_step};
            if (kernel(problem, strips, band)) continue;
            band.first_inside = -1;
            kernel(problem, strips, band);
          }
        }
      });
}

}  // namespace

bool blur_in_strips(const BlurProblem& problem, void* y, Runtime& runtime) {
  const BlurAxis &height = problem.axes[1], &width = problem.axes[2];
  const bool line = height.blur.kernel == 1 && height.blur.output == 1 && !problem.has_max;
  const bool in_range = width.blur.kernel >= 2 && width.blur.kernel <= kMostStripTaps &&
                        width.max.kernel <= kMostStripWindow && width.max.output <= width.max.size &&
                        width.max.size <= kWidest;
  if (problem.x_layout.block != 1 || !is_flat(problem) || !(is_square(problem) || line) || !in_range)
    return false;
  const Kind kind = kind_of(problem);
  const BandKernel kernel = kernel_for(kind, width.blur.kernel, width.max.kernel, problem.dtype);
  // Where a strip leaves much of its vectors unused, long rows do better in bands.
  const bool sparse = L < 16 && !problem.has_max && (kind == Kind::kDense || width.blur.kernel > 4);
  const bool short_walks = L < 16 && height.blur.output < 3;
  if (!kernel || (sparse && width.max.size > 48) || (short_walks && width.max.size > 256)) return false;
  Scratch scratch(runtime);
  const Strips strips = plan_strips(width, problem.border, kind, scratch);
  if (strips.begin) run(problem, kind, kernel, strips, static_cast<char*>(y), runtime);
  return strips.begin;
}
#else
bool blur_in_strips(const BlurProblem&, void*, Runtime&) { return false; }
#endif

ONNXSHIFT_TARGET_END
