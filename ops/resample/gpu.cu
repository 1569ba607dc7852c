// A thread computes one output from its own phase's taps. In the activation, a block first puts the upsampled
// samples that its outputs read into shared memory, so each sine is taken once.
#include <algorithm>

#include "gpu/index.cuh"
#include "gpu/pack.cuh"
#include "resample/gpu.h"

namespace onnxshift::gpu {
namespace {

constexpr int kMostSamples = 4096;  // in shared memory

// `UpAxis::place`, with no division.
struct Placer {
  Divisor<int> stride;
  int lead, shift;  // `lead` pixels make every position positive

  Placer(const UpAxis& axis)
      : stride(axis.stride),
        lead(int(ceil_div(std::max(-axis.shift, 0), axis.stride))),
        shift(axis.shift + lead * axis.stride) {}

  ONNXSHIFT_DEVICE Place operator()(int output) const {
    int pixel = output + shift;
    const int phase = stride.peel(pixel);
    return {pixel - lead, phase};
  }
};

// The sum of each tap of a place, times read(its pixel).
template <class Sum, class Read>
ONNXSHIFT_DEVICE Sum sum_at(const UpAxis& axis, Place place, Border border, Read read) {
  Sum sum = 0;
  for (int tap = place.phase, pixel = place.pixel; tap < axis.kernel; tap += axis.stride, --pixel) {
    const int source = axis.source(pixel, border);
    if (source >= 0) sum += axis.taps[tap] * read(source);
  }
  return sum;
}

template <class T>
ONNXSHIFT_DEVICE Real<T> value_or(const void* values, int64_t channel, Real<T> fallback) {
  return values ? Real<T>(static_cast<const T*>(values)[channel]) : fallback;
}

struct Upsample {
  UpsampleProblem problem;
  void* y;
  int64_t items;
  Divisor<int64_t> block, columns, rows, blocks;  // an item's digits, last first; the rest is its image
  Placer down, across;
};

template <class T>
ONNXSHIFT_KERNEL(kThreads, 4)
upsample(const __grid_constant__ Upsample p) {
  int64_t number = item_index();
  if (number >= p.items) return;
  const UpsampleProblem& problem = p.problem;
  const int64_t within = p.block.peel(number), block = p.block.value;
  const Place across = p.across(int(p.columns.peel(number))), down = p.down(int(p.rows.peel(number)));
  const T* plane = static_cast<const T*>(problem.x) + number * problem.x_layout.pixels * block + within;
  const int64_t channel = p.blocks.peel(number) * block + within;
  const Real<T> sum = sum_at<Real<T>>(problem.height, down, problem.border, [&](int64_t row) {
    return sum_at<Real<T>>(problem.width, across, problem.border, [&](int column) {
      return Real<T>(plane[(row * problem.width.size + column) * block]);
    });
  });
  const Real<T> shifted =
      sum * value_or<T>(problem.scale, channel, 1) + value_or<T>(problem.bias, channel, 0);
  static_cast<T*>(p.y)[item_index()] = T(activate(shifted, problem.activation));
}

struct AliasFree {
  AliasFreeProblem problem;
  void* y;
  int piece_outputs;
  Divisor<int64_t> pieces, channels;  // a block's digits, last first
  Placer placer;
};

template <class T>
ONNXSHIFT_KERNEL(kThreads, sizeof(T) < 8 ? 4 : 2)
alias_free(const __grid_constant__ AliasFree p) {
  const AliasFreeProblem& problem = p.problem;
  const Window& down = problem.down.blur;
  int64_t number = blockIdx.x;
  const int first = int(p.pieces.peel(number)) * p.piece_outputs,
            count = min(p.piece_outputs, down.output - first);
  const T* x = static_cast<const T*>(problem.x) + number * problem.up.size;
  T* y = static_cast<T*>(p.y) + number * down.output + first;
  const int64_t channel = p.channels.peel(number);
  const Real<T> frequency = value_or<T>(problem.frequency, channel, 0),
                amplitude = value_or<T>(problem.amplitude, channel, 1);

  Real<T>* samples = reinterpret_cast<Real<T>*>(shared_memory);
  for (int i = threadIdx.x; i < (count - 1) * down.stride + down.kernel; i += kThreads) {
    const int sample = border_index(first * down.stride - down.pad + i, down.size, problem.border);
    Real<T> u = 0;
    if (sample >= 0) {
      u = sum_at<Real<T>>(problem.up, p.placer(sample), problem.up_border,
                          [&](int pixel) { return Real<T>(x[pixel]); });
      if (problem.frequency) {
        const Real<T> sine = std::sin(u * frequency);  // not the fast intrinsic, which fails on large angles
        u += amplitude * (sine * sine);
      }
      u = activate(u, problem.activation);
    }
    samples[i] = u;
  }
  __syncthreads();
  for (int i = threadIdx.x; i < count; i += kThreads) {
    Real<T> sum = 0;
    for (int tap = 0; tap < down.kernel; ++tap)
      sum += problem.down.taps[tap] * samples[i * down.stride + tap];
    y[i] = T(sum);
  }
}

}  // namespace

void run_upsample(const UpsampleProblem& problem, void* y, Runtime& runtime) {
  const Layout& layout = problem.y_layout;
  const int64_t items = checked_product({problem.batch, layout.channels, layout.pixels});
  with_device_type(problem.dtype, [&](auto stored) {
    launch(upsample<decltype(stored)>, Grid::of_items(items), runtime.queue(),
           Upsample{problem, y, items, layout.block, problem.width.output, problem.height.output,
                    layout.channels / layout.block, problem.height, problem.width});
  });
}

void run_alias_free(const AliasFreeProblem& problem, void* y, Runtime& runtime) {
  const Window& down = problem.down.blur;
  // At stride 2, the samples are then a whole number of rounds of the block.
  const int most = (std::min(2 * kThreads * down.stride, kMostSamples) - down.kernel) / down.stride + 1;
  const int outputs = std::min(most, down.output), samples = (outputs - 1) * down.stride + down.kernel;
  const int64_t pieces = ceil_div(down.output, outputs);
  with_device_type(problem.dtype, [&](auto stored) {
    using T = decltype(stored);
    const Grid grid{checked_product({problem.batch, problem.channels, pieces}), kThreads,
                    samples * int(sizeof(Real<T>))};
    launch(alias_free<T>, grid, runtime.queue(),
           AliasFree{problem, y, outputs, pieces, problem.channels, problem.up});
  });
}

}  // namespace onnxshift::gpu
