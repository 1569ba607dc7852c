// A thread pools one bin of a few channels of one class, which share their positions. A warp's bins are
// neighbours, so it reads a small part of each plane and writes consecutive outputs.
#include "gpu/index.cuh"
#include "gpu/pack.cuh"
#include "roi_pool/gpu.h"
#include "roi_pool/sampling.h"

namespace onnxshift::gpu {
namespace {

constexpr int kOwnChannels = 4;

struct RoiPool {
  RoiProblem problem;
  void* y;
  int64_t items, class_channels;
  Divisor<int64_t> columns, rows, chunks, classes;  // an item's digits, last first; the rest is its box
};

template <class T>
ONNXSHIFT_KERNEL(kThreads, sizeof(T) < 8 ? 3 : 2)
pool_bins(const __grid_constant__ RoiPool p) {
  int64_t number = item_index();
  if (number >= p.items) return;
  const RoiProblem& problem = p.problem;
  const int j = int(p.columns.peel(number)), i = int(p.rows.peel(number));
  const int64_t within = p.chunks.peel(number) * kOwnChannels, class_index = p.classes.peel(number);
  const int64_t channel = class_index * p.class_channels + within;
  const int count = min(int(p.class_channels - within), kOwnChannels);

  Real<T> roi[5], sums[kOwnChannels] = {}, weight = 0;
#pragma unroll
  for (int n = 0; n < 5; ++n) roi[n] = Real<T>(static_cast<const T*>(problem.rois)[number * 5 + n]);
  if (const Box<Real<T>> box = locate_box(problem, roi); box.image >= 0) {
    const auto locate = [&](int a, int index) {
      const T* offset = static_cast<const T*>(problem.offset);
      const Real<T> move = offset ? Real<T>(offset[offset_index(problem, number, class_index, a, i, j)]) : 0;
      return locate_bin(problem, box, a, index, move);
    };
    const Samples<Real<T>> down = locate(0, i), across = locate(1, j);
    const int64_t first = plane_index(problem, box.image, channel, i, j), width = problem.axes[1].size;
    const int64_t step = plane_index(problem, 0, 1, 0, 0);
    for (int ky = down.first; ky < down.end; ++ky) {
      const Neighbours<Real<T>> y = down.at(ky);
      Real<T> rows[kOwnChannels] = {};  // summed apart, or a large bin would lose digits
#pragma unroll 1
      for (int kx = across.first; kx < across.end; ++kx) {
        const Neighbours<Real<T>> x = across.at(kx);
        const auto along = [&](int64_t row) {
          const T* pixels = static_cast<const T*>(problem.x) + row;
          return x.low_weight * Real<T>(pixels[x.low]) + x.high_weight * Real<T>(pixels[x.high]);
        };
#pragma unroll
        for (int c = 0; c < kOwnChannels; ++c) {
          // The last channel stands in for those past it, so that no branch parts the loads.
          const int64_t plane = first + min(c, count - 1) * step;
          rows[c] +=
              y.low_weight * along(plane + y.low * width) + y.high_weight * along(plane + y.high * width);
        }
      }
#pragma unroll
      for (int c = 0; c < kOwnChannels; ++c) sums[c] += rows[c];
    }
    weight = down.weight * across.weight;
  }
  const int64_t bins = p.rows.value * p.columns.value;
  T* y = static_cast<T*>(p.y) + (number * problem.channels + channel) * bins + i * p.columns.value + j;
#pragma unroll
  for (int c = 0; c < kOwnChannels; ++c) {
    if (c < count) y[c * bins] = T(sums[c] * weight);
  }
}

}  // namespace

void RoiKernel::run(const Inputs& inputs, Runtime& runtime) {
  const RoiProblem problem = attributes_.problem(inputs);
  void* y = runtime.allocate_output(attributes_.output_shape(inputs));
  const int64_t class_channels = problem.channels / problem.classes;
  const int64_t chunks = ceil_div(class_channels, kOwnChannels);
  const int rows = problem.axes[0].pooled, columns = problem.axes[1].pooled;
  const int64_t items = problem.boxes * problem.classes * chunks * rows * columns;
  with_device_type(problem.dtype, [&](auto stored) {
    launch(pool_bins<decltype(stored)>, Grid::of_items(items), runtime.queue(),
           RoiPool{problem, y, items, class_channels, columns, rows, chunks, problem.classes});
  });
}

}  // namespace onnxshift::gpu
