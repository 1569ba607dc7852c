#include "deform_conv/gpu_direct.cuh"
#include "deform_conv/gpu_product.cuh"

namespace onnxshift::gpu {
namespace {

Sampler sampler_of(const DeformProblem& problem, const Plan& plan, const Source& x) {
  require(problem.y_layout.pixels / problem.axes[2].output <= std::numeric_limits<int>::max(),
          "the output has too many rows for CUDA");
  Sampler sampler{};
  if (problem.offset) sampler.offset_strides = Strides::of(problem.offset_layout);
  if (problem.mask) sampler.mask_strides = Strides::of(problem.mask_layout);
  const Tap tap = describe_tap(problem, 0);
  for (int a = 0; a < kMaxRank; ++a) {
    sampler.axes[a] = problem.axes[a];
    sampler.component[a] = tap.component[a] * sampler.offset_strides.channel;
  }
  sampler.pixels = problem.y_layout.pixels;
  sampler.width = problem.axes[2].output;
  sampler.height = problem.axes[1].output;
  sampler.taps = problem.taps;
  sampler.rank = problem.rank;
  sampler.scale = problem.offset_scale;
  sampler.tap_table = plan.taps;
  sampler.offset = problem.offset;
  sampler.mask = problem.mask;
  sampler.mask_logits_at = problem.mask_logits_at;
  sampler.offset_strides.channel *= problem.rank;
  sampler.x = x;
  return sampler;
}

// Each width of tile is a kernel to compile, so 3-D and float64 have only one.
template <class T, int Rank>
auto choose_product(const Queue& queue) {
  if constexpr (!std::is_same_v<T, double>) {
    using Narrow = TensorProduct<T, 64>;
    auto on_tensor_cores = launch_product<Rank, Narrow>;
    if constexpr (Rank == 2)
      on_tensor_cores = launch_product<2, TensorProduct<T, 256>, TensorProduct<T, 128>, Narrow>;
    if constexpr (std::is_same_v<T, __half>) {
      return on_tensor_cores;
    } else if (queue.use_tf32 && has_tf32(deform_product<Narrow, Rank>)) {
      return on_tensor_cores;
    } else if constexpr (Rank == 2) {
      return launch_product<2, PlainProduct<T, 256>, PlainProduct<T, 128>, PlainProduct<T, 64>,
                            PlainProduct<T, 32>>;
    } else {
      return launch_product<3, PlainProduct<T, 64>>;
    }
  } else {
    return launch_product<Rank, PlainProduct<T, 64>>;
  }
}

template <class T, int Rank>
void run_plan(const DeformProblem& problem, const Plan& plan, void* y, Scratch& scratch, const Queue& queue) {
  const Layer layer{sampler_of(problem, plan, source_of<T>(problem, plan, scratch, queue)),
                    {y, Strides::of(problem.y_layout), problem.bias, problem.addend, problem.activation},
                    problem.batch};
  if (plan.method == Plan::Method::kDirect) return launch_direct<T, Rank>(layer, problem, queue);
  if (plan.method == Plan::Method::kDepthwise) return launch_depthwise<T, Rank>(layer, plan, queue);
  choose_product<T, Rank>(queue)(layer, problem, plan, scratch, queue);
}

}  // namespace

std::optional<DeformProblem> problem_of_weights(ConvAttributes conv, const Tensor& weights) {
  if (weights.shape.size() < 3) return std::nullopt;
  // One pixel, in enough padding for any kernel.
  const size_t rank = weights.shape.size() - 2;
  conv.pads.assign(2 * rank, kMaxKernel * kMaxStep);
  conv.strides.assign(rank, kMaxExtent);
  conv.channels_last = false;
  try {
    Shape shape(rank + 2, 1);
    shape[1] = checked_product({weights.shape[1], conv.group});
    return conv.problem({nullptr, weights.dtype, shape}, weights, {});
  } catch (const Error&) {
    return std::nullopt;
  }
}

void DeformRunner::load(const std::optional<DeformProblem>& problem, Runtime& runtime) {
  if (!problem) return;
  with_device_type(problem->dtype, [&](auto stored) {
    plan_ = make_plan<decltype(stored)>(*problem, memory_.emplace(runtime), runtime.queue());
  });
}

void DeformRunner::run(const DeformProblem& problem, void* y, Runtime& runtime) const {
  if (problem.batch == 0) return;
  Scratch scratch(runtime);
  with_device_type(problem.dtype, [&](auto stored) {
    using T = decltype(stored);
    const Queue queue = runtime.queue();
    const auto run = problem.rank == 3 ? run_plan<T, 3> : run_plan<T, 2>;
    run(problem, plan_ ? *plan_ : make_plan<T>(problem, scratch, queue), y, scratch, queue);
  });
}

}  // namespace onnxshift::gpu
