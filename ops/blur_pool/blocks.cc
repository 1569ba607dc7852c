// Blurs tensors whose pixels hold a few whole vectors of channels, wholly in registers.
// The kernel walks along a row of outputs, sums the rows under each column as it goes, and keeps the last few
// sums.
#include <atomic>

#include "blur_pool/setup.h"
#include "simd/lanes.h"

ONNXSHIFT_TARGET_BEGIN
namespace {

using V = Vec<float>;
constexpr int L = kLanes<float>;
constexpr int64_t kLongestRow = 1 << 20;  // in elements, since a row of zeros stands for the border

// Wider pixels make the walk skip through memory, which only the work saved on a max repays.
constexpr int kWidestBlock = 16, kWidestMaxBlock = 64;
constexpr int kMostWindow = kRegisters > 16 ? 3 : 1;  // a max needs more than 16 registers

// The walk reads one column, and then does as much as the step says.
struct Step {
  enum { kMoreToRead, kSum, kOutput } then;
  int offset;  // or kZeroRow
};

struct Walk {
  const Step *begin, *end;
};

// A max window shares all but one of its columns with the one before it, except at a border.
Walk plan_walk(const BlurProblem& problem, Scratch& scratch) {
  const BlurAxis& axis = problem.axes[2];
  const int positions = positions_read(axis.blur, axis.blur.output), window = axis.max.kernel;
  Step *const begin = scratch.take<Step>(int64_t{positions} * window), *step = begin;
  for (int at = 0, last = -1; at < positions; ++at) {
    const int column = source_of(axis.blur, problem.border, 0, at), into_output = at + 1 - axis.blur.kernel;
    if (column < 0) *step++ = {Step::kSum, kZeroRow};
    for (int j = last >= 0 && column == last + 1 ? window - 1 : 0; column >= 0 && j < window; ++j)
      *step++ = {Step::kMoreToRead,
                 int(source_of(axis.max, Border::kEdge, column, j) * problem.x_layout.block)};
    step[-1].then = into_output >= 0 && into_output % axis.blur.stride == 0 ? Step::kOutput : Step::kSum;
    last = column;
  }
  return {begin, step};
}

// One vector of channels, along one row of outputs.
struct Row {
  const float *x, *zeros;
  const int64_t* offsets;
  float* y;
  const float *scale, *bias;
};

// `K` taps and a max window of `M`, on both axes. Returns false if the max may have dropped a NaN.
template <int K, int M>
bool blur_row(const BlurProblem& problem, const Walk walk, const Row& row) {
  const int64_t block = problem.x_layout.block, y_ahead = problem.axes[2].blur.output * block * sizeof(float);
  const int64_t x_ahead = problem.axes[1].blur.stride * block * problem.axes[2].max.size * sizeof(float);
  const bool activates = problem.activation.enabled;
  const V scale = load(row.scale), bias = load(row.bias);
  const float* rows[K * M];
  V down[K], along[K], sums[K] = {}, tall[M][K] = {}, witnesses[K] = {};
  ONNXSHIFT_UNROLL for (int k = 0; k < K; ++k) {
    down[k] = splat(problem.axes[1].taps[k]), along[k] = splat(problem.axes[2].taps[k]);
    ONNXSHIFT_UNROLL for (int j = k * M; j < (k + 1) * M; ++j) rows[j] =
        row.offsets[j] == kZeroRow ? row.zeros : row.x + row.offsets[j];
  }
  const auto larger = [](V a, V b) ONNXSHIFT_LAMBDA { return a > b ? a : b; };
  float* target = row.y;
  for (const Step* step = walk.begin; step != walk.end; ++step) {
    const int64_t offset = step->offset;
    V sum{};
    if (__builtin_expect(offset != kZeroRow, 1)) {
      prefetch(uintptr_t(rows[K * M - 1] + offset) + x_ahead);
      prefetch(uintptr_t(rows[(K - 1) * M - 1] + offset) + x_ahead);
      ONNXSHIFT_UNROLL for (int k = 0; k < K; ++k) {
        V best = load(rows[k * M] + offset);
        ONNXSHIFT_UNROLL for (int j = 1; j < M; ++j) {
          const V next = load(rows[k * M + j] + offset);
          witnesses[k] += best * next;  // NaN if either is, which the quick max may drop
          best = larger(best, next);
        }
        ONNXSHIFT_UNROLL for (int j = 1; j < M; ++j) tall[j - 1][k] = tall[j][k];
        tall[M - 1][k] = best;
        ONNXSHIFT_UNROLL for (int j = 0; j < M - 1; ++j) best = larger(best, tall[j][k]);
        sum = k ? sum + down[k] * best : down[k] * best;
      }
    }
    if (M > 1 && __builtin_expect(step->then == Step::kMoreToRead, 0)) continue;
    ONNXSHIFT_UNROLL for (int k = 1; k < K; ++k) sums[k - 1] = sums[k];
    sums[K - 1] = sum;
    if (step->then != Step::kOutput) continue;
    V result = along[0] * sums[0];
    ONNXSHIFT_UNROLL for (int k = 1; k < K; ++k) result += along[k] * sums[k];
    result = result * scale + bias;
    prefetch(uintptr_t(target) + y_ahead);
    store(target, __builtin_expect(activates, 0) ? activate(result, problem.activation) : result);
    target += block;
  }
  ONNXSHIFT_UNROLL for (int k = 1; k < K; ++k) witnesses[0] += witnesses[k];
  return M == 1 || !has_nan(witnesses[0]);
}

}  // namespace

