// The kernels for groups too thin for a matrix product.
#pragma once

#include "deform_conv/gpu_plan.cuh"

namespace onnxshift::gpu {

struct Depthwise {
  Layer layer;
  const void* weights;
  RunOrder order;
  int64_t items;
  Divisor<int64_t> packs, runs;
};

// A thread owns one pack of one pixel. The threads of a run take turns to locate its taps, and pass the
// samples around by shuffles.
template <class T, int Rank>
ONNXSHIFT_KERNEL(kThreads, sizeof(T) < 8 ? 3 : 2)
deform_depthwise(const __grid_constant__ Depthwise p) {
  const Sampler& sampler = p.layer.sampler;
  const int packs = int(p.packs.value), taps = sampler.taps.value;
  // Threads past the end repeat the first items, since a shuffle needs the whole warp.
  const bool active = item_index() < p.items;
  int64_t image = active ? item_index() : threadIdx.x % packs;
  const int pack = int(p.packs.peel(image));
  const int64_t index = sampler.pixels.peel(image);
  const int run = int(p.runs.peel(image));
  int offset_group = run;
  p.order.segment_runs.peel(offset_group);
  const Pixel pixel = sampler.pixel_at(image, index);
  const Pack<T>* weights = static_cast<const Pack<T>*>(p.weights) + int64_t{run} * taps * packs + pack;
  const char* data = sampler.x.data + pack * kPackBytes;

  Real<T> sums[kLanes<T>] = {};
  for (int first = 0; first < taps; first += packs) {
    const int own_tap = min(first + pack, taps - 1);
    const Sample<Real<T>> own =
        sampler.sample<T, Rank>(pixel, run, own_tap, sampler.read<T, Rank>(pixel, offset_group, own_tap));
#pragma unroll 1
    for (int turn = 0; turn < min(packs, taps - first); ++turn) {
      const auto pass = [&](auto value) { return __shfl_sync(~0u, value, turn, packs); };
      const Sample<Real<T>> sample{{pass(own.cell.bits)},
                                   {pass(own.blend.x), pass(own.blend.y), pass(own.blend.front),
                                    Rank == 3 ? pass(own.blend.back) : 0}};
      Corners<T, Rank> corners;
      corners.load(sampler.x, data, sample.cell);
      const Pack<T> weight = weights[(first + turn) * packs];
      Real<T> values[kLanes<T>] = {};
      corners.finish(values, sampler.x, data, sample);
#pragma unroll
      for (int lane = 0; lane < kLanes<T>; ++lane) sums[lane] += weight[lane] * values[lane];
    }
  }
  const auto [filter, count] = p.order.from(run, pack * kLanes<T>);
  p.layer.output.write<T>(image, filter, index, active ? count : 0, sums);
}

template <class T, int Rank>
void launch_depthwise(const Layer& layer, const Plan& plan, const Queue& queue) {
  const int64_t items = layer.batch * plan.runs * layer.sampler.pixels.value * plan.run_packs;
  launch(deform_depthwise<T, Rank>, Grid::of_items(items), queue,
         Depthwise{layer, plan.weights, order_of<T>(plan), items, plan.run_packs, plan.runs});
}

constexpr int kOwnFilters = 4;

struct Direct {
  Layer layer;
  const void* weights;
  int filters, channels;  // in a group
  int64_t items;
  Divisor<int64_t> inner, outer;  // the chunks of filters, before or after the pixel as the layout has them
  Divisor<int> group_chunks, offset_channels;
};

// A thread owns a few filters of one pixel, and reads the image and the weights as they are given.
template <class T, int Rank>
ONNXSHIFT_KERNEL(kThreads, sizeof(T) < 8 ? 3 : 2)
deform_direct(const __grid_constant__ Direct p) {
  const Sampler& sampler = p.layer.sampler;
  int64_t image = item_index();
  if (image >= p.items) return;
  int group = int(p.inner.peel(image));
  const int64_t index = sampler.pixels.peel(image);
  group += int(p.outer.peel(image));
  const int within = p.group_chunks.peel(group) * kOwnFilters, count = min(p.filters - within, kOwnFilters);
  const int first_filter = group * p.filters + within, taps = sampler.taps.value;
  const Pixel pixel = sampler.pixel_at(image, index);

  Real<T> sums[kOwnFilters] = {};
  for (int tap = 0; tap < taps; ++tap) {
    int offset_group = group * p.channels;
    int place = p.offset_channels.peel(offset_group);
    const T* weights = static_cast<const T*>(p.weights) + int64_t{first_filter} * p.channels * taps +
                       sampler.tap_table[tap].in_weights;
    for (int c = 0; c < p.channels; ++offset_group, place = 0) {
      const Sample<Real<T>> sample = sampler.sample<T, Rank>(pixel, group * p.channels, tap,
                                                             sampler.read<T, Rank>(pixel, offset_group, tap));
#pragma unroll 1
      for (; c < p.channels && place < p.offset_channels.value; ++c, ++place) {
        const char* data = sampler.x.data + c * sampler.x.strides.channel;
        Corners<T, Rank, 1> corners;
        corners.load(sampler.x, data, sample.cell);
        Real<T> value[1] = {};
        corners.finish(value, sampler.x, data, sample);
#pragma unroll
        for (int f = 0; f < kOwnFilters; ++f) {
          if (f < count) sums[f] += Real<T>(weights[(int64_t{f} * p.channels + c) * taps]) * value[0];
        }
      }
    }
  }
  p.layer.output.write<T>(image, first_filter, index, count, sums);
}

template <class T, int Rank>
void launch_direct(const Layer& layer, const DeformProblem& problem, const Queue& queue) {
  const int filters = int(problem.filters / problem.group), channels = int(problem.channels / problem.group);
  const int64_t group_chunks = ceil_div(filters, kOwnFilters), chunks = group_chunks * problem.group;
  const int64_t items = layer.batch * chunks * layer.sampler.pixels.value;
  const bool last = problem.y_layout.block > 1;
  launch(deform_direct<T, Rank>, Grid::of_items(items), queue,
         Direct{layer, problem.weights, filters, channels, items, last ? chunks : 1, last ? 1 : chunks,
                group_chunks, problem.channels / problem.offset_group});
}

}  // namespace onnxshift::gpu
