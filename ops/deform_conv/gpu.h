// DeformConv on a GPU.
#pragma once

#include <optional>

#include "core/scratch.h"
#include "deform_conv/sampling.h"

namespace onnxshift::gpu {

// How the kernels cut the channels, and the weights in that order. It depends on no image's size.
//
// A run is a few packs of consecutive channels that share a group and an offset group, and so are sampled
// together. A segment is a longest stretch of such channels, and zeros fill its last run. A site is one
// tap of one run. The depth of a filter is its sites, taps innermost so that they find their pixels cached.
struct Plan {
  enum class Method { kProduct, kDepthwise, kDirect } method;
  int segment, segment_runs;  // channels and runs in a segment
  int run_packs;              // 1, 2, 4 or 8
  int64_t runs;               // in an image
  int64_t groups, sites;      // sites in a group; a depthwise layer counts as one group of one filter
  int64_t steps, rows;        // in a group: lines of 8 packs of depth, and filters with their padding
  const Tap* taps;
  const void* weights;  // [groups][steps][rows][8 packs]; float32 is followed by a copy rounded to TF32
};

// Runs the problems of one node, and keeps its packed weights.
class DeformRunner {
 public:
  void load(const std::optional<DeformProblem>& problem, Runtime& runtime);
  void run(const DeformProblem& problem, void* y, Runtime& runtime) const;

 private:
  std::optional<Scratch> memory_;
  std::optional<Plan> plan_;
};

// A problem with these weights and no image. Nothing if they are absent or invalid, which a run reports.
std::optional<DeformProblem> problem_of_weights(ConvAttributes conv, const Tensor& weights);

class DeformKernel final : public Kernel {
 public:
  explicit DeformKernel(const Attributes& attributes) : attributes_(attributes) {}

  // The product at every width, the first with its depth split; depthwise; thin groups; 3-D.
  static std::vector<Trial> trials() {
    const auto layer = [](int64_t channels, int64_t filters, int64_t group) -> Trial {
      return {{{"group", group}, {"pads", Shape(4, 1)}},
              {{{1, channels, 5, 7}},
               {{filters, channels / group, 3, 3}},
               {{1, 18, 5, 7}},
               {{filters}},
               {{1, 9, 5, 7}}}};
    };
    return {layer(96, 24, 1),
            layer(16, 40, 1),
            layer(16, 100, 1),
            {{{"channels_last", int64_t{1}}}, {{{2, 6, 7, 64}}, {{250, 64, 1, 1}}, {{2, 6, 7, 2}}}},
            layer(32, 32, 32),
            layer(4, 6, 2),
            {{}, {{{1, 16, 3, 4, 5}}, {{24, 16, 2, 2, 2}}, {{1, 24, 2, 3, 4}}}}};
  }

  void load(const Inputs& constants, Runtime& runtime) override {
    std::optional<DeformProblem> problem = problem_of_weights(attributes_.conv, constants[1]);
    if (!problem || problem->channels % attributes_.offset_group != 0) return;
    problem->offset_group = attributes_.offset_group;
    problem->offset_scale = attributes_.offset_scale;
    problem->xy_order = attributes_.xy_order;
    runner_.load(problem, runtime);
  }

  void run(const Inputs& inputs, Runtime& runtime) override {
    const DeformProblem problem = attributes_.problem(inputs);
    runner_.run(problem, runtime.allocate_output(attributes_.output_shape(inputs)), runtime);
  }

 private:
  DeformAttributes attributes_;
  DeformRunner runner_;
};

}  // namespace onnxshift::gpu