bool blur_in_blocks(const BlurProblem& problem, void* y, Runtime& runtime) {
  const BlurAxis &height = problem.axes[1], &width = problem.axes[2];
  const int64_t block = problem.x_layout.block, taps = width.blur.kernel, window = width.max.kernel;
  if (problem.dtype != DType::kFloat32 || block % L ||
      block > (window > 1 ? kWidestMaxBlock : kWidestBlock) || !is_flat(problem) || !is_square(problem) ||
      taps < 3 || taps > 4 || window > kMostWindow || width.blur.stride > taps ||
      width.max.size * block > kLongestRow)
    return false;
  decltype(&blur_row<3, 1>) kernel = nullptr;
  with_constant<1, 2, 3>(window, [&](auto m) {
    if constexpr (m <= kMostWindow) kernel = taps == 3 ? blur_row<3, m> : blur_row<4, m>;
  });

  Scratch shared(runtime);
  const Walk walk = plan_walk(problem, shared);
  const int64_t rows = height.blur.output, blocks = problem.x_layout.channels / block;
  const int64_t zero_count = problem.border == Border::kZero ? width.max.size * block : 0;
  float* const zeros = shared.take<float>(zero_count);
  std::fill_n(zeros, zero_count, 0.0f);
  const int64_t* const offsets = input_rows(problem, 0, {0, int(rows)}, shared);
  const float *const scale = per_channel(problem, problem.scale, 1.0f, shared), *const bias = per_channel(
                                                                                    problem, problem.bias,
                                                                                    0.0f, shared);
  std::atomic<bool> exact{true};
  const int64_t grain = ceil_div(kBlurTaskElements, (width.max.size + 4) * block * height.blur.stride);
  parallel_ranges(runtime, problem.batch * blocks * rows, grain, [&](int64_t begin, int64_t end, Scratch&) {
    int64_t plane = begin / rows, row = begin % rows, channel = plane % blocks * block;
    for (int64_t index = begin; index < end; ++index) {
      const float* const x = static_cast<const float*>(problem.x) + plane * problem.x_layout.pixels * block;
      float* const target = static_cast<float*>(y) + index * width.blur.output * block;
      for (int64_t c = 0; c < block; c += L) {
        if (!kernel(problem, walk,
                    {x + c, zeros, offsets + row * height.blur.stride * window, target + c,
                     scale + channel + c, bias + channel + c}))
          exact.store(false, std::memory_order_relaxed);
      }
      if (++row == rows) row = 0, channel = ++plane % blocks * block;
    }
  });
  return exact;
}

ONNXSHIFT_TARGET_END
