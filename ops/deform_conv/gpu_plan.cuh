// Chooses a Plan, and puts the weights and the image in its order.
#pragma once

#include <numeric>

#include "deform_conv/gpu_sampler.cuh"
#include "gpu/product.cuh"

namespace onnxshift::gpu {

// The filters in a block's tile. Wider tiles sample less often, but must not be mostly padding.
inline int widest_tile(int64_t filters, int most) {
  int rows = most;
  while (rows > 64 && round_up(filters, rows) > round_up(filters, rows / 2) + filters / 4) rows /= 2;
  return rows;
}

// Finds the channels of a run.
struct RunOrder {
  Divisor<int> segment_runs;
  int segment, run_lanes;

  // From one lane on. The first is counted from the same start as the run; past the count is padding.
  struct Channels {
    int first, count;
  };
  ONNXSHIFT_DEVICE Channels from(int run, int lane) const {
    const int within = segment_runs.peel(run) * run_lanes + lane;
    return {run * segment + within, segment - within};
  }
};

template <class T>
RunOrder order_of(const Plan& plan) {
  return {plan.segment_runs, plan.segment, plan.run_packs * kLanes<T>};
}

struct Packing {
  DeformProblem problem;
  Plan plan;
  RunOrder order;
  int64_t items, filters, channels;  // the last two in one of the plan's groups
};

template <class T>
ONNXSHIFT_KERNEL(kThreads, 1)
pack_weights(const __grid_constant__ Packing p) {
  constexpr int kLine = kLinePacks * kLanes<T>;
  const int64_t item = item_index(), taps = p.problem.taps;
  if (item < taps) const_cast<Tap*>(p.plan.taps)[item] = describe_tap(p.problem, int(item));
  if (item >= p.items) return;
  const int64_t row = item / kLine % p.plan.rows, line = item / kLine / p.plan.rows;
  const int64_t depth = line % p.plan.steps * kLine + item % kLine, site = depth / p.order.run_lanes;
  const auto [channel, count] = p.order.from(int(site / taps), depth % p.order.run_lanes);
  T weight = T(0.0f);
  if (site < p.plan.sites && count > 0 && row < p.filters) {
    const int64_t kernel = (line / p.plan.steps * p.filters + row) * p.channels + channel;
    const int place = describe_tap(p.problem, int(site % taps)).in_weights;
    weight = static_cast<const T*>(p.problem.weights)[kernel * taps + place];
  }
  T* packed = static_cast<T*>(const_cast<void*>(p.plan.weights));
  packed[item] = weight;
  if constexpr (std::is_same_v<T, float>) packed[p.items + item] = round_to_tf32(weight);
}

template <class T>
Plan make_plan(const DeformProblem& problem, Scratch& memory, const Queue& queue) {
  using Method = Plan::Method;
  const int64_t filters = problem.filters / problem.group, channels = problem.channels / problem.group;
  const bool depthwise = filters == 1 && channels == 1;
  Plan plan{};
  plan.groups = depthwise ? 1 : problem.group;
  plan.segment = int(std::gcd(problem.channels / plan.groups, problem.channels / problem.offset_group));
  // The longest run that wastes at most an eighth. With 4 channels or more, a step's samples fit any device.
  const int64_t packs = ceil_div(plan.segment, kLanes<T>);
  plan.run_packs = kLinePacks;
  while (plan.run_packs * kLanes<T> > 4 && plan.run_packs > 1 &&
         round_up(packs, plan.run_packs) * 7 > packs * 8) {
    plan.run_packs /= 2;
  }
  plan.segment_runs = int(ceil_div(packs, plan.run_packs));
  plan.runs = problem.channels / plan.segment * plan.segment_runs;
  plan.sites = plan.runs / plan.groups * problem.taps;
  plan.steps = ceil_div(plan.sites * plan.run_packs, kLinePacks);
  plan.rows = depthwise ? 1 : round_up(filters, widest_tile(filters, 256));

  const bool thin = depthwise ? plan.segment < 4 : filters <= 8 && plan.segment < 8;
  plan.method = thin || plan.sites >= kMaxExtent ? Method::kDirect
                : depthwise                      ? Method::kDepthwise
                                                 : Method::kProduct;
  const int64_t items = plan.method == Method::kDirect
                            ? 0
                            : checked_product({plan.groups, plan.steps, plan.rows, kLinePacks * kLanes<T>});
  plan.taps = memory.take<Tap>(problem.taps);
  plan.weights = memory.take<T>(items * (1 + std::is_same_v<T, float>));
  launch(pack_weights<T>, Grid::of_items(std::max<int64_t>(items, problem.taps)), queue,
         Packing{problem, plan, order_of<T>(plan), items, filters, problem.channels / plan.groups});
  return plan;
}

struct Staging {
  const void* x;
  void* staged;
  Strides strides;
  RunOrder order;
  int64_t items;
  Divisor<int64_t> packs, pixels, runs;  // an item's digits, last first; the rest is its image
};

template <class T>
ONNXSHIFT_KERNEL(kThreads, 4)
stage_runs(const __grid_constant__ Staging p) {
  const int64_t item = item_index();
  if (item >= p.items) return;
  int64_t image = item;
  const int first_lane = int(p.packs.peel(image)) * kLanes<T>;
  const int64_t pixel = p.pixels.peel(image);
  const auto [channel, count] = p.order.from(int(p.runs.peel(image)), first_lane);
  const T* x = static_cast<const T*>(p.x) + p.strides.at(image, channel, pixel);
  Real<T> values[kLanes<T>] = {};
#pragma unroll
  for (int lane = 0; lane < kLanes<T>; ++lane) {
    if (lane < count) values[lane] = Real<T>(x[lane * p.strides.channel]);
  }
  static_cast<Pack<T>*>(p.staged)[item] = Pack<T>::of(values);
}

// The image as the plan's kernel reads it. Most need runs: in place, or else as [N][runs][pixels][packs].
template <class T>
Source source_of(const DeformProblem& problem, const Plan& plan, Scratch& scratch, const Queue& queue) {
  const auto source = [&](const void* data, const Strides& strides) {
    constexpr int64_t kSize = sizeof(T);
    const Strides bytes{strides.image * kSize, strides.channel * kSize, strides.pixel * kSize};
    const int64_t row = bytes.pixel * problem.axes[2].size;
    return Source{static_cast<const char*>(data), bytes, row, row * problem.axes[1].size};
  };
  const Strides given = Strides::of(problem.x_layout);
  if (plan.method == Plan::Method::kDirect) return source(problem.x, given);
  const RunOrder order = order_of<T>(plan);
  if (given.pixel > 1 && plan.segment % order.run_lanes == 0 && is_aligned(problem.x)) {
    return source(problem.x, {given.image, order.run_lanes, given.pixel});
  }
  const int64_t pixels = problem.x_layout.pixels, run = pixels * order.run_lanes;
  const int64_t items = checked_product({problem.batch, plan.runs, pixels, plan.run_packs});
  Pack<T>* staged = scratch.take<Pack<T>>(items);
  launch(stage_runs<T>, Grid::of_items(items), queue,
         Staging{problem.x, staged, given, order, items, plan.run_packs, pixels, plan.runs});
  return source(staged, {plan.runs * run, run, order.run_lanes});
}

}  // namespace onnxshift::gpu
