#include "blur_pool/gpu.h"
#include "blur_pool/gpu_planes.cuh"
#include "core/scratch.h"

namespace onnxshift::gpu {
namespace {

constexpr int kMostFusedWindow = 27;  // pixels

// Takes the max along one axis in a pass of its own, and leaves `problem` the rest.
template <class T>
void split_off_max(BlurProblem& problem, int axis, Scratch& scratch, const Queue& queue) {
  BlurProblem pass{
      problem.dtype, problem.batch, problem.x_layout, problem.x_layout, {}, true, Border::kEdge, {},
      problem.x,     nullptr,       nullptr};
  const auto identity = [](int size) { return Window{size, 1, 1, 0, size}; };
  Window& max = problem.axes[axis].max;
  for (int a = 0; a < kMaxRank; ++a) {
    pass.axes[a].max = a == axis ? max : identity(problem.axes[a].max.size);
    pass.axes[a].blur = identity(pass.axes[a].max.output);
  }
  pass.y_layout.pixels = pass.x_layout.pixels / max.size * max.output;
  T* dense = scratch.take<T>(checked_product({pass.batch, pass.y_layout.channels, pass.y_layout.pixels}));
  launch_pixel_blur<T>(pass, dense, queue);
  max = identity(max.output);
  problem.x = dense;
  problem.x_layout = pass.y_layout;
}

}  // namespace

void run_blur(const BlurProblem& whole, void* y, Runtime& runtime) {
  if (whole.batch == 0) return;
  with_device_type(whole.dtype, [&](auto stored) {
    using T = decltype(stored);
    BlurProblem problem = whole;
    Scratch scratch(runtime);
    const BlurAxis* axes = problem.axes;
    // In one pass, every tap would pay for the whole of a large window.
    for (int a = 0; axes[0].max.kernel * axes[1].max.kernel * axes[2].max.kernel > kMostFusedWindow; ++a) {
      if (axes[a].max.kernel > 1) split_off_max<T>(problem, a, scratch, runtime.queue());
    }
    if constexpr (!std::is_same_v<T, double>) {
      if (launch_plane_blur<T>(problem, y, runtime.queue())) return;
    }
    launch_pixel_blur<T>(problem, y, runtime.queue());
  });
}

}  // namespace onnxshift::gpu
