// How the CPU kernel cuts up a deformable convolution, with the weights packed to match.
// A plan depends on the weights and the attributes, and not on the batch or the image size.
#pragma once

#include <vector>

#include "core/scratch.h"
#include "core/weight_cache.h"
#include "deform_conv/problem.h"

ONNXSHIFT_TARGET_BEGIN

enum class Method {
  kWide,       // samples are [pixel][depth], and vectors run along the filters
  kThin,       // a group has too few filters to fill a vector: samples are [depth][pixel]
  kDepthwise,  // each sample is multiplied as it is made
};

constexpr int kStepTaps = 9;
constexpr int kWidestSlice = 4;  // in vectors

// Channels that share their offsets, and sit side by side in the bordered image.
struct Slice {
  int64_t channel, offset_group;
  int64_t before;    // the sum of the pitches of the earlier slices
  int width, pitch;  // the pitch is a whole number of vectors, of 16 bytes or more, or else 1
};

// Filters that are summed and written together.
struct Span {
  int64_t filter, filters;
  int64_t before, pitch;  // as in Slice; `before` is also its place in the packed bias
};

// Samples some taps of one slice into the panel.
struct Step {
  int64_t slice;
  int tap, taps, depth_at;
};

// Multiplies some of the panel's depth into some filters of one span.
struct Term {
  int64_t span, filter, filters, weights_at;
  int depth_at, depth;
  bool first, last;  // of those for its span
};

// Fills the panel once, and uses it.
struct Pass {
  std::vector<Step> steps;
  std::vector<Term> terms;
  int depth = 0;
};

struct Plan {
  Plan(const DeformProblem& problem, int lanes);
  // Everything in a problem that its packed plan depends on.
  static WeightSource source(const DeformProblem& problem);

  Method method;
  std::vector<Slice> slices;
  std::vector<Span> spans;
  std::vector<Pass> passes;
  int depth = 0;  // of the deepest pass
  int64_t weight_count = 0;

  // Calls visit(channel, tap) for each depth of a pass in turn.
  template <class Visit>
  void for_each_depth(const Pass& pass, Visit&& visit) const {
    for (const Step& step : pass.steps) {
      const Slice& slice = slices[step.slice];
      const bool by_channel = method == Method::kThin;  // keeps each group's depths together
      for (int i = 0; i < (by_channel ? slice.width : step.taps); ++i) {
        for (int j = 0; j < (by_channel ? step.taps : slice.width); ++j) {
          visit(slice.channel + (by_channel ? i : j), step.tap + (by_channel ? j : i));
        }
      }
    }
  }

  // A term's weights are [depth][this many].
  int64_t weight_pitch(const Term& term) const {
    return method == Method::kThin ? term.filters : spans[term.span].pitch;
  }

 private:
  void cut_channels(const DeformProblem& problem, int lanes, int widest);
  void cut_filters(const DeformProblem& problem, int lanes);
  void group_steps(const DeformProblem& problem, int deepest);
  void add_terms(const DeformProblem& problem);
};

template <class Real>
struct PackedPlan : Plan {
  PackedPlan(const DeformProblem& problem, Runtime& runtime);

  AlignedArray<Real> weights;
};

ONNXSHIFT_TARGET_END
